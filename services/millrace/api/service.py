"""The api: the REST interface, health and metrics, and job files for the workers."""

import errno
from importlib.metadata import version

import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from redis import RedisError
from starlette.requests import ClientDisconnect

from millrace.api.gauges import Gauges
from millrace.api.guard import Guard
from millrace.api.overview import Overview
from millrace.api.routes import Backend, Folder, router
from millrace.api.submissions import QueueFull, Submissions
from millrace.bus.connection import Bus
from millrace.errors import Refusal, located
from millrace.job.folder import Conflict, Superseded
from millrace.job.storage import Storage
from millrace.settings import Settings


def serve(settings: Settings) -> None:
    uvicorn.run(create_app(settings), **settings.listener(default_port=8000))


def create_app(settings: Settings) -> FastAPI:
    settings.tokens()
    storage, bus = Storage(settings.storage), Bus.connect(settings, patient=False)
    app = FastAPI(title="Millrace", version=version("millrace"), docs_url=None, redoc_url=None)
    app.add_middleware(Guard, settings)
    storage.create()
    overview = Overview(storage, bus, settings.stall_seconds)
    app.state.backend = backend = Backend(storage, Submissions(storage), overview, bus)
    app.include_router(router)
    for kind in (
        Refusal,
        Superseded,
        RequestValidationError,
        RedisError,
        OSError,
        ClientDisconnect,
    ):
        app.add_exception_handler(kind, _answer)

    @app.get("/worker/{id}/{digest}", include_in_schema=False)
    def job_file(folder: Folder, digest: str) -> FileResponse:
        if digest not in folder.manifest().files.values() or not folder.input(digest).is_file():
            raise HTTPException(404, "the job has no such file")
        return FileResponse(folder.input(digest))

    @app.get("/healthz", response_class=PlainTextResponse)
    async def healthz() -> str:
        """The process is alive."""
        return "OK"

    @app.get("/readyz", response_class=PlainTextResponse)
    def readyz() -> Response:
        """Redis can be used, too."""
        return (
            PlainTextResponse("Redis cannot be used", 503)
            if bus.fault()
            else PlainTextResponse("OK")
        )

    @app.get("/metrics", response_class=PlainTextResponse)
    def metrics() -> Response:
        """For Prometheus."""
        page = generate_latest() + generate_latest(Gauges(backend))
        return Response(page, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return app


def _answer(request: Request, error: Exception) -> JSONResponse:
    status, detail = 422, str(error)
    if isinstance(error, RequestValidationError):
        detail = "\n".join(located(error.errors()))
    elif isinstance(error, RedisError):
        status, detail = 503, f"Redis cannot be used: {error}"
    elif isinstance(error, Superseded | FileNotFoundError):
        status, detail = 409, "the job or one of its files changed meanwhile; try again"
    elif isinstance(error, OSError) and error.errno != errno.ENAMETOOLONG:
        status, detail = 507, f"the storage folder cannot be written: {error.strerror}"
    elif isinstance(error, Conflict | QueueFull):
        status = 409 if isinstance(error, Conflict) else 429
    return JSONResponse({"detail": detail[:20_000].encode(errors="replace").decode()}, status)
