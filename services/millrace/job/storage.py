"""The storage folder: uploads by content, and job folders. The unfinished are the queue."""

import logging
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from millrace.errors import Refusal
from millrace.job.folder import Attempt, JobFolder, Manifest, Status

log = logging.getLogger(__name__)

JOB_ID = r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}"
DIGEST = r"[0-9a-f]{64}"
_ABANDONED_SECONDS = 24 * 3600


class Listing(NamedTuple):
    folder: JobFolder
    manifest: Manifest
    status: Status


class Storage:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._read: dict[str, tuple[int, Listing | None]] = {}

    def create(self) -> None:
        for name in ("jobs", "files", "scratch"):
            (self.path / name).mkdir(parents=True, exist_ok=True)

    def folder(self, job_id: str) -> JobFolder:
        if not re.fullmatch(JOB_ID, job_id):
            raise Refusal(f"{job_id!r:.80} is not a job id: up to 64 letters, digits, - and _")
        return JobFolder(self.path / "jobs" / job_id)

    def upload(self, digest: str) -> Path:
        if not re.fullmatch(DIGEST, digest):
            raise Refusal(f"{digest!r:.80} is not a SHA-256 digest")
        return self.path / "files" / digest

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty folder on the same disk as the jobs."""
        (path := self.path / "scratch" / uuid.uuid4().hex).mkdir()
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def jobs(self) -> list[Listing]:
        """Oldest first, less those that this release cannot read."""
        read = {}
        with suppress(FileNotFoundError), os.scandir(self.path / "jobs") as entries:
            for entry in entries:
                with suppress(OSError):
                    read[entry.name] = self._listing(entry)
        self._read = read
        listings = [listing for _, listing in read.values() if listing]
        return sorted(listings, key=lambda listing: listing.manifest.submitted)

    def queue(self) -> list[Listing]:
        """The job that runs, or will, and then those that wait."""
        return [listing for listing in self.jobs() if not listing.status.ended]

    def delete(self, folder: JobFolder) -> None:
        """With the uploads that no other job uses."""
        own = folder.manifest().files.values()
        with suppress(OSError):  # a full disk must not prevent it
            Attempt(folder)
        folder.path.rename(bin_ := self.path / "scratch" / uuid.uuid4().hex)
        shutil.rmtree(bin_, ignore_errors=True)
        for digest in set(own) - self._in_use():
            self.upload(digest).unlink(missing_ok=True)

    def sweep(self) -> None:
        """Removes uploads that no job took up, and what a killed api left, after a day."""
        in_use, oldest = self._in_use(), time.time() - _ABANDONED_SECONDS
        for path in (*self.path.glob("files/*"), *self.path.glob("scratch/*")):
            with suppress(OSError):
                if path.name not in in_use and path.stat().st_mtime < oldest:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _in_use(self) -> set[str]:
        return {digest for listing in self.jobs() for digest in listing.manifest.files.values()}

    def _listing(self, entry: os.DirEntry[str]) -> tuple[int, Listing | None]:
        """Every change is a rename in the folder, so one that is unchanged is not read again."""
        stamp, folder = entry.stat().st_mtime_ns, JobFolder(Path(entry.path))
        if (known := self._read.get(entry.name)) and known[0] == stamp:
            return known
        # A clock's tick may hold two changes.
        stamp = stamp if time.time_ns() - stamp > 2e9 else -1
        try:
            held = folder.holds_job
            return stamp, Listing(folder, folder.manifest(), folder.status()) if held else None
        except Refusal as error:
            if stamp != -1:
                log.warning("%s", error)
            return stamp, None
