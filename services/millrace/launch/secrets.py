"""Only launchers make secrets. Each is a file, which the services are told to read."""

import os
import secrets
from pathlib import Path

from millrace.launch import redis_server
from millrace.settings import Secret, Settings


def stored(path: Path) -> str:
    """The secret in the file, which is made if it is missing."""
    if not (path.exists() and path.stat().st_size):
        _write(path, secrets.token_hex(32) + "\n")
    return path.read_text().strip()


def initialise(folder: Path, settings: Settings, redis_bind: str, redis_port: int) -> None:
    """Makes the secrets unless they are there, and Redis's configuration beside its password.

    A `MILLRACE_*_FILE` below `folder` places its secret, so the token can have a volume of its own.
    """

    def place(name: Secret) -> Path:
        named: Path | None = getattr(settings, f"{name}_file")
        path = named if named and named.is_relative_to(folder) else folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    stored(place("token"))
    stored(place("worker_secret"))
    stored(place("sandbox_secret"))
    cert, key = settings.tls_cert_file, settings.tls_key_file
    password, tls = place("redis_password"), (cert, key) if cert and key else None
    configuration = redis_server.configuration(redis_port, stored(password), redis_bind, tls)
    _write(password.with_name("redis.conf"), configuration)


def _write(path: Path, text: str) -> None:
    with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)
