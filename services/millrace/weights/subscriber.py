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
from millrace.weights.publisher import KEEPALIVE, Part, Publisher
from millrace.weights.v1 import weights_pb2 as wire
from millrace.weights.v1 import weights_pb2_grpc as service

log = logging.getLogger(__name__)

VERSION = Gauge("millrace_weight_version", "The newest version that this worker holds")
_OPTIONS = [*KEEPALIVE, ("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 1000)]


class Subscriber:
    """While entered, follows the publisher and calls `offer` after each whole version.

    It passes each version on through `relay`, if it has one.
    """

    def __init__(
        self,
        address: str,
        attempt: str,
        settings: Settings,
        offer: Callable[[Borrow], None],
        tls: bool = False,
        relay: Publisher | None = None,
    ) -> None:
        self._attempt, self._secret, self._offer = attempt, settings.secret("worker_secret"), offer
        roots = settings.tls_ca_file.read_bytes() if tls and settings.tls_ca_file else None
        self._credentials = grpc.ssl_channel_credentials(roots) if tls else None
        self._learner, self._source, self._relay = address, address, relay
        self._channel: grpc.Channel | None = None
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
        self._hang_up()
        self._thread.join()
        self.version, self._host = None, None

    @contextmanager
    def borrow(self) -> Iterator[Version | None]:
        """Lends the host copy, which is not patched meanwhile."""
        with self._copy:
            whole = self.version is not None and self._host
            yield Version(self.version or 0, whole) if whole else None

    def follow(self, relay: str | None) -> None:
        """Turns to another worker's relay, or to the learner. If that fails, to the learner."""
        if (source := relay or self._learner) != self._source:
            self._source = source
            self._hang_up()

    def settle(self, seconds: float) -> None:
        """Waits a little for a version that is on its way."""
        self._between_versions.wait(seconds)

    def _hang_up(self) -> None:
        if channel := self._channel:
            channel.close()

    def _follow(self) -> None:
        failed = None
        while not self._closed.is_set():
            source = self._source
            try:
                with self._connect(self._learner if source == failed else source) as self._channel:
                    if source == self._source and not self._closed.is_set():
                        self._read(service.WeightServiceStub(self._channel))
            except (grpc.RpcError, ValueError) as error:
                self._between_versions.set()
                if source == self._source and not self._closed.wait(0.5):
                    failed = source
                    reason = error.details() if isinstance(error, grpc.RpcError) else error
                    if not self.trouble:
                        log.warning("subscribing to the weights again: %s", reason)
                    since = self.trouble[0] if self.trouble else time.monotonic()
                    self.trouble = since, f"cannot get the weights: {reason}"

    def _connect(self, address: str) -> grpc.Channel:
        if self._credentials:
            return grpc.secure_channel(address, self._credentials, _OPTIONS)
        return grpc.insecure_channel(address, _OPTIONS)

    def _read(self, stub: service.WeightServiceStub) -> None:
        stream = stub.Subscribe(
            wire.SubscribeRequest(attempt=self._attempt, version=self.version),
            metadata=(("authorization", f"Bearer {self._secret}"),),
        )
        stream.initial_metadata()
        if stream.is_active():
            self.trouble = None
        for part in stream:
            self._between_versions.clear()
            self._receive(part, stream)
            self._offer(self.borrow)
            self._between_versions.set()

    def _receive(self, first: Part, stream: Iterator[Part]) -> None:
        header, relay = first.header, self._relay
        if header.HasField("base"):
            if header.base != self.version:
                raise ValueError(f"a delta patches version {header.base}, not {self.version}")
            # Read whole before the first write, so that a broken stream costs nothing.
            parts = list(self._until_checksum(stream, 2))
            if relay:
                relay.relay_delta([first, *parts])
            with self._copy:
                self._write(header.version, iter(parts))
        else:
            with self._copy:
                self.version = None
            if relay:
                relay.withdraw()
            self._host = None  # freed before the next is made
            self._host = pieces.allocate(header.tensors)
            # A relay's snapshot is followed by the deltas that mend it.
            last = self._write(header.version, self._until_checksum(stream, 3), whole=True)
            if relay:
                relay.relay_snapshot(self.version or 0, self._host.tensors, last.checksum)

    def _write(self, version: int, parts: Iterator[Part], whole: bool = False) -> Part:
        """Returns the last part."""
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
        self.version = version = part.reached if part.HasField("reached") else version
        VERSION.set(version)
        logs.context["step"] = version + 1
        return part

    def _until_checksum(self, stream: Iterator[Part], times: int) -> Iterator[Part]:
        """Refuses more than `times` the size of the tensors, which no honest version has."""
        tensors = self._host.tensors.values() if self._host else ()
        room = sum(times * tensor.nbytes + 4096 for tensor in tensors) + 1024
        for part in stream:
            if (room := room - part.ByteSize() - 64) < 0:
                raise ValueError("a version is longer than its tensors")
            yield part
            if part.HasField("checksum"):
                return
        raise ValueError("the stream ended within a version")
