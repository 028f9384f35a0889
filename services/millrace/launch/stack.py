"""Redis and the four services as local processes, with fresh secrets."""

import os
import secrets
import signal
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

from millrace.background import repeating
from millrace.bus.connection import Bus
from millrace.errors import Failure, Refusal
from millrace.launch import redis_server
from millrace.launch.process import read_settings
from millrace.launch.supervisor import Child
from millrace_client.terminal import say

_START_SECONDS = 120


class Stack:
    def __init__(self, storage: Path, token: str, port: int = 0) -> None:
        self._storage, self._token, self._port = storage, token, free_port(port)
        self.url = f"http://127.0.0.1:{self._port}"
        self._children: list[Child] = []
        self._failure: Failure | None = None

    @contextmanager
    def running(self, rollouts: int, teachers: int) -> Iterator[None]:
        """Enters once the api is ready. A process that keeps dying interrupts the block."""
        (self._storage / "services").mkdir(parents=True, exist_ok=True)
        try:
            with ExitStack() as stack:
                private = Path(stack.enter_context(TemporaryDirectory(prefix="millrace-")))
                stack.callback(self._stop)
                env = self._environment(private)
                roles = ["api", "learner", *["rollout"] * rollouts, *["teacher"] * teachers]
                for index, role in enumerate(roles):
                    self._start(
                        f"{role}-{roles[:index].count(role)}",
                        [sys.executable, "-P", "-m", "millrace", "serve", role],
                        env | {"MILLRACE_PORT": str(self._port if role == "api" else 0)},
                    )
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
        env |= {
            "MILLRACE_STORAGE": str(self._storage.resolve()),
            "MILLRACE_URL": self.url,
            "MILLRACE_NAMESPACE": f"millrace-{secrets.token_hex(4)}",
            "TMPDIR": str(private),
        }
        values = {"token": self._token, "worker_secret": secrets.token_urlsafe(32)}
        if env.get("MILLRACE_REDIS_URL"):
            if fault := Bus.connect(read_settings(), retries=0).fault():
                raise Refusal(f"the Redis of MILLRACE_REDIS_URL cannot be used: {fault}")
        else:
            port, values["redis_password"] = free_port(), secrets.token_hex(32)
            config = private / "redis.conf"
            config.write_text(redis_server.configuration(port, values["redis_password"]))
            self._start(
                "redis", [redis_server.find_server(), str(config), "--dir", str(private)], env
            )
            env["MILLRACE_REDIS_URL"] = f"redis://127.0.0.1:{port}"
        for name, value in values.items():
            (private / name).write_text(value)
            env[f"MILLRACE_{name.upper()}_FILE"] = str(private / name)
        return env

    def _start(self, name: str, command: Sequence[str], env: dict[str, str]) -> None:
        self._children.append(Child(name, command, env, self._storage / "services" / f"{name}.log"))

    def _supervise(self) -> None:
        try:
            for child in self._children if self._failure is None else ():
                if (status := child.revive()) is not None:
                    say(f"{child.name} ended with status {status}, and was restarted", error=True)
        except Failure as failure:
            self._failure = failure
            os.kill(os.getpid(), signal.SIGTERM)

    def _await_api(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        with httpx.Client(trust_env=False) as http:
            while time.monotonic() < deadline:
                with suppress(httpx.TransportError):
                    if http.get(f"{self.url}/readyz").is_success:
                        return
                time.sleep(0.05)
        raise Failure(f"the api was not ready within {_START_SECONDS} s")

    def _stop(self) -> None:
        for child in reversed(self._children):
            child.stop()


def free_port(wanted: int = 0) -> int:
    try:
        with socket.create_server(("127.0.0.1", wanted)) as listener:
            return int(listener.getsockname()[1])
    except OSError as error:
        raise Refusal(f"port {wanted} cannot be used: {os.strerror(error.errno or 0)}") from None
