"""Checks each request's secret and size before anything reads its body."""

import logging

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from millrace.errors import Refusal
from millrace.settings import Settings, bears

log = logging.getLogger(__name__)

MAX_UPLOAD_BYTES = 64 * 2**30
MAX_BODY_BYTES = 2**20


class Guard:
    """Leaves the token's owner in the request's state. The token file may change at any time."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings
        self._workers = {settings.secret("worker_secret"): "worker"}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        path, headers = scope["path"], Headers(scope=scope)
        if path.startswith(("/v1", "/worker")):
            known = self._users() if path.startswith("/v1") else self._workers
            offered = headers.get("authorization", "")
            if not (owners := [name for token, name in known.items() if bears(offered, token)]):
                detail = {"detail": "the bearer token is missing or wrong"}
                return JSONResponse(detail, 401, {"WWW-Authenticate": "Bearer"})
            scope.setdefault("state", {})["owner"] = owners[0]
        upload = path == "/v1/files"
        if "transfer-encoding" in headers and not upload:
            return JSONResponse({"detail": "the request needs a Content-Length"}, 411)
        limit = MAX_UPLOAD_BYTES if upload else MAX_BODY_BYTES
        if int(headers.get("content-length", 0)) > limit:
            return JSONResponse({"detail": f"the body may have at most {limit} bytes"}, 413)
        return None

    def _users(self) -> dict[str, str]:
        try:
            return self._settings.tokens()
        except Refusal as error:
            log.error("no one is admitted: %s", error)
            return {}
