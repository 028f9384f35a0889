"""Times a training step of Millrace and of TRL on each workload and feature.

A shared machine's speed changes within a minute, so the two take turns of a few seconds.
"""

import signal
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import psutil

import runs
import workloads

ENDLESS, LOOK_SECONDS = 1000, 0.1
READER = {"environment": f"{runs.HERE / 'workloads.py'}:Reader", "max_turns": workloads.TURNS}
FEATURES = {
    "lora": {"model": {"path": workloads.MODEL, "lora": {"rank": workloads.LORA_RANK}}},
    "kl": {"algorithm": {"name": "grpo", "kl": {"coef": workloads.KL_COEF}}},
    "teacher": {"algorithm": "mopd", "teachers": {"only": workloads.TEACHER}},
    "sdpo": {
        "algorithm": {"name": "sdpo", "form": "paper", "success_threshold": workloads.SUCCESS}
    },
    "turns": {"reward": None, "agents": {"default": READER}},
}


class Side(runs.Run):
    """A run that is frozen except during its turns, and a clock that counts only those."""

    def __init__(self, command: list[object], output: Path, warm: int) -> None:
        """Takes its first `warm` steps alone."""
        super().__init__(command, output)
        self._warm, self._clock, self._ends = warm, 0.0, []
        while self.alive() and self.steps < warm:
            time.sleep(LOOK_SECONDS)
        self._signal(signal.SIGSTOP)
        self._start = self.start_seconds()
        self.note_memory()

    @property
    def timed(self) -> int:
        """An even number of steps, since two of ours share a round of generation."""
        return len(self._ends) // 2 * 2

    def take_turn(self, seconds: float) -> None:
        self._signal(signal.SIGCONT)
        origin, stop = time.monotonic() - self._clock, self._clock + seconds
        while self.alive() and self._clock < stop:
            time.sleep(LOOK_SECONDS)
            self._clock = time.monotonic() - origin
            self._ends += [self._clock] * (self.steps - self._warm - len(self._ends))
        self._signal(signal.SIGSTOP)
        self._clock = time.monotonic() - origin
        self.note_memory()

    def result(self) -> dict[str, float]:
        found = {"seconds": self._ends[self.timed - 1] / self.timed, "steps": self.timed}
        timed = slice(self._warm, self._warm + self.timed)
        return self.summary(timed) | found | {"start_seconds": self._start}

    def end(self) -> None:
        self._signal(signal.SIGCONT)
        super().end()

    def _signal(self, number: int) -> None:
        with suppress(psutil.NoSuchProcess):
            for member in self.family:
                with suppress(psutil.NoSuchProcess):
                    member.send_signal(number)


def compare(name: str) -> dict:
    """A feature without a workload of its own runs on the short one."""
    base, work = name if name in workloads.WORKLOADS else "short", runs.work_folder(name)
    workloads.write_rows(workload := workloads.WORKLOADS[base], rows := work / "rows.jsonl")
    job = runs.job_for(workload, rows) | FEATURES.get(name, {})
    job["train"]["steps"] = ENDLESS
    command = [*runs.PEER, base, rows, work / "peer"]
    command += ["--steps", ENDLESS] + ["--feature", name] * (name in FEATURES)
    with ExitStack() as stack:
        stack.callback((theirs := Side(command, work / "peer", warm=1)).end)
        stack.callback((ours := Side(*runs.launch(job, work), warm=2)).end)
        while ours.timed < 4 or theirs.timed < 2:
            ours.take_turn(2)
            theirs.take_turn(3)
        found = {"millrace": ours.result(), "trl": theirs.result()}
    return {"ratio": found["trl"]["seconds"] / found["millrace"]["seconds"], **found}


if __name__ == "__main__":
    runs.run_rows({name: partial(compare, name) for name in (*workloads.WORKLOADS, *FEATURES)})
