"""Finds a Redis server on this machine, or installs Valkey into the user's cache."""

import json
import re
import shutil
import subprocess
from pathlib import Path

from millrace.launch.conda import installed


def find_server() -> str:
    for path in filter(None, map(shutil.which, ("valkey-server", "redis-server"))):
        banner = subprocess.run([path, "--version"], capture_output=True, text=True, check=False)
        if (version := re.search(r"v=(\d+)", banner.stdout)) and int(version[1]) >= 7:
            return path
    return installed("valkey-server >=8", "valkey-server", "Redis 7, or set MILLRACE_REDIS_URL")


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
