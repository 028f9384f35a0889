"""Checks each request's secret and size before anything reads its body."""

from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from millrace.settings import bears

MAX_UPLOAD_BYTES = 16 * 2**30
MAX_BODY_BYTES = 2**20


@dataclass
class Guard:
    app: ASGIApp
    token: str
    worker_secret: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal or self.app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        path, headers = scope["path"], Headers(scope=scope)
        for prefix, secret in (("/v1", self.token), ("/worker", self.worker_secret)):
            if path.startswith(prefix) and not bears(headers.get("authorization", ""), secret):
                detail = {"detail": "the bearer token is missing or wrong"}
                return JSONResponse(detail, 401, {"WWW-Authenticate": "Bearer"})
        upload = path == "/v1/files"
        if "transfer-encoding" in headers and not upload:
            return JSONResponse({"detail": "the request needs a Content-Length"}, 411)
        limit = MAX_UPLOAD_BYTES if upload else MAX_BODY_BYTES
        if int(headers.get("content-length", 0)) > limit:
            return JSONResponse({"detail": f"the body may have at most {limit} bytes"}, 413)
        return None
