"""The REST interface as Python calls."""

import json
import os
import tarfile
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import quote

import httpx
from httpx_sse import EventSource

from millrace_client.errors import ClientError, Refused
from millrace_client.jobfile import JobFile

_RECONNECTIONS = 120


@dataclass(frozen=True)
class JobInfo:
    id: str
    name: str
    state: Literal["queued", "running", "done", "failed", "refused", "cancelled"]
    stage: str
    step: int
    steps: int
    error: str | None
    notes: list[str]


@dataclass(frozen=True)
class Event:
    """`step` and `eval` carry a line of metrics.jsonl or evals.jsonl; `status` the job's state."""

    kind: str
    data: dict[str, Any]


class Client:
    """The URL and token default to `MILLRACE_URL` and `MILLRACE_TOKEN`."""

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self.url = url or os.environ.get("MILLRACE_URL") or "http://127.0.0.1:8000"
        if not (token := token or os.environ.get("MILLRACE_TOKEN")):
            raise Refused(
                "set MILLRACE_TOKEN to the server's token; `millrace up` says where it is"
            )
        self._http = httpx.Client(
            base_url=f"{self.url.rstrip('/')}/v1",
            headers={"Authorization": f"Bearer {token.strip()}"},
            timeout=httpx.Timeout(None, connect=10),
            mounts=dict.fromkeys(("all://127.0.0.1", "all://localhost")),  # never through a proxy
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def upload(self, path: Path) -> str:
        """Returns the digest by which a job can name the file."""
        try:
            with path.open("rb") as file:
                return str(self._json("POST", "/files", content=file)["digest"])
        except OSError as error:
            raise Refused(f"cannot read {path}: {error.strerror}") from None

    def submit(self, job: JobFile, job_id: str | None = None) -> JobInfo:
        return _info(self._json("POST", "/jobs", json=self._submission(job) | {"id": job_id}))

    def resume(self, job_id: str, job: JobFile | None = None) -> JobInfo:
        body = job and self._submission(job)
        return _info(self._json("POST", _path(job_id, "/resume"), json=body))

    def cancel(self, job_id: str) -> JobInfo:
        return _info(self._json("POST", _path(job_id, "/cancel")))

    def job(self, job_id: str) -> JobInfo:
        return _info(self._json("GET", _path(job_id)))

    def jobs(self) -> list[JobInfo]:
        return [_info(each) for each in self._json("GET", "/jobs")]

    def workers(self) -> list[dict[str, Any]]:
        return list(self._json("GET", "/workers"))

    def metrics(self, job_id: str) -> list[dict[str, Any]]:
        return list(self._json("GET", _path(job_id, "/metrics")))

    def samples(self, job_id: str) -> list[dict[str, Any]]:
        return list(self._json("GET", _path(job_id, "/samples")))

    def logs(self, job_id: str) -> str:
        with self._request("GET", _path(job_id, "/logs")) as response:
            response.read()
            return response.text

    def events(self, job_id: str) -> Iterator[Event]:
        """Until the job ends. After a dropped connection, what was already seen is left out."""
        seen: set[int] = set()
        failures = 0
        while True:
            try:
                with self._request("GET", _path(job_id, "/events"), timeout=60) as response:
                    for sent in EventSource(response).iter_sse():
                        failures = 0
                        if sent.data and (sent.event == "status" or hash(sent.data) not in seen):
                            seen.add(hash(sent.data))
                            yield (event := Event(sent.event, json.loads(sent.data)))
                            if event.data.get("state") not in (None, "queued", "running"):
                                return
            except Refused:
                raise
            except ClientError:
                if not seen or (failures := failures + 1) > _RECONNECTIONS:
                    raise
            time.sleep(0.5)

    def download(self, job_id: str, folder: Path) -> None:
        """Writes the trained model into a new or empty folder."""
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise Refused(f"{folder} is not an empty folder")
        with self._request("GET", _path(job_id, "/model")) as response:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as archive:
                archive.writelines(response.iter_bytes())
                archive.seek(0)
                with tarfile.open(fileobj=archive) as tar:
                    tar.extractall(folder, filter="data")

    def _submission(self, job: JobFile) -> dict[str, Any]:
        digests = {name: self.upload(path) for name, path in job.files.items()}
        return {"job": job.settings, "files": digests}

    def _json(self, method: str, path: str, **options: Any) -> Any:
        with self._request(method, path, **options) as response:
            return json.loads(response.read())

    @contextmanager
    def _request(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **options) as response:
                if not response.is_success:
                    response.read()
                    ours = response.headers.get("content-type") == "application/json"
                    detail = response.json().get("detail") if ours else None
                    kind = Refused if response.is_client_error else ClientError
                    raise kind(detail or f"{self.url} answered {response.status_code}")
                yield response
        except httpx.HTTPError as error:
            raise ClientError(f"cannot reach Millrace at {self.url}: {error}") from None


def _path(job_id: str, tail: str = "") -> str:
    return f"/jobs/{quote(job_id, safe='')}{tail}"


def _info(reply: dict[str, Any]) -> JobInfo:
    return JobInfo(**{field.name: reply[field.name] for field in fields(JobInfo)})
