"""Putting a job into the queue, for the first time or again."""

import hashlib
import json
import os
import re
import secrets
import shutil
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from millrace.api.resuming import fixed_settings, refuse_changes
from millrace.data.rows import nesting
from millrace.errors import Refusal
from millrace.job.checks import Findings, check_job, planned_steps
from millrace.job.folder import Attempt, Conflict, JobFolder, Manifest, Status, Superseded
from millrace.job.inputs import Inputs, digest_of
from millrace.job.schema import Job, parse_job
from millrace.job.section import Location
from millrace.job.storage import Storage
from millrace.report.page import leave_report
from millrace_client.paths import MODEL_FILE

MAX_QUEUED, MAX_FILES, MAX_NESTING = 1000, 5000, 32


class Submission(BaseModel):
    model_config = ConfigDict(extra="forbid")

    # Described as a Job, and parsed later, so that a refusal is worded as for a job file.
    job: Annotated[dict[str, Any], BeforeValidator(lambda given: given, Job)]
    files: dict[Location, str] = Field(
        {}, max_length=MAX_FILES, description="The upload's digest for each path in the job."
    )
    id: str | None = Field(None, description="Up to 64 letters, digits, - and _.")

    @model_validator(mode="after")
    def _storable(self) -> Self:
        if nesting(self.job) > MAX_NESTING:
            raise ValueError(f"the job is nested more than {MAX_NESTING} deep")
        json.dumps([self.job, self.files, self.id], ensure_ascii=False, allow_nan=False).encode()
        return self


class QueueFull(Refusal):
    pass


class Submissions:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._writing = threading.Lock()

    def submit(self, submission: Submission, owner: str, key: str | None = None) -> JobFolder:
        """The same `key` from the same owner gives the same job again."""
        request = (_digest([owner, key]), _digest(submission.model_dump())) if key else None
        fresh = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"
        folder, job = self._storage.folder(submission.id or fresh), parse_job(submission.job)
        if earlier := self._admit(folder, request):
            return earlier
        self._storage.sweep()
        with self._storage.scratch() as scratch:
            inputs = self._inputs(job, submission.files, folder, scratch)
            findings = check_job(job, inputs, {})
            with self._writing:
                if earlier := self._admit(folder, request):
                    return earlier
                folder.path.mkdir(exist_ok=True)
                folder.beginning.touch()
                _store(folder, job, inputs, findings, Status(), owner, request)
                folder.beginning.unlink()
        return folder

    def check(self, submission: Submission) -> None:
        job = parse_job(submission.job)
        with self._storage.scratch() as scratch:
            check_job(job, self._inputs(job, submission.files, JobFolder(scratch), scratch), {})

    def cancel(self, folder: JobFolder) -> None:
        with self._writing:
            if (state := folder.status().state) in ("queued", "running", "paused"):
                folder.cancellation.touch()
            if state in ("queued", "paused"):  # so no learner will write its report
                with suppress(OSError, Superseded):
                    leave_report(Attempt(folder), folder.status())

    def pause(self, folder: JobFolder) -> None:
        with self._writing:
            # A queued job is paused at once, so a learner that is taking it must be fenced off.
            while (state := folder.status().state) == "queued":
                with suppress(Superseded):
                    Attempt(folder).write(folder.pause.name, "")
            if state == "running":
                folder.pause.touch()

    def resume(self, folder: JobFolder, changed: Submission | None) -> None:
        """Queues the job again, from its newest checkpoint and with any changed settings."""
        before, stored = folder.job(), folder.manifest()
        job = parse_job(changed.job) if changed else folder.job()
        self._require_ended(folder)
        self._require_room()
        pinned = {model.path: model.revision for model in before.models}
        for model in job.models:
            model.revision = model.revision or pinned.get(model.path)
        known = {key: each for key, each in stored.tables.items() if folder.input(each).exists()}
        with self._storage.scratch() as scratch:
            files = _merged(job, stored.files, changed.files if changed else {})
            inputs = self._inputs(job, files, folder, scratch)
            findings = check_job(job, inputs, known)
            with self._writing:
                status, step = self._require_ended(folder), max(folder.checkpoints(), default=0)
                same = (job.model_dump(), inputs.digests) == (before.model_dump(), stored.files)
                if status.state == "done" and same and findings.model == stored.model:
                    return
                if not step and (folder.path / "model").exists():
                    raise Refusal(
                        "the job has a model but no checkpoint, so starting again would replace "
                        "it. Start a new job, in another folder."
                    )
                if step:
                    earlier = Inputs(stored.files, folder.input, scratch)
                    refuse_changes(
                        fixed_settings(before, earlier, stored.tables, stored.model),
                        fixed_settings(job, inputs, findings.tables, findings.model),
                    )
                if findings.sizes.steps < step and job.train.steps is not None:
                    raise Refusal(f"train.steps: the job has a checkpoint at step {step} already")
                # The plan shapes the schedule, so it stands unless its own settings change.
                keys = {"steps", "epochs", "groups_per_step"}
                kept = job.train.model_dump(include=keys) == before.train.model_dump(include=keys)
                planned = planned_steps(job, findings.draws, step, folder.progress().position)
                findings.sizes.steps = stored.sizes.steps if step and kept else planned
                status = Status(step=step, best=status.best)
                _store(folder, job, inputs, findings, status, stored.owner, stored.request)

    def delete(self, folder: JobFolder) -> None:
        with self._writing:
            self._require_ended(folder)
            self._storage.delete(folder)

    def _admit(self, folder: JobFolder, request: tuple[str, str] | None) -> JobFolder | None:
        """The job that an earlier try made, or else None if there is room for this one."""
        for earlier, manifest, _ in self._storage.jobs() if request else ():
            if request and manifest.request and manifest.request[0] == request[0]:
                if manifest.request != request:
                    raise Conflict(f"that key was used for another job, {earlier.path.name}")
                return earlier
        if not folder.vacant:
            raise Conflict(f"job {folder.path.name} exists already")
        self._require_room()
        return None

    def _require_room(self) -> None:
        if len(self._storage.queue()) >= MAX_QUEUED:
            raise QueueFull(f"{MAX_QUEUED} jobs are queued, which is the most; cancel some or wait")

    def _require_ended(self, folder: JobFolder) -> Status:
        if not (status := folder.status()).ended:
            raise Conflict(f"job {folder.path.name} is {status.state}; pause or cancel it first")
        return status

    def _inputs(
        self, job: Job, digests: Mapping[str, str], folder: JobFolder, scratch: Path
    ) -> Inputs:
        """Of those that were sent, the ones that the job can use; and earlier jobs' models."""
        paths: dict[str, Path] = {}
        sent = Inputs(digests, paths.__getitem__, scratch)
        names = [*job.files, *sent.code_names(job)]
        names += [f"{m.path}/{name}" for m in job.models for name in sent.model_files(m.path)]
        used = {name: digests[name] for name in names if name in digests}
        for name, digest in used.items():
            places = self._storage.upload(digest), folder.input(digest)
            if not (found := [path for path in places if path.is_file()]):
                raise Refusal(f"{name} has not been uploaded; POST it to /v1/files first")
            paths[digest] = found[-1]
        for model in (model for model in job.models if not sent.model_files(model.path)):
            for path in self._earlier_model(model.path):
                used[f"{model.path}/{path.name}"] = digest = digest_of(path)
                paths[digest] = path
        return Inputs(used, lambda digest: paths.get(digest) or folder.input(digest), scratch)

    def _earlier_model(self, name: str) -> list[Path]:
        if not (parts := re.fullmatch(r"job:([^@]*)(?:@(\d{1,10}))?", name)):
            return []
        if not (earlier := self._storage.folder(parts[1])).holds_job:
            raise Refusal(f"model {name}: there is no such job")
        try:
            weights = earlier.weights(int(parts[2]) if parts[2] else None)
        except Conflict as error:
            raise Refusal(f"model {name}: {error}") from None
        if weights.name != "model":
            raise Refusal(f"model {name}: that checkpoint has an adapter only; leave out the step")
        return [path for path in weights.iterdir() if MODEL_FILE.fullmatch(path.name)]


