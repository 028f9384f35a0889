"""Child processes that are restarted when they die, and never outlive their parent."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from millrace.errors import Failure

_MAX_DEATHS, _WITHIN_SECONDS = 12, 120
_REFUSED = 2


class Child:
    """A command, run once for each environment, in one process group with whatever it starts."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        envs: Callable[[], Sequence[Mapping[str, str]]],
        log: Path,
    ) -> None:
        self.name, self._command, self._envs, self._log = name, command, envs, log
        self._deaths: list[float] = []
        self._start()

    def revive(self) -> int | None:
        """If a process has ended, restarts them all and returns the status that it ended with."""
        statuses = [process.poll() for process in self._processes]
        # A rank that has left in good order waits for the others to do so.
        if (status := next(filter(None, statuses), None if None in statuses else 0)) is None:
            return None
        self.stop()
        now = time.monotonic()
        self._deaths = [then for then in self._deaths if now - then < _WITHIN_SECONDS] + [now]
        if len(self._deaths) >= _MAX_DEATHS or status == _REFUSED:
            last = self._log.read_text(errors="replace").splitlines()[-15:]
            cause = "; it may have run out of memory" if status == -signal.SIGKILL else ""
            raise Failure(
                "\n".join([f"{self.name} keeps ending, with status {status}{cause}", *last])
            )
        self._start()
        return status

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    def drain(self, keep_waiting: Callable[[], bool]) -> None:
        """Asks its processes to finish what they hold, and waits for that."""
        for process in self._processes:
            process.terminate()
        while self._processes[0].poll() is None and keep_waiting():
            time.sleep(0.02)

    def stop(self) -> None:
        if self._tether.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._tether.pid, signal.SIGKILL)
            for process in self._processes:
                process.wait()
            self._tether.communicate()

    def _start(self) -> None:
        # Its input closes when this process dies, however it dies; then it kills the group.
        self._tether = subprocess.Popen(
            ["/bin/sh", "-c", "trap '' HUP; read _; kill -s KILL 0"],
            stdin=subprocess.PIPE,
            process_group=0,
        )
        with self._log.open("ab") as log:
            self._processes = [
                subprocess.Popen(
                    self._command,
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    process_group=self._tether.pid,
                )
                for env in self._envs()
            ]
