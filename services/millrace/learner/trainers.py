"""A `Trainer` on every rank, driven from rank 0 by broadcast commands."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Concatenate, NoReturn

import torch

from millrace.errors import Failure, Refusal
from millrace.job.folder import Fault
from millrace.learner.trainer import OutOfMemory, Trainer, TrainerSettings
from millrace.models.device import release_memory, sharing_cores
from millrace.models.ranks import Ranks

log = logging.getLogger(__name__)


class Trainers:
    """Only one thread may use it, since every call is a series of collectives."""

    def __init__(self, device: torch.device, ranks: Ranks, own_id: str) -> None:
        self._device, self.ranks, self.ids = device, ranks, ranks.gather(own_id)
        self._trainer: Trainer | None = None
        self._fault, self._dismissed = Path(os.devnull), False

    @contextmanager
    def opened(self, settings: TrainerSettings, fault: Path) -> Iterator[None]:
        """A rank that fails for a known reason writes it at `fault`, for the next attempt."""
        try:
            self._command(Trainers._open, settings, fault)
            yield
        finally:
            self._command(Trainers._close)

    def call[**P, T](
        self, method: Callable[Concatenate[Trainer, P], T], *args: P.args, **_: P.kwargs
    ) -> T:
        """Calls a method of `Trainer` on every rank, and returns rank 0's result."""
        result: T = self._command(Trainers._call, method, *args)
        return result

    def sleep(self) -> None:
        self.call(Trainer.sleep)

    def wake(self) -> None:
        self.call(Trainer.wake)

    def follow(self) -> None:
        """The life of every rank but 0, until it is dismissed."""
        while not self._dismissed:
            self._command(None)

    def dismiss(self) -> None:
        self._command(Trainers._dismiss)

    def _command(self, function: Callable[..., Any] | None, *arguments: Any) -> Any:
        try:
            function, arguments = self.ranks.broadcast((function, arguments))
            return function and function(self, *arguments)
        except Exception as error:
            if self.ranks.size == 1:
                raise
            self._end_attempt(error)

    def _end_attempt(self, error: Exception) -> NoReturn:
        """The other ranks may be inside a collective, so only a restart gets all back in step."""
        log.error("rank %d failed", self.ranks.index, exc_info=error)
        if isinstance(error, Refusal | Failure | OutOfMemory):
            fault = Fault(
                error=str(error),
                refused=isinstance(error, Refusal),
                pack_tokens=error.pack_tokens if isinstance(error, OutOfMemory) else None,
            )
            with suppress(OSError):
                (own := self._fault.with_suffix(f".{self.ranks.index}")).write_text(
                    fault.model_dump_json()
                )
                own.replace(self._fault)
        os._exit(1)

    def _open(self, settings: TrainerSettings, fault: Path) -> None:
        self._fault = fault
        with sharing_cores():
            self._trainer = Trainer(settings, self._device, self.ranks)

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return method(self._trainer, *arguments)

    def _dismiss(self) -> None:
        self._dismissed = True

    def _close(self) -> None:
        self._trainer = None
        release_memory()
