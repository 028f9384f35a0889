"""The job folder, which is the truth about a job, and the attempts that may write to it."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import BaseModel
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from millrace.errors import Refusal, describe
from millrace.job.memory import Sizes
from millrace.job.schema import Job, parse_job

FORMAT = 1
State = Literal["queued", "running", "paused", "done", "failed", "refused", "cancelled"]
STATES = get_args(State)


class Manifest(BaseModel):
    format: int = FORMAT
    name: str
    owner: str
    submitted: float  # or last resumed
    request: tuple[str, str] | None = None  # digests of the client's key and of what it sent
    files: dict[str, str]  # the SHA-256 of each file that came with the job
    tables: dict[str, str]  # and of each table of rows
    model: str
    job: dict[str, Any]  # as it was accepted
    sizes: Sizes


class Status(BaseModel):
    state: State = "queued"
    stage: str = ""
    attempt: int = 0
    step: int = 0
    steps: int = 0
    error: str | None = None
    stall: str | None = None  # why there has been no progress for a while
    warning: str | None = None  # why the last few steps had nothing to learn from
    bottleneck: str | None = None
    best: int | None = None  # the step of the checkpoint that is kept for its evaluation
    restarts: list[int] = []  # the steps at which the last few learners died
    notes: list[str] = []
    pack_tokens: int | None = None  # lowered from the job's, after running out of memory

    @property
    def ended(self) -> bool:
        return self.state not in ("queued", "running")

    def ending(self, state: State, error: str | None = None) -> Status:
        return self.model_copy(update={"state": state, "stage": "", "stall": None, "error": error})


class Progress(BaseModel):
    """What a checkpoint holds beside its tensors."""

    step: int = 0
    position: int = 0  # the first group not yet in the ledger
    evaluated: bool = False
    history_bytes: dict[str, int] = {}


class Fault(BaseModel):
    """Why one of several ranks ended an attempt."""

    error: str
    refused: bool
    pack_tokens: int | None  # set if the job can go on with smaller packs


class Conflict(Refusal):
    """The job's state does not allow it."""


class Superseded(Exception):
    """A later attempt has taken the folder."""


@dataclass(frozen=True)
class JobFolder:
    path: Path

    @property
    def holds_job(self) -> bool:
        return (self.path / "folder.json").is_file()

    @property
    def vacant(self) -> bool:
        """Whether it holds nothing, or only what a submission that was cut off left."""
        return not self.holds_job and (self.beginning.exists() or not any(self.path.glob("*")))

    def manifest(self) -> Manifest:
        with self._reading("folder.json") as path:
            stored = json.loads(path.read_bytes())
            if stored.get("format") != FORMAT:
                raise Refusal(
                    f"{self.path.resolve()} has format {stored.get('format')}, and this release "
                    f"of Millrace reads format {FORMAT}; upgrade it"
                )
            return Manifest.model_validate(stored)

    def job(self) -> Job:
        return parse_job(self.manifest().job)

    def written_job(self) -> Job:
        """That of job.yaml, where a user may have edited it."""
        with self._reading("job.yaml") as path:
            return parse_job(YAML(typ="safe").load(path))

    def input(self, digest: str) -> Path:
        return self.path / "inputs" / digest

    def status(self) -> Status:
        """A running job is paused only once its learner has saved a checkpoint."""
        with self._reading("status.json") as path:
            status = Status.model_validate_json(path.read_bytes())
        if status.state in ("queued", "running", "paused") and self.cancellation.exists():
            return status.ending("cancelled")
        return (
            status.ending("paused") if status.state == "queued" and self.pause.exists() else status
        )

    @property
    def cancellation(self) -> Path:
        return self.path / "cancelled"

    @property
    def pause(self) -> Path:
        return self.path / "paused"

    @property
    def beginning(self) -> Path:
        return self.path / ".millrace-submission"

    def fault(self) -> Fault | None:
        """That of the latest attempt."""
        paths = self.path.glob("attempts/*/*/fault.json")
        return next((Fault.model_validate_json(path.read_bytes()) for path in paths), None)

    def checkpoints(self) -> dict[int, Path]:
        """By step, oldest first. Only whole ones ever have these names."""
        found = [path for path in self.path.glob("checkpoints/step-*") if path.name[5:].isdigit()]
        return dict(sorted((int(path.name[5:]), path) for path in found))

    def newest_checkpoint(self) -> Path | None:
        return next(reversed(self.checkpoints().values()), None)

    def progress(self) -> Progress:
        """That of the newest checkpoint."""
        if not (newest := self.newest_checkpoint()):
            return Progress()
        try:
            return Progress.model_validate_json((newest / "progress.json").read_bytes())
        except OSError, ValueError:
            raise Refusal(
                f"checkpoints/{newest.name} has no valid progress.json. Delete it to go on from "
                "the one before."
            ) from None

    def weights(self, step: int | None, adapter: bool = False) -> Path:
        """The exported folder, or that in a checkpoint, which under LoRA is the adapter."""
        if step is None:
            found = [self.path / ("adapter" if adapter else "model")]
        else:
            kinds = ["adapter"] if adapter else ["model", "adapter"]
            found = [self.checkpoints().get(step, self.path / "none") / kind for kind in kinds]
        for path in (path for path in found if path.is_dir()):
            return path
        steps = ", ".join(map(str, self.checkpoints())) or "none"
        what = f"no {'adapter' if adapter else 'model'}" + f" at step {step}" * (step is not None)
        raise Conflict(f"the job is {self.status().state} and has {what}; checkpoints: {steps}")

    @contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        try:
            yield self.path / name
        except (OSError, ValueError, AttributeError, YAMLError) as error:
            raise Refusal(f"{self.path.resolve() / name} is damaged: {describe(error)}") from None


