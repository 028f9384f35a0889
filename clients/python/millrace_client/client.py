"""The REST interface as Python calls."""

import hashlib
import json
import shutil
import tarfile
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import quote

from httpx_sse import EventSource

from millrace_client.connection import Connection
from millrace_client.errors import ClientError, Missing, Refused, Unreachable
from millrace_client.jobfile import JobFile

State = Literal["queued", "running", "paused", "done", "failed", "refused", "cancelled"]
Line = dict[str, Any]
Progress = Callable[[str, int, int], None]  # a file's name, the bytes sent, and its size


@dataclass(frozen=True)
class JobInfo:
    id: str
    name: str
    owner: str
    state: State
    stage: str
    step: int
    steps: int
    ahead: int | None  # unfinished jobs before this one
    error: str | None
    stall: str | None  # why there has been no progress for a while
    bottleneck: str | None  # rollout, reward, teacher or learner
    best: int | None  # the step of the checkpoint that `eval.keep_best` keeps
    restarts: list[int]  # the steps at which the last few learners died
    notes: list[str]
    checkpoints: list[int] | None = None  # this and `job` are left out of a list of jobs
    job: dict[str, Any] | None = None
    warning: str | None = None  # why the last few steps had nothing to learn from

    @property
    def ended(self) -> bool:
        return self.state not in ("queued", "running")


@dataclass(frozen=True)
class Event:
    """`step` and `eval` carry a line of metrics.jsonl or evals.jsonl; `status` the job's state."""

    kind: Literal["step", "eval", "status"]
    data: Line


