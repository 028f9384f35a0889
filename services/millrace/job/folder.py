"""The job folder, which is the truth about a job, and the attempts that may write to it."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from pydantic import BaseModel
from ruamel.yaml import YAML

from millrace.errors import Refusal
from millrace.job.memory import Sizes
from millrace.job.schema import Job, parse_job

FORMAT = 1
State = Literal["queued", "running", "done", "failed", "refused", "cancelled"]
STATES = get_args(State)


class Manifest(BaseModel):
    format: int = FORMAT
    name: str
    submitted: float
    files: dict[str, str]  # the SHA-256 of each file that the job names
    sizes: Sizes


class Status(BaseModel):
    state: State = "queued"
    stage: str = ""
    attempt: int = 0
    step: int = 0
    steps: int = 0
    error: str | None = None
    notes: list[str] = []
    pack_tokens: int | None = None  # lowered from the job's, after running out of memory

    @property
    def ended(self) -> bool:
        return self.state not in ("queued", "running")


class Fault(BaseModel):
    """Why one of several ranks ended an attempt."""

    error: str
    refused: bool
    pack_tokens: int | None  # set if the job can go on with smaller packs


class Superseded(Exception):
    """A later attempt has taken the folder."""


@dataclass(frozen=True)
class JobFolder:
    path: Path

    @property
    def holds_job(self) -> bool:
        return (self.path / "folder.json").is_file()

    def manifest(self) -> Manifest:
        stored = json.loads((self.path / "folder.json").read_bytes())
        if stored.get("format") != FORMAT:
            raise Refusal(
                f"{self.path.resolve()} has format {stored.get('format')}, and this release of "
                f"Millrace reads format {FORMAT}; upgrade it"
            )
        return Manifest.model_validate(stored)

    def job(self) -> Job:
        return parse_job(YAML(typ="safe").load(self.path / "job.yaml"))

    def files(self) -> dict[str, Path]:
        return {name: self.input(digest) for name, digest in self.manifest().files.items()}

    def input(self, digest: str) -> Path:
        return self.path / "inputs" / digest

    def status(self) -> Status:
        status = Status.model_validate_json((self.path / "status.json").read_bytes())
        if not status.ended and self.cancellation.exists():
            return status.model_copy(update={"state": "cancelled", "stage": ""})
        return status

    @property
    def cancellation(self) -> Path:
        return self.path / "cancelled"

    def fault(self) -> Fault | None:
        """That of the latest attempt."""
        paths = self.path.glob("attempts/*/fault.json")
        return next((Fault.model_validate_json(path.read_bytes()) for path in paths), None)

    def checkpoints(self) -> dict[int, Path]:
        """By step, oldest first. Only whole ones ever have these names."""
        found = [path for path in self.path.glob("checkpoints/step-*") if path.name[5:].isdigit()]
        return dict(sorted((int(path.name[5:]), path) for path in found))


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
            self._path = attempts / str(self.number)
            with suppress(FileExistsError):
                self._path.mkdir()
                break
        for path in earlier:
            while not path.is_file():
                self._remove(path)
                with suppress(FileExistsError):
                    path.touch(exist_ok=False)

    @property
    def current(self) -> bool:
        return self._path.is_dir()

    @property
    def fault(self) -> Path:
        return self._path / "fault.json"

    @contextmanager
    def stage(self, name: str) -> Iterator[Path]:
        """Yields a path to write a file or folder at; then it replaces `name`, whole."""
        staged, target = self._scratch(), self.folder.path / name
        try:
            yield staged
            for path in (staged, *staged.rglob("*")):
                _sync(path)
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

    def set_job(self, job: Job) -> None:
        with self.stage("job.yaml") as path:
            YAML().dump(job.model_dump(mode="json"), path)

    def set_status(self, status: Status) -> None:
        self.write("status.json", status.model_dump_json())

    def delete(self, name: str) -> None:
        self._remove(self.folder.path / name)

    def _remove(self, path: Path) -> None:
        bin_ = self._scratch()
        try:
            bin_.mkdir()
            path.rename(bin_ / path.name)
        except OSError as error:
            if not self.current:
                raise Superseded from error
            if not isinstance(error, FileNotFoundError):
                raise
        shutil.rmtree(bin_, ignore_errors=True)

    def _scratch(self) -> Path:
        return self._path / uuid.uuid4().hex


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
