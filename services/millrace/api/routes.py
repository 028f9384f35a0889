"""The REST interface under /v1."""

import hashlib
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated, Any

import anyio
from fastapi import APIRouter, Depends, Header, HTTPException, Query, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse, StreamingResponse
from fastapi.security import HTTPBearer
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel

from millrace.api import results
from millrace.api.guard import MAX_UPLOAD_BYTES
from millrace.api.overview import JobDetail, JobInfo, Overview
from millrace.api.submissions import Submission, Submissions
from millrace.bus.board import Board, Heartbeat
from millrace.bus.connection import Bus
from millrace.job.folder import JobFolder
from millrace.job.storage import Storage
from millrace.report.page import POLICY, job_report
from millrace.vocabulary import Role

Lines = list[dict[str, Any]]
_BYTES = {"schema": {"type": "string", "format": "binary"}}
_TAR: dict[int | str, dict[str, Any]] = {200: {"content": {"application/x-tar": _BYTES}}}


class Problem(BaseModel):
    detail: str


_PROBLEMS = {
    400: "The body is not JSON",
    401: "The token is missing or wrong",
    404: "There is no such job or file",
    409: "The job's state does not allow it",
    411: "The body has no stated length",
    413: "The body is too large",
    422: "The job or request is refused",
    429: "The queue is full",
    503: "Redis cannot be used",
    507: "The storage folder cannot be written",
}
router = APIRouter(
    prefix="/v1",
    # The guard checks the token; this only declares it in the OpenAPI document.
    dependencies=[Depends(HTTPBearer(auto_error=False))],
    responses={code: {"model": Problem, "description": text} for code, text in _PROBLEMS.items()},
    generate_unique_id_function=lambda route: route.name,
)


@dataclass(frozen=True)
class Backend:
    storage: Storage
    submissions: Submissions
    overview: Overview
    bus: Bus


class Upload(BaseModel):
    digest: str
    size: int


