"""Runs a Python program that nobody trusts, under bubblewrap."""

import os
import random
import selectors
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Literal

import psutil

MAX_PROCESSES, MAX_OUTPUT_BYTES, MAX_DISK_BYTES = 32, 2**20, 64 * 2**20
_TICK_SECONDS = 0.05
_PATIENCE = 8  # times its limit, after which a program ends however busy the machine was

# Runs inside, before the program. The kernel exempts root from the limit on processes, so root
# becomes a user that no other program is.
_PRELUDE = """
import os, resource, sys
user, memory, processes, disk, ready = map(int, sys.argv[1:])
if user:
    os.setgroups([]), os.setgid(user), os.setuid(user)
for kind, most in dict(DATA=memory, NPROC=processes, FSIZE=disk, NOFILE=64, CORE=0).items():
    resource.setrlimit(getattr(resource, "RLIMIT_" + kind), (most, most))
os.write(ready, b"1"), os.close(ready)
os.execv(sys.executable, [sys.executable, "-I", "-B", "-X", "utf8", "/program/main.py"])
"""

Overrun = Literal["time", "memory", "output"]


class SandboxFault(Exception):
    """The sandbox itself failed, so nothing is known about the program."""


@dataclass(frozen=True)
class Run:
    program: str
    stdin: str = ""
    seconds: float = 5.0
    memory_mb: int = 512


@dataclass(frozen=True)
class Outcome:
    status: int
    stdout: str
    stderr: str
    overrun: Overrun | None = None

    @property
    def fault(self) -> str | None:
        """What went wrong, in words for the policy."""
        if self.overrun:
            return f"The program was stopped for using too much {self.overrun}."
        return (
            (self.stderr[-2000:] or f"It ended with status {self.status}.") if self.status else None
        )


def run_jailed(run: Run) -> Outcome:
    """It sees Python and an empty folder, and has no network and no variables of ours."""
    if not (bubblewrap := shutil.which("bwrap")):
        raise SandboxFault("bubblewrap is not on PATH")
    user = random.randrange(20_000, 60_000) if os.geteuid() == 0 else 0
    with (
        tempfile.TemporaryFile() as program,
        tempfile.TemporaryFile() as stdin,
        tempfile.TemporaryFile() as ready,
    ):
        for file, text in ((program, run.program), (stdin, run.stdin)):
            file.write(text.encode(errors="replace"))
            file.seek(0)
        limits = user, run.memory_mb * 2**20, MAX_PROCESSES, MAX_DISK_BYTES, ready.fileno()
        command = [bubblewrap, *_walls(bool(user)), "--perms", "0755", "--dir", "/program"]
        command += ["--perms", "0444", "--file", str(program.fileno()), "/program/main.py"]
        command += ["--remount-ro", "/", sys.executable, "-IS", "-c", _PRELUDE, *map(str, limits)]
        with psutil.Popen(
            command,
            env={"PATH": "/usr/bin:/bin", "HOME": "/scratch", "OMP_NUM_THREADS": "1"},
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[program.fileno(), ready.fileno()],
        ) as process:
            try:
                outputs, overrun = _watch(process, run)
            finally:
                _end(process)
        stdout, stderr = (each[:MAX_OUTPUT_BYTES].decode(errors="replace") for each in outputs)
        if not os.fstat(ready.fileno()).st_size:
            raise SandboxFault(stderr.strip()[-500:] or "it did not start")
    if "MemoryError" in stderr[-200:] and process.returncode:
        overrun = overrun or "memory"
    return Outcome(process.returncode, stdout, stderr, overrun)


@cache
def _walls(as_root: bool) -> list[str]:
    walls = [f"--unshare-{kind}" for kind in ("ipc", "pid", "net", "uts", "cgroup-try")]
    walls += ["--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    if as_root:
        walls += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    else:
        walls += ["--unshare-user", "--disable-userns"]
    walls += ["--dev", "/dev", "--perms", "1777", "--size", str(2**20), "--tmpfs", "/dev/shm"]
    walls += ["--remount-ro", "/dev"]
    for folder in ("/tmp", "/scratch"):
        walls += ["--perms", "1777", "--size", str(MAX_DISK_BYTES // 2), "--tmpfs", folder]
    walls += ["--chdir", "/scratch"]
    # Programs and libraries only: a prefix may also hold someone's files.
    prefixes = dict.fromkeys(("", "/usr", sys.base_prefix, sys.prefix))
    shown = [f"{p}/{name}" for p in prefixes for name in ("bin", "lib", "lib64", "pyvenv.cfg")]
    shown += [path for path in sys.path if path.endswith("-packages")]
    for path in (
        path for path in dict.fromkeys([*shown, "/etc/ld.so.cache"]) if os.path.exists(path)
    ):
        walls += ["--perms", "0755", "--dir", os.path.dirname(path), "--ro-bind", path, path]
    return walls


def _watch(process: psutil.Popen, run: Run) -> tuple[list[bytearray], Overrun | None]:
    """Time is what it computed or slept, so that a busy machine fails no program."""
    outputs, asleep, used = [bytearray(), bytearray()], 0.0, dict[int, float]()
    began = looked = time.monotonic()
    with selectors.DefaultSelector() as selector:
        for pipe, output in zip((process.stdout, process.stderr), outputs, strict=True):
            selector.register(pipe, selectors.EVENT_READ, output)
        while selector.get_map() or process.poll() is None:
            for key, _ in selector.select(_TICK_SECONDS if selector.get_map() else 0.002):
                key.data.extend(chunk := os.read(key.fd, 65536))
                if not chunk:
                    selector.unregister(key.fileobj)
            if max(map(len, outputs)) > MAX_OUTPUT_BYTES:
                return outputs, "output"
            if (now := time.monotonic()) - looked < _TICK_SECONDS:
                continue
            memory, computing = 0, False
            for member in _family(process):
                with suppress(psutil.Error), member.oneshot():
                    memory += member.memory_info().rss
                    computing |= member.status() in (
                        psutil.STATUS_RUNNING,
                        psutil.STATUS_DISK_SLEEP,
                    )
                    used[member.pid] = sum(member.cpu_times()[:2])
            asleep, looked = asleep + (0 if computing else now - looked), now
            if memory > run.memory_mb * 2**20:
                return outputs, "memory"
            if asleep + sum(used.values()) > run.seconds or now - began > _PATIENCE * run.seconds:
                return outputs, "time"
    return outputs, None


def _family(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [process, *process.children(recursive=True)]
    return []


def _end(process: psutil.Popen) -> None:
    """The first process inside is the namespace's, and the kernel ends all others with it."""
    if process.poll() is None:
        with suppress(psutil.Error):
            for first in process.children():
                first.send_signal(signal.SIGKILL)
        with suppress(psutil.TimeoutExpired):
            process.wait(5)
            return
        process.kill()
