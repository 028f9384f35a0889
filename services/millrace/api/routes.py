"""The REST interface under /v1."""

import hashlib
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated, Any

import anyio
from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import PlainTextResponse, StreamingResponse
from fastapi.security import HTTPBearer
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel

from millrace.api import results
from millrace.api.guard import MAX_UPLOAD_BYTES
from millrace.api.submissions import Conflict, Submission, Submissions
from millrace.bus.board import Board, Heartbeat
from millrace.bus.connection import Bus
from millrace.job.folder import JobFolder, Status
from millrace.job.storage import Storage

# The guard checks the token; this only declares it in the OpenAPI document.
router = APIRouter(prefix="/v1", dependencies=[Depends(HTTPBearer(auto_error=False))])


@dataclass(frozen=True)
class Backend:
    storage: Storage
    submissions: Submissions
    bus: Bus


class Upload(BaseModel):
    digest: str
    size: int


class JobInfo(Status):
    id: str
    name: str
    submitted: float


class JobDetail(JobInfo):
    job: dict[str, Any]


def _backend(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


Server = Annotated[Backend, Depends(_backend)]


def _folder(id: str, server: Server) -> JobFolder:
    if not (folder := server.storage.folder(id)).holds_job:
        raise HTTPException(404, f"there is no job {id}")
    return folder


Folder = Annotated[JobFolder, Depends(_folder)]


def _info(folder: JobFolder) -> dict[str, Any]:
    manifest = folder.manifest()
    known = {"id": folder.path.name, "name": manifest.name, "submitted": manifest.submitted}
    return known | folder.status().model_dump()


@router.post("/files", status_code=201)
async def upload(request: Request, server: Server) -> Upload:
    """Stores the raw request body under its SHA-256 digest."""
    partial = anyio.Path(server.storage.path / "files" / f"partial-{uuid.uuid4().hex}")
    digest, size = hashlib.sha256(), 0
    try:
        async with await partial.open("wb") as file:
            async for chunk in request.stream():
                if (size := size + len(chunk)) > MAX_UPLOAD_BYTES:
                    raise HTTPException(413, f"a file may have at most {MAX_UPLOAD_BYTES} bytes")
                digest.update(chunk)
                await file.write(chunk)
        await partial.replace(server.storage.upload(digest.hexdigest()))
    finally:
        await partial.unlink(missing_ok=True)
    return Upload(digest=digest.hexdigest(), size=size)


@router.post("/jobs", status_code=201)
def submit(submission: Submission, server: Server) -> JobDetail:
    """Checks a job and its data, and queues it."""
    return inspect(server.submissions.submit(submission))


@router.get("/jobs")
def list_jobs(server: Server) -> list[JobInfo]:
    """Oldest first, which is the order in which unfinished ones run."""
    return [JobInfo(**_info(folder)) for folder in server.storage.jobs()]


@router.get("/jobs/{id}")
def inspect(folder: Folder) -> JobDetail:
    return JobDetail(**_info(folder), job=folder.job().model_dump(mode="json"))


@router.post("/jobs/{id}/cancel")
def cancel(folder: Folder) -> JobDetail:
    """Ends a queued or running job. Its checkpoints stay."""
    if not folder.status().ended:
        folder.cancellation.touch()
    return inspect(folder)


@router.post("/jobs/{id}/resume")
def resume(folder: Folder, server: Server, changed: Submission | None = None) -> JobDetail:
    """Queues an ended job again, from its newest checkpoint. A body replaces its settings."""
    server.submissions.resume(folder, changed)
    return inspect(folder)


@router.get("/jobs/{id}/events", response_class=EventSourceResponse)
async def events(folder: Folder) -> AsyncIterator[ServerSentEvent]:
    """`step`, `eval` and `status` events, from the first step until the job ends."""
    async for event in results.events(folder):
        yield event


@router.get("/jobs/{id}/metrics", response_model=list[dict[str, Any]])
def metrics(folder: Folder) -> Response:
    return Response(
        results.as_json_array(folder.path / "metrics.jsonl"), media_type="application/json"
    )


@router.get("/jobs/{id}/samples", response_model=list[dict[str, Any]])
def samples(folder: Folder) -> Response:
    return Response(
        results.as_json_array(folder.path / "samples.jsonl"), media_type="application/json"
    )


@router.get("/jobs/{id}/logs", response_class=PlainTextResponse)
def logs(folder: Folder) -> bytes:
    """Each service's log, under a heading."""
    files = sorted(folder.path.glob("logs/*.log"))
    return b"".join(f"== {path.stem} ==\n".encode() + results.whole_lines(path) for path in files)


@router.get("/jobs/{id}/model", response_class=StreamingResponse)
def model(folder: Folder) -> StreamingResponse:
    """The exported `transformers` folder, as a tar archive."""
    if not (folder.path / "model").is_dir():
        raise Conflict(f"job {folder.path.name} is {folder.status().state} and has no model")
    return StreamingResponse(results.as_tar(folder.path / "model"), media_type="application/x-tar")


@router.get("/workers")
def workers(server: Server) -> list[Heartbeat]:
    return Board(server.bus).workers()
