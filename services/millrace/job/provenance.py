"""What a job ran with, as provenance.json records it."""

import platform
import subprocess
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from pydantic import BaseModel

_PACKAGES = ("millrace", "torch", "transformers", "peft", "vllm", "math-verify", "reasoning-gym")


class Provenance(BaseModel):
    versions: dict[str, str] = {}  # on the learner of the latest attempt
    hardware: str = ""
    inputs: dict[str, str] = {}  # the SHA-256 of each file of data and code


@cache
def versions() -> dict[str, str]:
    found = {}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    if ((checkout := Path(__file__).parents[3]) / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "-C", str(checkout), "rev-parse", "--short", "HEAD"]
            found["commit"] = subprocess.check_output(
                command, stderr=subprocess.DEVNULL, text=True, timeout=5
            ).strip()
    return found | {"python": platform.python_version()}
