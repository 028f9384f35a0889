"""A worker's side of the weight broadcast: a host copy that is a whole version, or absent."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

import grpc
from prometheus_client import Gauge

from millrace.engines.host_copy import HostCopy
from millrace.engines.protocol import Borrow, Version
from millrace.weights import pieces
from millrace.weights.publisher import KEEPALIVE
from millrace.weights.v1 import weights_pb2 as wire
from millrace.weights.v1 import weights_pb2_grpc as service

log = logging.getLogger(__name__)

VERSION = Gauge("millrace_weight_version", "The newest version that this worker holds")


class Subscriber:
    """While entered, follows the publisher and calls `offer` after each whole version."""

    def __init__(
        self, address: str, attempt: str, secret: str, offer: Callable[[Borrow], None]
    ) -> None:
        self._attempt, self._secret, self._offer = attempt, secret, offer
        self._channel = grpc.insecure_channel(address, [*KEEPALIVE, ("grpc.enable_http_proxy", 0)])
        self._host: HostCopy | None = None
        self.version: int | None = None
        self._copy = threading.Lock()
        self._closed, self._between_versions = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._follow, name="subscriber", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._channel.close()
        self._thread.join()
        self.version, self._host = None, None

    @contextmanager
    def borrow(self) -> Iterator[Version | None]:
        """Lends the host copy, which is not patched meanwhile."""
        with self._copy:
            whole = self.version is not None and self._host
            yield Version(self.version or 0, whole) if whole else None

    def settle(self, seconds: float) -> None:
        """Waits a little for a version that is on its way."""
        self._between_versions.wait(seconds)

    def _follow(self) -> None:
        stub = service.WeightServiceStub(self._channel)
        while not self._closed.is_set():
            stream = None
            try:
                stream = stub.Subscribe(
                    wire.SubscribeRequest(attempt=self._attempt, version=self.version),
                    metadata=(("authorization", f"Bearer {self._secret}"),),
                )
                for part in stream:
                    self._between_versions.clear()
                    self._receive(part.header, stream)
                    self._offer(self.borrow)
                    self._between_versions.set()
            except (grpc.RpcError, ValueError) as error:
                if stream is not None:
                    stream.cancel()
                self._between_versions.set()
                if not self._closed.wait(0.5):
                    reason = error.details() if isinstance(error, grpc.RpcError) else error
                    log.warning("subscribing to the weights again: %s", reason)

    def _receive(self, header: wire.Header, stream: Iterator[wire.SubscribeResponse]) -> None:
        parts = _until_checksum(stream)
        if header.HasField("base"):
            if header.base != self.version:
                raise ValueError(f"a delta patches version {header.base}, not {self.version}")
            # Read whole before the first write, so that a broken stream costs nothing.
            parts = iter(list(parts))
            with self._copy:
                self._write(header.version, parts)
        else:
            with self._copy:
                self.version = None
            self._host = None  # freed before the next is made
            self._host = pieces.allocate(header.tensors)
            self._write(header.version, parts)

    def _write(self, version: int, parts: Iterator[wire.SubscribeResponse]) -> None:
        self.version, arrays = None, pieces.bits(self._host.tensors if self._host else {})
        for part in parts:
            if part.HasField("piece"):
                pieces.patch(arrays, part.piece)
            elif part.checksum != pieces.checksum(arrays):
                raise ValueError(f"version {version} fails its checksum")
        self.version = version
        VERSION.set(version)


def _until_checksum(stream: Iterator[wire.SubscribeResponse]) -> Iterator[wire.SubscribeResponse]:
    for part in stream:
        yield part
        if part.HasField("checksum"):
            return
    raise ValueError("the stream ended within a version")
