"""The job folder as one attempt writes it: logs, status and checkpoints."""

import json
import logging
import math
import os
import shutil
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import IO, Any, Self

from pydantic import BaseModel

from millrace.job.folder import Attempt
from millrace.monitor import LOG_FORMAT

_HISTORIES = ("metrics.jsonl", "groups.jsonl", "evals.jsonl", "samples.jsonl")
_ROLES = ("learner", "rollout", "teacher")


class Progress(BaseModel):
    """What a checkpoint holds beside its tensors."""

    step: int = 0
    position: int = 0  # the first group not yet in the ledger
    evaluated: bool = False
    history_bytes: dict[str, int] = {}


class Journal(logging.Handler):
    """Entering it cuts the histories at the newest checkpoint, and takes the learner's log.

    Each file is replaced by a copy and opened once, so an earlier attempt writes to nothing.
    """

    def __init__(self, attempt: Attempt) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter(LOG_FORMAT))
        self._attempt, self._folder = attempt, attempt.folder
        self._files: dict[str, IO[bytes]] = {}
        self._writing = threading.Lock()
        self.checkpoint = next(reversed(self._folder.checkpoints().values()), None)
        self.start = Progress()
        if self.checkpoint is not None:
            self.start = Progress.model_validate_json(
                (self.checkpoint / "progress.json").read_bytes()
            )
        self.status = self._folder.status()

    def __enter__(self) -> Self:
        for name in _HISTORIES:
            self._reopen(name, self.start.history_bytes.get(name, 0))
        for role in _ROLES:
            self._reopen(f"logs/{role}.log", None)
        logging.getLogger().addHandler(self)
        self.set_status(state="running", attempt=self._attempt.number, step=self.start.step)
        return self

    def __exit__(self, *_: object) -> None:
        logging.getLogger().removeHandler(self)
        for file in self._files.values():
            file.close()

    def append(self, name: str, lines: Iterable[Mapping[str, Any]]) -> None:
        self._write(name, "".join(json.dumps(_finite(line)) + "\n" for line in lines))

    def log(self, role: str, line: str) -> None:
        self._write(f"logs/{role}.log", line + "\n")

    def emit(self, record: logging.LogRecord) -> None:
        self.log("learner", self.format(record))

    def set_status(self, **changes: Any) -> None:
        if (status := self.status.model_copy(update=changes)) != self.status:
            self._attempt.set_status(status)
            self.status = status

    def save(self, progress: Progress, write_tensors: Callable[[Path], None], keep: int) -> None:
        """Older checkpoints go only once the new one is whole."""
        for name in _HISTORIES:
            os.fsync(self._files[name].fileno())
        sizes = {name: self._files[name].tell() for name in _HISTORIES}
        with self._attempt.stage(f"checkpoints/step-{progress.step:06d}") as folder:
            folder.mkdir()
            write_tensors(folder)
            stamped = progress.model_copy(update={"history_bytes": sizes})
            (folder / "progress.json").write_text(stamped.model_dump_json())
        for old in list(self._folder.checkpoints().values())[:-keep]:
            self._attempt.delete(f"checkpoints/{old.name}")

    def _reopen(self, name: str, size: int | None) -> None:
        with self._attempt.stage(name) as staged:
            if (current := self._folder.path / name).exists():
                shutil.copyfile(current, staged)
            self._files[name] = file = staged.open("ab")
            if size is not None and size < file.tell():
                file.truncate(size)
                file.seek(size)

    def _write(self, name: str, text: str) -> None:
        with self._writing:
            self._files[name].write(text.encode(errors="replace"))
            self._files[name].flush()


def _finite(line: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()
    }