async def _backend(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


Server = Annotated[Backend, Depends(_backend)]


def _folder(id: str, server: Server) -> JobFolder:
    if not (folder := server.storage.folder(id)).holds_job:
        raise HTTPException(404, f"there is no job {id}")
    folder.manifest()
    return folder


Folder = Annotated[JobFolder, Depends(_folder)]


@router.post(
    "/files",
    status_code=201,
    openapi_extra={"requestBody": {"content": {"application/octet-stream": _BYTES}}},
)
async def upload(request: Request, server: Server) -> Upload:
    """Stores the raw request body under its SHA-256 digest."""
    digest, size = hashlib.sha256(), 0
    with server.storage.scratch() as scratch:
        async with await anyio.open_file(scratch / "upload", "wb") as file:
            async for chunk in request.stream():
                if (size := size + len(chunk)) > MAX_UPLOAD_BYTES:
                    raise HTTPException(413, f"a file may have at most {MAX_UPLOAD_BYTES} bytes")
                digest.update(chunk)
                await file.write(chunk)
            await file.flush()
            await anyio.to_thread.run_sync(os.fsync, file.wrapped.fileno())
        (scratch / "upload").replace(server.storage.upload(digest.hexdigest()))
    return Upload(digest=digest.hexdigest(), size=size)


@router.get("/files/{digest}")
def uploaded(digest: str, server: Server) -> Upload:
    """Whether a file is there already, so that it need not be sent again."""
    if not (path := server.storage.upload(digest)).is_file():
        raise HTTPException(404, "there is no such file")
    os.utime(path)
    return Upload(digest=digest, size=path.stat().st_size)


@router.post("/jobs", status_code=201)
def submit(
    submission: Submission,
    server: Server,
    request: Request,
    idempotency_key: Annotated[str | None, Header(max_length=200)] = None,
) -> JobDetail:
    """Checks a job and its data, and queues it. Sent again with its key, it makes no second job."""
    folder = server.submissions.submit(submission, request.state.owner, idempotency_key)
    return server.overview.detail(folder)


@router.post("/checks", status_code=204)
def check(submission: Submission, server: Server) -> None:
    """Checks a job and its data as a submission would, and queues nothing."""
    server.submissions.check(submission)


@router.get("/jobs")
def list_jobs(server: Server) -> list[JobInfo]:
    """Oldest first, which is the order in which unfinished ones run."""
    return server.overview.jobs()


@router.get("/jobs/{id}")
def inspect(folder: Folder, server: Server) -> JobDetail:
    """Where a job stands, with its checkpoints and resolved settings."""
    return server.overview.detail(folder)


@router.delete("/jobs/{id}", status_code=204)
def delete(folder: Folder, server: Server) -> None:
    """Removes an ended job, with its model and the uploads that only it used."""
    server.submissions.delete(folder)


@router.post("/jobs/{id}/cancel")
def cancel(folder: Folder, server: Server) -> JobDetail:
    """Ends a job at once. Its checkpoints stay."""
    server.submissions.cancel(folder)
    return server.overview.detail(folder)


@router.post("/jobs/{id}/pause")
def pause(folder: Folder, server: Server) -> JobDetail:
    """Takes a job out of the queue. A running one is `paused` once it has saved a checkpoint."""
    server.submissions.pause(folder)
    return server.overview.detail(folder)


@router.post("/jobs/{id}/resume")
def resume(folder: Folder, server: Server, changed: Submission | None = None) -> JobDetail:
    """Queues an ended job again, from its newest checkpoint. A body replaces its settings."""
    server.submissions.resume(folder, changed)
    return server.overview.detail(folder)


@router.get("/jobs/{id}/events", response_class=EventSourceResponse)
async def events(folder: Folder, server: Server) -> AsyncIterator[ServerSentEvent]:
    """`step`, `eval` and `status` events, from the first step until the job ends."""
    async for event in results.events(folder, server.overview):
        yield event


@router.get("/jobs/{id}/metrics", response_model=Lines)
def metrics(folder: Folder) -> Response:
    """The lines of metrics.jsonl."""
    return _history(folder, "metrics")


@router.get("/jobs/{id}/evals", response_model=Lines)
def evals(folder: Folder) -> Response:
    """The lines of evals.jsonl."""
    return _history(folder, "evals")


@router.get("/jobs/{id}/samples", response_model=Lines)
def samples(folder: Folder) -> Response:
    """The lines of samples.jsonl."""
    return _history(folder, "samples")


@router.get("/jobs/{id}/logs", response_class=PlainTextResponse)
def logs(
    folder: Folder, service: Role | None = None, offset: Annotated[int, Query(ge=0, lt=2**40)] = 0
) -> Response:
    """Each service's log under a heading; or a few MiB of one service's, from a byte offset."""
    if service:
        return PlainTextResponse(results.whole_lines(folder.path / f"logs/{service}.log", offset))
    return StreamingResponse(results.all_logs(folder), media_type="text/plain")


@router.get("/jobs/{id}/report", response_class=HTMLResponse)
def report(folder: Folder) -> Response:
    """Curves, figures and samples up to now, as one page that loads and runs nothing."""
    headers = {"Content-Security-Policy": POLICY, "X-Content-Type-Options": "nosniff"}
    return HTMLResponse(job_report(folder.path), headers=headers)


@router.get("/jobs/{id}/model", response_class=StreamingResponse, responses=_TAR)
def model(folder: Folder, step: int | None = None, adapter: bool = False) -> Response:
    """A `transformers` folder: the result, or a checkpoint's, which under LoRA is its adapter."""
    root = folder.weights(step, adapter)
    return StreamingResponse(results.as_tar(root, root.rglob("*")), media_type="application/x-tar")


@router.get("/jobs/{id}/record", response_class=StreamingResponse, responses=_TAR)
def record(folder: Folder) -> Response:
    """The resolved job, its histories and its logs."""
    archive = results.as_tar(folder.path, results.record_of(folder))
    return StreamingResponse(archive, media_type="application/x-tar")


@router.get("/workers")
def workers(server: Server) -> list[Heartbeat]:
    """The live ones, with their devices and models."""
    return Board(server.bus).workers()


def _history(folder: JobFolder, name: str) -> Response:
    lines = results.as_json_array(folder.path / f"{name}.jsonl")
    return StreamingResponse(lines, media_type="application/json")
