"""A study's folder: the record of each run, which is all that its report needs."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from millrace.errors import Refusal
from millrace.job.folder import JobFolder
from millrace.report.comparison import Index
from millrace.study.plan import Study, Trial

_IGNORED = """\
# What `millrace compare` does not need to make the report again.
/.work/
/*/*/logs/
/*/*/model/
report.html
"""


@dataclass(frozen=True)
class Results:
    path: Path
    study: Study

    @property
    def work(self) -> Path:
        """What is needed only until the study is finished, such as a local stack's storage."""
        return self.path / ".work"

    @property
    def token(self) -> str:
        """Tells this folder's jobs from any others on a server."""
        return (self.work / "id").read_text()

    def begin(self, command: str) -> None:
        study, file = self.study, self.path / "study.json"
        if not file.is_file() and any(self.path.iterdir()):
            raise Refusal(
                f"{self.path} holds something other than a study; choose another --output"
            )
        runs = [trial.key for trial in study.trials]
        index = Index(name=study.name, command=command, window=study.window, runs=runs)
        file.write_text(index.model_dump_json(indent=1) + "\n", encoding="utf-8")
        self.work.mkdir(exist_ok=True)
        for path, text in {
            self.path / ".gitignore": _IGNORED,
            self.work / "id": secrets.token_hex(6),
        }.items():
            if not (path.is_file() and path.stat().st_size):
                path.write_text(text)

    def end(self) -> None:
        shutil.rmtree(self.work)

    def unfinished(self) -> list[Trial]:
        return [trial for trial in self.study.trials if not self.finished(trial)]

    def finished(self, trial: Trial) -> bool:
        """Refuses a result that the study, as it is now written, would not give."""
        if not (folder := self.path / trial.key).exists():
            return False
        mark = folder / "fingerprint"
        done = mark.is_file() and JobFolder(folder).status().state == "done"
        if not mark.is_file() or (done and mark.read_text().strip() != trial.fingerprint):
            raise Refusal(
                f"{folder} was run with other settings, data or code. Delete it to run it again, "
                "or choose another --output."
            )
        return done

    @contextmanager
    def recording(self, trial: Trial) -> Iterator[Path]:
        """Yields a path to write the record at; then it takes its place, whole."""
        shutil.rmtree(staged := self.work / "record", ignore_errors=True)
        yield staged
        (staged / "fingerprint").write_text(trial.fingerprint + "\n")
        (folder := self.path / trial.key).parent.mkdir(exist_ok=True)
        if folder.exists():
            shutil.rmtree(replaced := self.work / "replaced", ignore_errors=True)
            folder.rename(replaced)
        staged.rename(folder)
