"""The real tools that deployments are checked with, installed once into the user's cache."""

import asyncio
import shutil
import subprocess
from functools import cache
from pathlib import Path

import rattler
from filelock import FileLock
from platformdirs import user_cache_path
from xxhash import xxh32_hexdigest

ROOT = Path(__file__).parents[2]
CONDA = (
    "kubernetes-helm ==4.2.0",
    "kubernetes-server ==1.34.3",
    "kubernetes-client ==1.34.3",
    "etcd ==3.4.16",
    "docker-compose ==5.5.1",
    "buf ==1.66.0",
)


def tool(name):
    return str(_installed("prometheus" if name.startswith("prom") else "conda") / "bin" / name)


def run(*command, check=True, **options):
    """Runs in the repository's root, and fails with what the command said."""
    options = {"cwd": ROOT, "capture_output": True, "text": True} | options
    done = subprocess.run(list(map(str, command)), **options)
    assert not (check and done.returncode), f"{command}\n{done.stdout}\n{done.stderr}"
    return done


@cache
def _installed(name):
    key = xxh32_hexdigest(repr(CONDA).encode())
    prefix = user_cache_path("millrace-tests", ensure_exists=True) / f"{name}-{key}"
    with FileLock(f"{prefix}.lock"):
        if not (prefix / "installed").exists():
            shutil.rmtree(prefix, ignore_errors=True)
            prefix.mkdir()
            asyncio.run(_from_conda(prefix)) if name == "conda" else _from_debian(prefix)
            (prefix / "installed").touch()
    return prefix


async def _from_conda(prefix):
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], CONDA, virtual_packages=machine)
    await rattler.install(records, prefix, show_progress=False)


def _from_debian(prefix):
    """conda-forge's Prometheus has no promtool. Unpacking, unlike installing, starts no server."""
    download = ("apt-get", "download", "prometheus")
    if run(*download, cwd=prefix, check=False).returncode:
        run("apt-get", "update")
        run(*download, cwd=prefix)
    run("dpkg", "--extract", *prefix.glob("*.deb"), prefix)
    (prefix / "bin").symlink_to("usr/bin")
