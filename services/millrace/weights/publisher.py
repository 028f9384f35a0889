"""The sending side of the weight broadcast: the learner's, and that of a worker which relays."""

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
    """The learner never changes one, so a subscriber can take its time while it steps on."""

    version: int
    tensors: Mapping[str, Tensor]
    checksum: int
    deltas: Mapping[int, tuple[int, list[Part]]]  # by base: the version reached, and the parts
    patched_from: int | None = None  # a relay's tensors are of this version or later, and changing


class Publisher(service.WeightServiceServicer):
    """Serves one attempt's versions while it is entered."""

    def __init__(self, attempt: str, settings: Settings, port: int = 0) -> None:
        self._attempt, self._secret = attempt, settings.secret("worker_secret")
        self._subscribed = False
        self._latest: _Published | None = None
        self._changed = threading.Condition()
        self._threads = ThreadPoolExecutor(MAX_SUBSCRIBERS, thread_name_prefix="publisher")
        self._server = grpc.server(self._threads, options=[*KEEPALIVE, ("grpc.so_reuseport", 0)])
        service.add_WeightServiceServicer_to_server(self, self._server)
        listen = address(settings.bind, port)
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
        arrays, previous = pieces.bits(tensors), self._latest
        checksum = pieces.checksum(arrays)
        if previous is None:
            self._set(_Published(version, tensors, checksum, {}))
            return 0
        parts = [Part(header=wire.Header(version=version, base=previous.version))]
        parts += (Part(piece=p) for p in pieces.changes(arrays, pieces.bits(previous.tensors)))
        parts.append(Part(checksum=checksum))
        self._set(_Published(version, tensors, checksum, self._deltas(previous, parts)))
        return _bytes(parts)

    def relay_snapshot(self, version: int, tensors: Mapping[str, Tensor], checksum: int) -> None:
        """The tensors may afterwards be patched, with each delta once it has been relayed."""
        self._set(_Published(version, tensors, checksum, {}, version))

    def relay_delta(self, parts: list[Part]) -> None:
        if previous := self._latest:
            version, deltas = parts[0].header.version, self._deltas(previous, parts)
            self._set(
                _Published(version, previous.tensors, parts[-1].checksum, deltas, previous.version)
            )

    def withdraw(self) -> None:
        """Until the next snapshot, there is nothing to send."""
        self._set(None)

    def _deltas(self, previous: _Published, parts: list[Part]) -> dict[int, tuple[int, list[Part]]]:
        deltas = {previous.version: (parts[0].header.version, parts)}
        # Replaying more than this would cost more than a snapshot.
        room = sum(tensor.nbytes for tensor in previous.tensors.values()) // 2 - _bytes(parts)
        wanted = self._subscribed or previous.patched_from is None
        for base, delta in list(previous.deltas.items())[: wanted * (_MAX_DELTAS - 1)]:
            if (room := room - _bytes(delta[1])) < 0:
                break
            deltas[base] = delta
        return deltas

    def _set(self, latest: _Published | None) -> None:
        with self._changed:
            self._latest = latest
            self._changed.notify_all()

    def Subscribe(self, request: wire.SubscribeRequest, context: Any) -> Iterator[Part]:
        if not bears(dict(context.invocation_metadata()).get("authorization", ""), self._secret):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "the workers' secret is wrong")
        if request.attempt != self._attempt:
            context.abort(grpc.StatusCode.NOT_FOUND, "that attempt has ended")
        held = request.version if request.HasField("version") else -1
        self._subscribed = True
        context.send_initial_metadata(())
        context.add_callback(self._wake)
        while latest := self._await_newer_than(held, context):
            kind = "delta" if held in latest.deltas else "snapshot"
            held, parts = latest.deltas.get(held) or (latest.version, self._snapshot(latest))
            del latest  # or it would stay in memory until the next one is sent
            for part in parts:
                SENT.labels(kind).inc(_bytes([part]))
                held = part.reached if part.HasField("reached") else held
                yield part

    def _snapshot(self, published: _Published) -> Iterator[Part]:
        tensors, held = published.tensors, published.patched_from
        header = wire.Header(version=published.version, tensors=pieces.describe_tensors(tensors))
        yield Part(header=header)
        yield from (Part(piece=piece) for piece in pieces.whole(pieces.bits(tensors)))
        if held is not None:
            # Deltas hold values, not differences, so they mend whatever was read in mid-change.
            # If some are gone, the checksum fails, and the subscriber turns to the learner.
            published = self._latest or published
            while held in published.deltas:
                held, parts = published.deltas[held]
                yield from parts[1:-1]
        yield Part(checksum=published.checksum, reached=published.version)

    def _await_newer_than(self, held: int, context: Any) -> _Published | None:
        with self._changed:
            while context.is_active():
                if self._latest is not None and self._latest.version > held:
                    return self._latest
                self._changed.wait()
        return None

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()


def _bytes(parts: list[Part]) -> int:
    return sum(part.ByteSize() for part in parts)
