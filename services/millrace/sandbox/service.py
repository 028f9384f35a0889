"""The sandbox: one program at a time for each core, and nothing kept."""

import os
from typing import Annotated

import anyio
import uvicorn
from fastapi import FastAPI, Header, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Counter, generate_latest
from pydantic import BaseModel, Field, ValidationError

from millrace.errors import located
from millrace.settings import Settings, bears
from millrace.usercode.jail import Outcome, Run, SandboxFault, run_jailed
from millrace.usercode.sandbox import require_sandbox

RUNS = Counter("millrace_sandbox_runs", "Programs run, by what they overran", ["overrun"])
MAX_BODY_BYTES = 32 * 2**20


class Order(BaseModel):
    program: str
    stdin: str = ""
    seconds: float = Field(5, gt=0, le=600)
    memory_mb: int = Field(512, ge=32, le=16384)


def serve(settings: Settings) -> None:
    os.environ.pop("MILLRACE_SANDBOX_URL", None)
    secret, app = settings.secret("sandbox_secret"), FastAPI(openapi_url=None)
    require_sandbox()
    cores = anyio.CapacityLimiter(len(os.sched_getaffinity(0)))

    @app.post("/v1/run")
    async def run(request: Request, authorization: Annotated[str, Header()] = "") -> Outcome:
        if not bears(authorization, secret):
            raise HTTPException(401, "the sandbox's secret is missing or wrong")
        if int(request.headers.get("content-length", MAX_BODY_BYTES)) >= MAX_BODY_BYTES:
            raise HTTPException(413, f"the body must state a length below {MAX_BODY_BYTES}")
        try:
            order = Run(**Order.model_validate_json(await request.body()).model_dump())
            outcome = await anyio.to_thread.run_sync(run_jailed, order, limiter=cores)
        except ValidationError as error:
            raise HTTPException(422, located(error.errors())[0]) from None
        except SandboxFault as error:
            raise HTTPException(503, str(error)) from None
        RUNS.labels(outcome.overrun or "nothing").inc()
        return outcome

    @app.get("/healthz")
    @app.get("/readyz")
    async def healthy() -> Response:
        return Response("OK", media_type="text/plain")

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    uvicorn.run(app, **settings.listener(default_port=8100))
