"""Requests to the server, which ride out its restart."""

import json
import os
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from millrace_client.errors import ClientError, Missing, Refused, Unreachable

_PATIENCE_SECONDS = 300


class Connection:
    """It waits for a server that has answered before; if `patient`, also for one that has not."""

    def __init__(self, url: str | None, token: str | None, patient: bool) -> None:
        self.url = url or os.environ.get("MILLRACE_URL") or "http://127.0.0.1:8000"
        token = (token or os.environ.get("MILLRACE_TOKEN") or "").strip()
        if not (token and token.isascii() and token.isprintable()):
            raise Refused(
                "set MILLRACE_TOKEN to the server's token; `millrace up` says where it is"
            )
        self._met = patient
        try:
            authority = os.environ.get("MILLRACE_TLS_CA_FILE") or None
            secure = self.url.lower().startswith("https")
            self._http = httpx.Client(
                base_url=f"{self.url.rstrip('/')}/v1",
                headers={"Authorization": f"Bearer {token}"},
                timeout=httpx.Timeout(None, connect=10),
                verify=ssl.create_default_context(cafile=authority) if secure else _UNUSED,
                mounts=dict.fromkeys(("all://127.0.0.1", "all://localhost")),  # never a proxy
            )
        except httpx.InvalidURL as error:
            raise Refused(f"MILLRACE_URL is not a URL: {error}") from None
        except OSError as error:
            raise Refused(f"MILLRACE_TLS_CA_FILE cannot be read: {error}") from None

    def close(self) -> None:
        self._http.close()

    def json(self, method: str, path: str, **options: Any) -> Any:
        return json.loads(self.read(method, path, **options))

    def read(self, method: str, path: str, **options: Any) -> bytes:
        def once() -> bytes:
            with self.stream(method, path, **options) as response:
                return response.read()

        return self.retrying(once)

    def retrying[T](self, action: Callable[[], T]) -> T:
        deadline = None
        while True:
            try:
                return action()
            except Unreachable:
                deadline = deadline or time.monotonic() + _PATIENCE_SECONDS
                if not self._met or time.monotonic() > deadline:
                    raise
                time.sleep(0.25)

    @contextmanager
    def stream(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **options) as response:
                if not response.is_success:
                    raise self._error(response)
                self._met = True
                yield response
        except httpx.HTTPError as error:
            raise Unreachable(f"cannot reach Millrace at {self.url}: {error}") from None

    def _error(self, response: httpx.Response) -> ClientError:
        response.read()
        ours = response.headers.get("content-type") == "application/json"
        detail = response.json().get("detail") if ours else None
        if not detail and response.status_code in (502, 503, 504):  # from a proxy in front of it
            return Unreachable(f"{self.url} answered {response.status_code}")
        kind = Refused if response.is_client_error else ClientError
        kind = Missing if response.status_code == 404 else kind
        return kind(detail or f"{self.url} answered {response.status_code}")


# Trusts no one, and takes no time to read certificates that plain HTTP does not need.
_UNUSED = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
