"""The storage folder: uploads by content, and job folders. The unfinished are the queue."""

import re
from dataclasses import dataclass
from pathlib import Path

from millrace.errors import Refusal
from millrace.job.folder import JobFolder

JOB_ID = r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}"
DIGEST = r"[0-9a-f]{64}"


@dataclass(frozen=True)
class Storage:
    path: Path

    def create(self) -> None:
        for name in ("jobs", "files"):
            (self.path / name).mkdir(parents=True, exist_ok=True)

    def folder(self, job_id: str) -> JobFolder:
        if not re.fullmatch(JOB_ID, job_id):
            raise Refusal(f"{job_id!r} is not a job id: up to 64 letters, digits, - and _")
        return JobFolder(self.path / "jobs" / job_id)

    def upload(self, digest: str) -> Path:
        if not re.fullmatch(DIGEST, digest):
            raise Refusal(f"{digest!r} is not a SHA-256 digest")
        return self.path / "files" / digest

    def jobs(self) -> list[JobFolder]:
        """Oldest first, less those in a format that this release cannot read."""
        submitted = {}
        for path in self.path.glob("jobs/*/folder.json"):
            folder = JobFolder(path.parent)
            try:
                submitted[folder] = folder.manifest().submitted
            except (Refusal, FileNotFoundError):
                continue
        return sorted(submitted, key=submitted.__getitem__)

    def next_job(self) -> JobFolder | None:
        return next((folder for folder in self.jobs() if not folder.status().ended), None)
