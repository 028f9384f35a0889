"""Redis and the four services as local processes, with fresh secrets."""

import os
import secrets
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

from millrace.background import repeating
from millrace.bus.connection import Bus
from millrace.errors import Failure, Refusal
from millrace.launch import redis_server
from millrace.launch.layout import Seat
from millrace.launch.process import read_settings
from millrace.launch.secrets import initialise
from millrace.launch.supervisor import Child
from millrace_client.terminal import say

_START_SECONDS, _SAVE_SECONDS = 120, 900


class Stack:
    """`command` and a service's name make the command that runs it."""

    command: Sequence[str] = (sys.executable, "-P", "-m", "millrace", "serve")

    def __init__(self, storage: Path, token_file: Path, port: int = 0) -> None:
        self._storage, self._token_file, self._port = storage, token_file, free_port(port)
        self._settings = read_settings()
        self.url = f"http{'s' * bool(self._settings.tls_cert_file)}://127.0.0.1:{self._port}"
        self.children: list[Child] = []
        self.environment: dict[str, str] = {}
        self.hurried = False  # whether to stop without the learner's checkpoint
        self._failure: Failure | None = None

    @contextmanager
    def running(self, seats: Sequence[Seat]) -> Iterator[None]:
        """Enters once the api is ready. A process that keeps dying interrupts the block."""
        if any(seat.gpus for seat in seats):
            say(f"The GPUs are divided as {' '.join(f'--gpus {seat}' for seat in seats)}")
        (self._storage / "services").mkdir(parents=True, exist_ok=True)
        try:
            with ExitStack() as stack:
                private = Path(stack.enter_context(TemporaryDirectory(prefix="millrace-")))
                # Apart from the secrets, since user code is told where it is.
                scratch = stack.enter_context(TemporaryDirectory(prefix="millrace-"))
                stack.callback(self._stop)
                self.environment = env = self._environment(private) | {"TMPDIR": scratch}
                self._serve("api", "api", lambda: [env | {"MILLRACE_PORT": str(self._port)}])
                for index, seat in enumerate(seats):
                    name = f"{seat.role}-{[each.role for each in seats[:index]].count(seat.role)}"
                    self._serve(name, seat.role, partial(_environments, seat, env, private))
                stack.enter_context(repeating(self._supervise, 0.2))
                self._await_api()
                yield
        except KeyboardInterrupt:
            if self._failure:
                raise self._failure from None
            raise

    def _environment(self, private: Path) -> dict[str, str]:
        """Starts Redis unless the user has one, and returns what the services need."""
        env = {name: value for name, value in os.environ.items() if name != "MILLRACE_TOKEN"}
        initialise(private, self._settings, "127.0.0.1", port := free_port())
        env |= {
            "MILLRACE_TOKEN_FILE": str(self._token_file.resolve()),
            "MILLRACE_WORKER_SECRET_FILE": str(private / "worker_secret"),
            "MILLRACE_STORAGE": str(self._storage.resolve()),
            "MILLRACE_URL": self.url,
            "MILLRACE_NAMESPACE": f"millrace-{secrets.token_hex(4)}",
        }
        if env.get("MILLRACE_REDIS_URL"):
            if fault := Bus.connect(self._settings, patient=False).fault():
                raise Refusal(f"the Redis of MILLRACE_REDIS_URL cannot be used: {fault}")
        else:
            server = [
                redis_server.find_server(),
                str(private / "redis.conf"),
                "--dir",
                str(private),
            ]
            self._start("redis", server, lambda: [env])
            scheme = "rediss" if self._settings.tls_cert_file else "redis"
            env["MILLRACE_REDIS_URL"] = f"{scheme}://127.0.0.1:{port}"
            env["MILLRACE_REDIS_PASSWORD_FILE"] = str(private / "redis_password")
        return env

    def _serve(self, name: str, role: str, envs: Callable[[], list[dict[str, str]]]) -> None:
        self._start(name, [*self.command, role], envs)

    def _start(
        self, name: str, command: Sequence[str], envs: Callable[[], list[dict[str, str]]]
    ) -> None:
        log = self._storage / "services" / f"{name}.log"
        self.children.append(Child(name, command, envs, log))

    def _supervise(self) -> None:
        try:
            for child in self.children if self._failure is None else ():
                if (status := child.revive()) is not None:
                    say(f"{child.name} ended with status {status}, and was restarted", error=True)
        except Failure as failure:
            self._failure = failure
            os.kill(os.getpid(), signal.SIGTERM)

    def _await_api(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        with httpx.Client(trust_env=False, verify=self._settings.trust()) as http:
            while time.monotonic() < deadline:
                try:
                    if http.get(f"{self.url}/readyz").is_success:
                        return
                except httpx.TransportError as error:
                    if "CERTIFICATE" in str(error):
                        raise Refusal(
                            "the certificate must be valid for 127.0.0.1, and signed by "
                            f"MILLRACE_TLS_CA_FILE: {error}"
                        ) from None
                time.sleep(0.05)
        raise Failure(f"the api was not ready within {_START_SECONDS} s")

    def _stop(self) -> None:
        """The learner goes first, since it may have a checkpoint to save."""
        deadline = time.monotonic() + _SAVE_SECONDS
        for child in self.children if self._failure is None else ():
            if child.name.startswith("learner"):
                child.drain(lambda: not self.hurried and time.monotonic() < deadline)
        for child in reversed(self.children):
            child.stop()


def _environments(seat: Seat, env: dict[str, str], private: Path) -> list[dict[str, str]]:
    """One for each process of a worker, made afresh whenever it starts."""
    env = env | {"MILLRACE_PORT": "0", "WORLD_SIZE": str(seat.ranks)}
    if seat.pool:
        env["MILLRACE_POOL"] = seat.pool
    if seat.gpus:
        # In that order, indices mean what they mean to nvidia-smi.
        env = (
            {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
            | env
            | {"CUDA_VISIBLE_DEVICES": ",".join(seat.gpus)}
        )
    # Ranks, ours and vLLM's, would otherwise listen on the machine's outward address.
    loopback = socket.if_nameindex()[0][1]
    env = {
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "VLLM_HOST_IP": "127.0.0.1",
    } | env
    if seat.ranks > 1:
        env.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // seat.ranks)))
        env["MILLRACE_RENDEZVOUS"] = (private / secrets.token_hex(8)).as_uri()
    return [env | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(seat.ranks)]


def free_port(wanted: int = 0) -> int:
    try:
        with socket.create_server(("127.0.0.1", wanted)) as listener:
            return int(listener.getsockname()[1])
    except OSError as error:
        raise Refusal(f"port {wanted} cannot be used: {os.strerror(error.errno or 0)}") from None
