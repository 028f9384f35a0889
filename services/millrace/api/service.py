"""The api: the REST interface, health and metrics, and job files for the workers."""

from importlib.metadata import version

import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import FileResponse, JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, Gauge, generate_latest
from redis import RedisError

from millrace.api.guard import Guard
from millrace.api.routes import Backend, Folder, router
from millrace.api.submissions import Conflict, Submissions
from millrace.bus.connection import Bus
from millrace.errors import Refusal
from millrace.job.folder import STATES
from millrace.job.storage import Storage
from millrace.settings import Settings

JOBS = Gauge("millrace_jobs", "Jobs in the storage folder", ["state"])


def serve(settings: Settings) -> None:
    port = 8000 if settings.port is None else settings.port
    uvicorn.run(
        create_app(settings), host=settings.bind, port=port, log_config=None, access_log=False
    )


def create_app(settings: Settings) -> FastAPI:
    storage, bus = Storage(settings.storage), Bus.connect(settings, retries=1)
    app = FastAPI(title="Millrace", version=version("millrace"), docs_url=None, redoc_url=None)
    app.add_middleware(Guard, settings.secret("token"), settings.secret("worker_secret"))
    storage.create()
    app.state.backend = Backend(storage, Submissions(storage), bus)
    app.include_router(router)

    @app.exception_handler(Refusal)
    def refuse(request: Request, error: Refusal) -> JSONResponse:
        detail = str(error).encode(errors="replace").decode()
        return JSONResponse({"detail": detail}, 409 if isinstance(error, Conflict) else 422)

    @app.exception_handler(RedisError)
    def unavailable(request: Request, error: RedisError) -> JSONResponse:
        return JSONResponse({"detail": f"Redis cannot be used: {error}"}, 503)

    @app.get("/worker/{id}/{digest}", include_in_schema=False)
    def job_file(folder: Folder, digest: str) -> FileResponse:
        if digest not in folder.manifest().files.values():
            raise HTTPException(404, "the job has no such file")
        return FileResponse(folder.input(digest))

    @app.get("/healthz", response_class=PlainTextResponse)
    def healthz() -> str:
        return "OK"

    @app.get("/readyz", response_class=PlainTextResponse)
    def readyz() -> Response:
        fault = bus.fault()
        return PlainTextResponse(
            f"Redis cannot be used: {fault}" if fault else "OK", 503 if fault else 200
        )

    @app.get("/metrics", response_class=PlainTextResponse)
    def metrics() -> Response:
        states = [folder.status().state for folder in storage.jobs()]
        for state in STATES:
            JOBS.labels(state).set(states.count(state))
        return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)

    return app
