"""A job's own packages, in a cached environment that stands in front of the worker's."""

import hashlib
import logging
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from millrace.errors import Refusal
from millrace.usercode.pool import scrubbed_environment

log = logging.getLogger(__name__)

_INSTALL_SECONDS = 3600


def python_with(requirements: Sequence[str], cache: Path) -> str:
    """An interpreter that has them. pip cannot change a package outside its own environment."""
    if not requirements:
        return sys.executable
    key = hashlib.sha256(repr((sorted(requirements), sys.prefix, sys.version)).encode()).hexdigest()
    folder = cache / "environments" / key[:16]
    python = str(folder / "bin" / "python")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / "installed").exists():
            log.info("installing %s", ", ".join(requirements))
            venv.create(folder, clear=True, symlinks=True)
            packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
            outer = [
                p for p in (site.getusersitepackages(), *site.getsitepackages()) if p in sys.path
            ]
            lines = (f"import site; site.addsitedir({path!r})\n" for path in outer)
            (packages / "worker.pth").write_text("".join(lines))
            if fault := _install(python, requirements):
                shutil.rmtree(folder)
                raise Refusal(f"requirements: pip cannot install them:\n{fault}")
            (folder / "installed").touch()
    return python


def _install(python: str, requirements: Sequence[str]) -> str | None:
    for_pip = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("PIP_") or name.lower().endswith("_proxy")
    }
    command = [python, "-m", "pip", "install", "--quiet", "--no-input", "--", *requirements]
    try:
        done = subprocess.run(
            command,
            env=scrubbed_environment() | for_pip,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_INSTALL_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return f"it took over {_INSTALL_SECONDS} s"
    return "\n".join(done.stderr.splitlines()[-8:]) or "it failed" if done.returncode else None
