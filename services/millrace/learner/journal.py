"""The job folder as one attempt writes it: histories, logs and status."""

import json
import logging
import math
import os
import shutil
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import IO, Any, Self

from millrace import logs
from millrace.job.folder import Attempt, Progress, Status

_HISTORIES = ("metrics.jsonl", "groups.jsonl", "evals.jsonl", "samples.jsonl")
_ROLES = ("learner", "rollout", "teacher")


class Journal(logging.Handler):
    """Entering it cuts the histories at the newest checkpoint, and takes the learner's log.

    Each file is replaced by a copy and opened once, so an earlier attempt writes to nothing.
    """

    def __init__(self, attempt: Attempt, status: Status) -> None:
        super().__init__()
        self.setFormatter(logs.TEXT)
        self._attempt, self._folder = attempt, attempt.folder
        self._files: dict[str, IO[bytes]] = {}
        self._writing, self._changing = threading.Lock(), threading.Lock()
        self.checkpoint = self._folder.newest_checkpoint()
        self.start = self._folder.progress()
        self.status = status

    def __enter__(self) -> Self:
        for name in _HISTORIES:
            self._reopen(name, self.start.history_bytes.get(name, 0))
        for role in _ROLES:
            self._reopen(f"logs/{role}.log", None)
        evaluated = (self._folder.path / "evals.jsonl").read_bytes().splitlines()
        self.evaluations: list[dict[str, Any]] = list(map(json.loads, evaluated))
        self.set_status(state="running", attempt=self._attempt.number, step=self.start.step)
        logging.getLogger().addHandler(self)
        return self

    def __exit__(self, *_: object) -> None:
        logging.getLogger().removeHandler(self)
        for file in self._files.values():
            with suppress(OSError):
                file.close()

    def append(self, name: str, lines: Iterable[Mapping[str, Any]]) -> None:
        self._write(name, "".join(json.dumps(_finite(line)) + "\n" for line in lines))

    def log(self, role: str, line: str) -> None:
        with suppress(OSError, KeyError):  # a full disk is reported where it costs a result
            self._write(f"logs/{role}.log", line + "\n")

    def emit(self, record: logging.LogRecord) -> None:
        self.log("learner", self.format(record))

    def set_status(self, **changes: Any) -> None:
        with self._changing:
            if (status := self.status.model_copy(update=changes)) != self.status:
                self._attempt.set_status(status)
                self.status = status

    def stamped(self, progress: Progress) -> Progress:
        """With where the histories end now."""
        sizes = {name: self._files[name].tell() for name in _HISTORIES}
        return progress.model_copy(update={"history_bytes": sizes})

    def sync(self) -> None:
        for name in _HISTORIES:
            os.fsync(self._files[name].fileno())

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
