"""A worker's side of the weight broadcast: a host copy that is a whole version, or absent."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

import grpc
from prometheus_client import Gauge

from millrace import logs
from millrace.engines.host_copy import HostCopy
from millrace.engines.protocol import Borrow, Version
from millrace.settings import Settings
from millrace.weights import pieces
from millrace.weights.publisher import KEEPALIVE, Part
from millrace.weights.v1 import weights_pb2 as wire
from millrace.weights.v1 import weights_pb2_grpc as service

log = logging.getLogger(__name__)

VERSION = Gauge("millrace_weight_version", "The newest version that this worker holds")
_OPTIONS = [*KEEPALIVE, ("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 1000)]


class Subscriber:
    """While entered, follows the publisher and calls `offer` after each whole version."""

    def __init__(
        self,
        address: str,
        attempt: str,
        settings: Settings,
        offer: Callable[[Borrow], None],
        tls: bool = False,
    ) -> None:
        self._attempt, self._secret, self._offer = attempt, settings.secret("worker_secret"), offer
        if tls:
            roots = settings.tls_ca_file.read_bytes() if settings.tls_ca_file else None
            credentials = grpc.ssl_channel_credentials(roots)
            self._channel = grpc.secure_channel(address, credentials, _OPTIONS)
        else:
            self._channel = grpc.insecure_channel(address, _OPTIONS)
        self.trouble: tuple[float, str] | None = None  # since when it is cut off, and why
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
                stream.initial_metadata()
                if stream.is_active():
                    self.trouble = None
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
                    if not self.trouble:
                        log.warning("subscribing to the weights again: %s", reason)
                    since = self.trouble[0] if self.trouble else time.monotonic()
                    self.trouble = since, f"cannot get the weights: {reason}"

    def _receive(self, header: wire.Header, stream: Iterator[Part]) -> None:
        if header.HasField("base"):
            if header.base != self.version:
                raise ValueError(f"a delta patches version {header.base}, not {self.version}")
            # Read whole before the first write, so that a broken stream costs nothing.
            parts = iter(list(self._until_checksum(stream)))
            with self._copy:
                self._write(header.version, parts)
        else:
            with self._copy:
                self.version = None
            self._host = None  # freed before the next is made
            self._host = pieces.allocate(header.tensors)
            self._write(header.version, self._until_checksum(stream), whole=True)

    def _write(self, version: int, parts: Iterator[Part], whole: bool = False) -> None:
        self.version, arrays = None, pieces.bits(self._host.tensors if self._host else {})
        owed = sum(array.nbytes for array in arrays) if whole else 0
        for part in parts:
            if part.HasField("piece"):
                pieces.patch(arrays, part.piece)
                owed -= len(part.piece.values)
            elif owed > 0:  # a checksum would touch memory that was only promised
                raise ValueError(f"version {version} is incomplete")
            elif part.checksum != pieces.checksum(arrays):
                raise ValueError(f"version {version} fails its checksum")
        self.version = version
        VERSION.set(version)
        logs.context["step"] = version + 1

    def _until_checksum(self, stream: Iterator[Part]) -> Iterator[Part]:
        """No honest version is much longer than its tensors."""
        tensors = self._host.tensors.values() if self._host else ()
        room = sum(2 * tensor.nbytes + 1024 for tensor in tensors) + 1024
        for part in stream:
            if (room := room - part.ByteSize() - 64) < 0:
                raise ValueError("a version is longer than its tensors")
            yield part
            if part.HasField("checksum"):
                return
        raise ValueError("the stream ended within a version")
