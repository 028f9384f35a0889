"""Only launchers make secrets. Each is a file, which the services are told to read."""

import os
import secrets
from pathlib import Path

from millrace.launch import redis_server
from millrace.settings import Settings


def stored(path: Path) -> str:
    """The secret in the file, which is made if it is missing."""
    if not (path.exists() and path.stat().st_size):
        _write(path, secrets.token_hex(32) + "\n")
    return path.read_text().strip()


def initialise(folder: Path, settings: Settings, redis_bind: str, redis_port: int) -> None:
    """Makes the three secrets unless they are there, and Redis's configuration."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("token", "worker_secret"):
        stored(folder / name)
    cert, key = settings.tls_cert_file, settings.tls_key_file
    password, tls = stored(folder / "redis_password"), (cert, key) if cert and key else None
    _write(folder / "redis.conf", redis_server.configuration(redis_port, password, redis_bind, tls))


def _write(path: Path, text: str) -> None:
    with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)
