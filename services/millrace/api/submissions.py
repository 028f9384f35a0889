"""Putting a job into the queue, for the first time or again."""

import secrets
import shutil
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from millrace.errors import Refusal
from millrace.job.checks import Findings, check_job
from millrace.job.folder import Attempt, JobFolder, Manifest, Status
from millrace.job.schema import Job, parse_job
from millrace.job.storage import Storage


class Submission(BaseModel):
    model_config = ConfigDict(extra="forbid")

    job: dict[str, Any]
    files: dict[str, str] = {}  # the digest of the upload for each path that the job names
    id: str | None = None


class Conflict(Refusal):
    """The job's state does not allow it."""


class Submissions:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._writing = threading.Lock()

    def submit(self, submission: Submission) -> JobFolder:
        fresh = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"
        folder = self._storage.folder(submission.id or fresh)
        job = parse_job(submission.job)
        files = self._locate(job, submission.files, folder)
        findings = check_job(job, files)
        with self._writing:
            folder.path.mkdir(exist_ok=True)
            if any(folder.path.iterdir()):
                raise Conflict(f"job {folder.path.name} exists already")
            _store(folder, job, files, findings, step=0)
        return folder

    def resume(self, folder: JobFolder, changed: Submission | None) -> None:
        """Queues the job again, from its newest checkpoint and with any changed settings."""
        before, stored = folder.job(), folder.manifest().files
        job = parse_job(changed.job) if changed else folder.job()
        pinned = {model.path: model.revision for model in (before.model, *before.teachers.values())}
        for model in (job.model, *job.teachers.values()):
            model.revision = model.revision or pinned.get(model.path)
        files = self._locate(job, stored | (changed.files if changed else {}), folder)
        findings = check_job(job, files)
        with self._writing:
            status, digests = folder.status(), {name: path.name for name, path in files.items()}
            if not status.ended:
                raise Conflict(f"job {folder.path.name} is {status.state}; cancel it first")
            if status.state == "done" and (job.model_dump(), digests) == (
                before.model_dump(),
                stored,
            ):
                return
            step = max(folder.checkpoints(), default=0)
            if not step and (folder.path / "model").exists():
                raise Refusal(
                    "the job has a model but no checkpoint, so starting again would replace it. "
                    "Start a new job, in another folder."
                )
            if step:
                _refuse_changes(_fixed(before, stored), _fixed(job, digests))
            if job.train.steps and job.train.steps < step:
                raise Refusal(f"train.steps: the job has a checkpoint at step {step} already")
            _store(folder, job, files, findings, step)

    def _locate(self, job: Job, digests: Mapping[str, str], folder: JobFolder) -> dict[str, Path]:
        files = {}
        for name in (name for name in job.files if name in digests):
            places = self._storage.upload(digests[name]), folder.input(digests[name])
            if not (found := [path for path in places if path.is_file()]):
                raise Refusal(f"{name} has not been uploaded; POST it to /v1/files first")
            files[name] = found[0]
        return files


def _store(
    folder: JobFolder, job: Job, files: Mapping[str, Path], findings: Findings, step: int
) -> None:
    """Inputs are copied in, so that the folder alone is enough to resume."""
    folder.cancellation.touch()  # keeps the learner away until all is written
    attempt = Attempt(folder)
    for path in files.values():
        if not folder.input(path.name).exists():
            with attempt.stage(f"inputs/{path.name}") as staged:
                shutil.copyfile(path, staged)
    attempt.set_job(job)
    manifest = Manifest(
        name=job.name,
        sizes=findings.sizes,
        submitted=time.time(),
        files={name: path.name for name, path in files.items()},
    )
    attempt.set_status(Status(step=step, steps=findings.steps, notes=findings.notes))
    attempt.write("folder.json", manifest.model_dump_json())
    folder.cancellation.unlink()


def _fixed(job: Job, digests: Mapping[str, str]) -> dict[str, Any]:
    """What a checkpoint depends on. Every other setting takes effect on resume."""
    return {
        "seed": job.seed,
        "model": job.model.model_dump(exclude={"compute_dtype", "trust_remote_code"}),
        "data": [(source.path, source.agent, digests[source.path]) for source in job.data],
        "train": {"shuffle": job.train.shuffle},
        "algorithm": job.algorithm,
        "agents": {n: {"algorithm": a.algorithm} for n, a in job.agents.items() if a.algorithm},
    }


def _refuse_changes(before: dict[str, Any], after: dict[str, Any]) -> None:
    if changed := list(_differences(before, after, "")):
        raise Refusal(
            f"{', '.join(changed)}: cannot change once the job has a checkpoint. "
            "Start a new job, in another folder."
        )


def _differences(before: Any, after: Any, place: str) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(after, dict):
        for key in {**before, **after}:
            yield from _differences(before.get(key), after.get(key), f"{place}.{key}")
    elif before != after:
        yield place[1:]