class Client:
    """The URL and token default to `MILLRACE_URL` and `MILLRACE_TOKEN`.

    Once the server has answered, or from the start if `patient`, calls wait five minutes for it.
    """

    def __init__(
        self, url: str | None = None, token: str | None = None, patient: bool = False
    ) -> None:
        self._server = Connection(url, token, patient)
        self.url = self._server.url

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._server.close()

    def upload(self, path: Path, progress: Progress | None = None) -> str:
        """Sends the file unless the server has it, and returns its digest."""

        def chunks() -> Iterator[bytes]:
            with path.open("rb") as file:
                while chunk := file.read(2**20):
                    yield chunk
                    if progress:
                        progress(path.name, file.tell(), path.stat().st_size)

        def send() -> str:
            with self._server.stream("POST", "/files", content=chunks()) as response:
                return str(json.loads(response.read())["digest"])

        try:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            try:
                return str(self._server.json("GET", f"/files/{digest}")["digest"])
            except Missing:
                return self._server.retrying(send)
        except OSError as error:
            raise Refused(f"cannot read {path}: {error.strerror}") from None

    def submit(
        self,
        job: JobFile,
        job_id: str | None = None,
        key: str | None = None,
        progress: Progress | None = None,
    ) -> JobInfo:
        """With the `key` of an earlier submission, returns that job and makes no other."""
        body = self._submission(job, progress) | {"id": job_id}
        headers = {"Idempotency-Key": quote(key or uuid.uuid4().hex)}
        return _info(self._server.json("POST", "/jobs", json=body, headers=headers))

    def check(self, job: JobFile, progress: Progress | None = None) -> None:
        """Raises `Refused` if a submission would. Queues nothing."""
        self._server.read("POST", "/checks", json=self._submission(job, progress))

    def resume(
        self, job_id: str, job: JobFile | None = None, progress: Progress | None = None
    ) -> JobInfo:
        body = job and self._submission(job, progress)
        return _info(self._server.json("POST", _path(job_id, "/resume"), json=body))

    def cancel(self, job_id: str) -> JobInfo:
        return _info(self._server.json("POST", _path(job_id, "/cancel")))

    def pause(self, job_id: str) -> JobInfo:
        """Returns once the job has its checkpoint and has left the queue."""
        job = _info(self._server.json("POST", _path(job_id, "/pause")))
        while not job.ended:
            time.sleep(0.2)
            job = self.job(job_id)
        return job

    def delete(self, job_id: str) -> None:
        self._server.read("DELETE", _path(job_id))

    def job(self, job_id: str) -> JobInfo:
        return _info(self._server.json("GET", _path(job_id)))

    def jobs(self) -> list[JobInfo]:
        return [_info(each) for each in self._server.json("GET", "/jobs")]

    def workers(self) -> list[Line]:
        return list(self._server.json("GET", "/workers"))

    def metrics(self, job_id: str) -> list[Line]:
        return list(self._server.json("GET", _path(job_id, "/metrics")))

    def evals(self, job_id: str) -> list[Line]:
        return list(self._server.json("GET", _path(job_id, "/evals")))

    def samples(self, job_id: str) -> list[Line]:
        return list(self._server.json("GET", _path(job_id, "/samples")))

    def report(self, job_id: str) -> str:
        """As HTML, and up to now if the job is running."""
        return self._server.read("GET", _path(job_id, "/report")).decode()

    def logs(self, job_id: str) -> str:
        return self._server.read("GET", _path(job_id, "/logs")).decode(errors="replace")

    def follow_logs(self, job_id: str) -> Iterator[tuple[str, str]]:
        """Each line with its service, until the job ends."""
        offsets = dict.fromkeys(("learner", "rollout", "teacher"), 0)
        while True:
            ended, before = self.job(job_id).ended, dict(offsets)
            for service, offset in before.items():
                query = {"service": service, "offset": offset}
                text = self._server.read("GET", _path(job_id, "/logs"), params=query)
                offsets[service] += len(text)
                yield from ((service, line.decode(errors="replace")) for line in text.splitlines())
            if offsets == before:
                if ended:
                    return
                time.sleep(0.5)

    def events(self, job_id: str) -> Iterator[Event]:
        """Until the job ends. After a dropped connection, what was already seen is left out."""
        seen: set[int] = set()
        while True:
            self.job(job_id)  # waits for the server
            with (
                suppress(Unreachable),
                self._server.stream("GET", _path(job_id, "/events"), timeout=60) as response,
            ):
                for sent in EventSource(response).iter_sse():
                    if sent.data and (sent.event == "status" or hash(sent.data) not in seen):
                        seen.add(hash(sent.data))
                        kind: Any = sent.event
                        yield (event := Event(kind, json.loads(sent.data)))
                        if event.data.get("state") not in (None, "queued", "running"):
                            return
            time.sleep(0.25)

    def download(
        self, job_id: str, folder: Path, step: int | None = None, adapter: bool = False
    ) -> None:
        """Writes the result, or a checkpoint's model, into a new or empty folder."""
        query = {"adapter": adapter} | ({} if step is None else {"step": step})
        self._unpack(_path(job_id, "/model"), query, folder)

    def download_record(self, job_id: str, folder: Path) -> None:
        """Writes the resolved job, its histories and its logs into a new or empty folder."""
        self._unpack(_path(job_id, "/record"), {}, folder)

    def _unpack(self, path: str, query: dict[str, Any], folder: Path) -> None:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise Refused(f"{folder} is not an empty folder")

        def fetch() -> None:
            with self._server.stream("GET", path, params=query, timeout=120) as response:
                folder.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(dir=folder) as staged:
                    source: Any = _Readable(response.iter_bytes())
                    with tarfile.open(fileobj=source, mode="r|", bufsize=2**20) as tar:
                        tar.extractall(staged, filter="data")
                    for each in Path(staged).iterdir():
                        shutil.move(each, folder)

        try:
            self._server.retrying(fetch)
        except (OSError, tarfile.TarError) as error:
            raise ClientError(f"cannot write {folder}: {error}") from None

    def _submission(self, job: JobFile, progress: Progress | None) -> dict[str, Any]:
        digests = {name: self.upload(path, progress) for name, path in job.files.items()}
        return {"job": job.settings, "files": digests}


@dataclass
class _Readable:
    """Enough of a file for a tar stream, which takes pieces of any size."""

    chunks: Iterator[bytes]

    def read(self, _: int) -> bytes:
        return next(self.chunks, b"")


def _path(job_id: str, tail: str = "") -> str:
    if job_id.strip(".") == "":
        raise Refused(f"{job_id!r} is not a job id")
    return f"/jobs/{quote(job_id, safe='')}{tail}"


def _info(reply: dict[str, Any]) -> JobInfo:
    return JobInfo(
        **{each.name: reply[each.name] for each in fields(JobInfo) if each.name in reply}
    )
