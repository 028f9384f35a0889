"""Finds a Redis server on this machine, or installs Valkey into the user's cache."""

import asyncio
import json
import re
import shutil
import subprocess
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from millrace.errors import Failure, describe
from millrace_client.terminal import say


def find_server() -> str:
    for path in filter(None, map(shutil.which, ("valkey-server", "redis-server"))):
        banner = subprocess.run([path, "--version"], capture_output=True, text=True, check=False)
        if (version := re.search(r"v=(\d+)", banner.stdout)) and int(version[1]) >= 7:
            return path
    cache = user_cache_path("millrace", ensure_exists=True)
    prefix = cache / "valkey"
    with FileLock(cache / "valkey.lock"):
        if not (prefix / "installed").exists():
            say(
                f"No Redis 7 on PATH; installing conda-forge's valkey-server in {prefix}",
                error=True,
            )
            shutil.rmtree(prefix, ignore_errors=True)
            try:
                asyncio.run(_install(prefix))
            except Exception as error:
                raise Failure(
                    f"valkey-server could not be installed ({describe(error)}). Put valkey-server "
                    "or redis-server on PATH, or set MILLRACE_REDIS_URL."
                ) from None
            (prefix / "installed").touch()
    return str(prefix / "bin" / "valkey-server")


def configuration(
    port: int, password: str, bind: str = "127.0.0.1", tls: tuple[Path, Path] | None = None
) -> str:
    """No persistence: the learner asks again for whatever Redis loses. `tls` is a cert and key."""
    lines = [f"bind {bind}", f"requirepass {password}", 'save ""', "appendonly no"]
    lines.append(f"port {0 if tls else port}")
    if tls:
        cert, key = (json.dumps(str(path.resolve()), ensure_ascii=False) for path in tls)
        lines += [f"tls-port {port}", f"tls-cert-file {cert}", f"tls-key-file {key}"]
        lines.append("tls-auth-clients no")
    return "\n".join(lines) + "\n"


async def _install(prefix: Path) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"], ["valkey-server >=8"], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, show_progress=False)