class Attempt:
    """The one way to change a job folder. Beginning one fences off all earlier ones.

    Files enter and leave the folder only by renames through `attempts/N/`. A later attempt
    replaces that directory with a plain file, after which those renames cannot succeed.
    """

    def __init__(self, folder: JobFolder) -> None:
        self.folder = folder
        attempts = folder.path / "attempts"
        attempts.mkdir(exist_ok=True)
        while True:
            earlier = [path for path in attempts.iterdir() if path.name.isdigit()]
            self.number = max((int(path.name) for path in earlier), default=0) + 1
            with suppress(FileExistsError):
                (attempts / str(self.number)).mkdir()
                break
        # A name of its own, since numbers start again if the job is deleted and its id reused.
        self._path = attempts / str(self.number) / uuid.uuid4().hex
        try:
            self._path.mkdir()
            (self._path / "reserve").touch()
        except (FileNotFoundError, NotADirectoryError) as error:
            raise Superseded from error
        for path in earlier:
            while not path.is_file():
                self._remove(path)
                with suppress(FileExistsError):
                    path.touch(exist_ok=False)

    @property
    def current(self) -> bool:
        return (self._path / "reserve").is_file()

    @property
    def scratch(self) -> Path:
        """A folder that every rank can read, and that goes with the attempt."""
        return self._path / "scratch"

    def clear(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)

    def reserve(self, size: int) -> None:
        """Holds that much of the disk, so that a full one still has room for the last words."""
        with suppress(OSError), (self._path / "reserve").open("r+b") as file:
            file.truncate()
            file.write(os.urandom(size))

    @property
    def fault(self) -> Path:
        return self._path / "fault.json"

    @contextmanager
    def stage(self, name: str) -> Iterator[Path]:
        """Yields a path to write a file or folder at; then it replaces `name`, whole."""
        staged, target = self._staging(), self.folder.path / name
        try:
            yield staged
            for path in (staged, *staged.rglob("*")):
                _sync(path)
            if not self.current:
                raise Superseded
            target.parent.mkdir(exist_ok=True)
            if target.is_dir():
                self._remove(target)
            staged.replace(target)
            _sync(target.parent)
        except Exception as error:
            if not self.current:
                raise Superseded from error
            self._remove(staged)
            raise

    def write(self, name: str, text: str) -> None:
        with self.stage(name) as path:
            path.write_text(text, encoding="utf-8")

    def commit(self, manifest: Manifest, status: Status) -> None:
        """Queues the job. Until the last write it is ended, or not there at all."""
        folder = self.folder
        resuming = folder.holds_job
        self.set_status(status.ending("paused") if resuming else status)
        folder.pause.unlink(missing_ok=True)
        folder.cancellation.unlink(missing_ok=True)
        with self.stage("job.yaml") as path:
            YAML().dump(manifest.job, path)
        self.write("folder.json", manifest.model_dump_json())
        if resuming:
            self.set_status(status)

    def set_status(self, status: Status) -> None:
        self.write("status.json", status.model_dump_json())

    def delete(self, name: str) -> None:
        self._remove(self.folder.path / name)

    def _remove(self, path: Path) -> None:
        bin_ = self._staging()
        try:
            path.rename(bin_)
        except OSError as error:
            if not self.current:
                raise Superseded from error
            if not isinstance(error, FileNotFoundError):
                raise
        shutil.rmtree(bin_, ignore_errors=True)
        with suppress(OSError):
            bin_.unlink()

    def _staging(self) -> Path:
        return self._path / uuid.uuid4().hex


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
