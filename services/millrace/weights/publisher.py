"""The learner's side of the weight broadcast."""

import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import grpc
from prometheus_client import Counter
from torch import Tensor

from millrace.settings import Settings, address, bears
from millrace.weights import pieces
from millrace.weights.v1 import weights_pb2 as wire
from millrace.weights.v1 import weights_pb2_grpc as service

SENT = Counter("millrace_weight_bytes", "Bytes sent to subscribers", ["kind"])
MAX_SUBSCRIBERS = 1024
KEEPALIVE = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
]
_MAX_DELTAS = 8

Part = wire.SubscribeResponse


@dataclass(frozen=True)
class _Published:
    """Never changed, so a subscriber can take its time while the learner steps on."""

    version: int
    tensors: Mapping[str, Tensor]
    checksum: int
    deltas: Mapping[int, tuple[int, list[Part]]]  # by base: the version reached, and the parts


class Publisher(service.WeightServiceServicer):
    """Serves one attempt's versions while it is entered."""

    def __init__(self, attempt: str, settings: Settings) -> None:
        self._attempt, self._secret = attempt, settings.secret("worker_secret")
        self._latest: _Published | None = None
        self._changed = threading.Condition()
        self._threads = ThreadPoolExecutor(MAX_SUBSCRIBERS, thread_name_prefix="publisher")
        self._server = grpc.server(self._threads, options=[*KEEPALIVE, ("grpc.so_reuseport", 0)])
        service.add_WeightServiceServicer_to_server(self, self._server)
        listen = address(settings.bind, settings.weights_port)
        if settings.tls_key_file and settings.tls_cert_file:
            pair = settings.tls_key_file.read_bytes(), settings.tls_cert_file.read_bytes()
            port = self._server.add_secure_port(listen, grpc.ssl_server_credentials([pair]))
        else:
            port = self._server.add_insecure_port(listen)
        self.address = address(settings.advertise or settings.bind, port)

    def __enter__(self) -> Self:
        self._server.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.stop(None).wait()
        self._threads.shutdown()
        self._latest = None

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        """Those of the newest version."""
        return self._latest.tensors if self._latest else {}

    def publish(self, version: int, tensors: Mapping[str, Tensor]) -> int:
        """Takes ownership of the tensors, never waits for anyone, and returns the delta's bytes."""
        arrays, previous, size = pieces.bits(tensors), self._latest, 0
        checksum = pieces.checksum(arrays)
        deltas = {}
        if previous is not None:
            parts = [Part(header=wire.Header(version=version, base=previous.version))]
            parts += (Part(piece=p) for p in pieces.cut(arrays, pieces.bits(previous.tensors)))
            parts.append(Part(checksum=checksum))
            size = _bytes(parts)
            deltas[previous.version] = version, parts
            # Replaying more than this would cost more than a snapshot.
            room = sum(array.nbytes for array in arrays) // 2 - size
            for base, delta in list(previous.deltas.items())[: _MAX_DELTAS - 1]:
                if (room := room - _bytes(delta[1])) < 0:
                    break
                deltas[base] = delta
        with self._changed:
            self._latest = _Published(version, tensors, checksum, deltas)
            self._changed.notify_all()
        return size

    def Subscribe(self, request: wire.SubscribeRequest, context: Any) -> Iterator[Part]:
        if not bears(dict(context.invocation_metadata()).get("authorization", ""), self._secret):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "the workers' secret is wrong")
        if request.attempt != self._attempt:
            context.abort(grpc.StatusCode.NOT_FOUND, "that attempt has ended")
        held = request.version if request.HasField("version") else -1
        context.send_initial_metadata(())
        context.add_callback(self._wake)
        while latest := self._await_other_than(held, context):
            kind = "delta" if held in latest.deltas else "snapshot"
            held, parts = latest.deltas.get(held) or (latest.version, _snapshot(latest))
            del latest  # or it would stay in memory until the next one is sent
            for part in parts:
                SENT.labels(kind).inc(_bytes([part]))
                yield part

    def _await_other_than(self, held: int, context: Any) -> _Published | None:
        with self._changed:
            while context.is_active():
                if self._latest is not None and self._latest.version != held:
                    return self._latest
                self._changed.wait()
        return None

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()


def _snapshot(published: _Published) -> Iterator[Part]:
    tensors = published.tensors
    yield Part(
        header=wire.Header(version=published.version, tensors=pieces.describe_tensors(tensors))
    )
    yield from (Part(piece=piece) for piece in pieces.cut(pieces.bits(tensors), None))
    yield Part(checksum=published.checksum)


def _bytes(parts: list[Part]) -> int:
    return sum(part.ByteSize() for part in parts)