def _merged(job: Job, stored: Mapping[str, str], sent: Mapping[str, str]) -> dict[str, str]:
    """A model folder that is sent again replaces the stored one whole."""
    fresh = tuple(f"{m.path}/" for m in job.models if f"{m.path}/config.json" in sent)
    return {name: each for name, each in stored.items() if not name.startswith(fresh)} | {**sent}


def _store(
    folder: JobFolder,
    job: Job,
    inputs: Inputs,
    findings: Findings,
    status: Status,
    owner: str,
    request: tuple[str, str] | None,
) -> None:
    """Inputs are put in the folder, so that it is enough to resume from."""
    attempt = Attempt(folder)
    files = {digest: inputs.locate(digest) for digest in inputs.digests.values()}
    files |= {digest: inputs.scratch / digest for digest in findings.tables.values()}
    for digest, path in files.items():
        if not folder.input(digest).exists():
            with attempt.stage(f"inputs/{digest}") as staged:
                try:
                    os.link(path, staged)
                except OSError:  # another disk
                    shutil.copyfile(path, staged)
    manifest = Manifest(
        name=job.name,
        owner=owner,
        submitted=time.time(),
        request=request,
        files=dict(inputs.digests),
        tables=findings.tables,
        model=findings.model,
        job=job.model_dump(mode="json"),
        sizes=findings.sizes,
    )
    status.steps, status.notes = findings.sizes.steps, findings.notes
    attempt.delete("report.html")
    attempt.commit(manifest, status)
    for path in folder.path.glob("inputs/*"):
        if path.name not in files:
            path.unlink()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
