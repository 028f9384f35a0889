"""A job as users see it: what its folder says, its place in the queue, and what no learner can."""

import time
from collections.abc import Sequence
from typing import Any

from pydantic import Field

from millrace.bus.board import Board
from millrace.bus.connection import Bus
from millrace.job.folder import JobFolder, Status
from millrace.job.storage import Listing, Storage


class JobInfo(Status):
    id: str
    name: str
    owner: str
    submitted: float = Field(description="When it was submitted or last resumed, in Unix time.")
    ahead: int | None = Field(description="Unfinished jobs before this one, while it is one.")


class JobDetail(JobInfo):
    checkpoints: list[int] = Field(description="The steps that have one.")
    job: dict[str, Any] = Field(description="The resolved settings.")


class Overview:
    def __init__(self, storage: Storage, bus: Bus, patience: float) -> None:
        self._storage, self._bus, self._patience = storage, bus, patience

    def jobs(self) -> list[JobInfo]:
        listings = self._storage.jobs()
        queue = [listing.folder for listing in listings if not listing.status.ended]
        return [self._info(listing, queue) for listing in listings]

    def job(self, folder: JobFolder) -> JobInfo:
        listing = Listing(folder, folder.manifest(), folder.status())
        queue = [] if listing.status.ended else [each.folder for each in self._storage.queue()]
        return self._info(listing, queue)

    def detail(self, folder: JobFolder) -> JobDetail:
        settings, steps = folder.job().model_dump(mode="json"), list(folder.checkpoints())
        return JobDetail(**self.job(folder).model_dump(), checkpoints=steps, job=settings)

    def _info(self, listing: Listing, queue: Sequence[JobFolder]) -> JobInfo:
        folder, manifest, status = listing
        ahead = queue.index(folder) if not status.ended and folder in queue else None
        stall = (ahead == 0 and self._outage(folder)) or status.stall
        return JobInfo(
            **status.model_dump() | {"stall": stall},
            id=folder.path.name,
            name=manifest.name,
            owner=manifest.owner,
            submitted=manifest.submitted,
            ahead=ahead,
        )

    def _outage(self, folder: JobFolder) -> str | None:
        """A learner writes the status, so it cannot say that it is gone, or cut off."""
        still = time.time() - (folder.path / "status.json").stat().st_mtime > self._patience
        if not (still or folder.status().stall):
            return None
        late = f"no progress for over {self._patience:g} s"
        if fault := self._bus.fault():
            return f"{late}: Redis cannot be used: {fault}"
        if not (board := Board(self._bus)).read()[0]:
            return f"{late}: no learner is running, or it is frozen or cut off from Redis"
        errors = (w.error for w in board.workers() if w.role == "learner" and w.error)
        return next((f"{late}: the learner {error}" for error in errors), None)
