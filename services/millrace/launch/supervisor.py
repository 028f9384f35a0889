"""Child processes that are restarted when they die, and never outlive their parent."""

import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from millrace.errors import Failure

_MAX_DEATHS, _WITHIN_SECONDS = 4, 120


class Child:
    """A command in a process group of its own, with whatever it starts."""

    def __init__(
        self, name: str, command: Sequence[str], env: Mapping[str, str], log: Path
    ) -> None:
        self.name, self._command, self._env, self._log = name, command, env, log
        self._deaths: list[float] = []
        self._start()

    def revive(self) -> int | None:
        """Restarts the command if it has ended, and returns the status that it ended with."""
        if (status := self._process.poll()) is None:
            return None
        self.stop()
        now = time.monotonic()
        self._deaths = [then for then in self._deaths if now - then < _WITHIN_SECONDS] + [now]
        if len(self._deaths) >= _MAX_DEATHS:
            last = self._log.read_text(errors="replace").splitlines()[-15:]
            cause = "; it may have run out of memory" if status == -signal.SIGKILL else ""
            raise Failure(
                "\n".join([f"{self.name} keeps ending, with status {status}{cause}", *last])
            )
        self._start()
        return status

    def stop(self) -> None:
        """No service holds anything that a kill would lose."""
        if self._tether.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._tether.communicate()

    def _start(self) -> None:
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                self._command,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        # Its input closes when this process dies, however it dies; then it kills the group.
        self._tether = subprocess.Popen(
            ["/bin/sh", "-c", "trap '' HUP; read _; kill -s KILL 0"],
            stdin=subprocess.PIPE,
            process_group=self._process.pid,
        )
