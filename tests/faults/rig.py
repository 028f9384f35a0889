"""A stack of real processes to break, and the checks that nothing was lost."""

import json
import os
import signal
from collections import Counter
from contextlib import contextmanager, suppress

import psutil

from millrace.bus.connection import Bus
from millrace.launch.layout import Seat
from millrace.launch.secrets import stored
from millrace.launch.stack import Stack
from millrace.settings import Settings
from millrace_client import Client, amend_job, load_job
from tests.support import read_lines, until, write_lines

ROWS = 23
REWARD = """
import os, time

def score(completion, row):
    time.sleep(0.05)
    while os.path.exists(row["gate"]):
        time.sleep(0.05)
    return sum(letter in "aeiou" for letter in completion)
"""


class Rig(Stack):
    """It restarts whatever dies, however often, except what is in `down`."""

    def __init__(self, folder, student, teacher, **variables):
        folder.mkdir(parents=True, exist_ok=True)
        self.token = stored(folder / "token")
        super().__init__(folder / "storage", folder / "token")
        self.folder, self.student, self.teacher, self.down = folder, student, teacher, set()
        self._variables = {f"MILLRACE_{name.upper()}": str(v) for name, v in variables.items()}
        self._variables |= {"OMP_NUM_THREADS": "1", "MILLRACE_CACHE": str(folder / "cache")}

    @contextmanager
    def up(self, rollouts=1, teachers=1, ranks=1, learners=1):
        seats = [Seat("learner", ranks=ranks)] * learners
        seats += [Seat("rollout")] * rollouts + [Seat("teacher")] * teachers
        with self.running(seats), Client(self.url, self.token, patient=True) as self.client:
            self.size = len(seats) + learners * (ranks - 1)
            self.await_workers()
            yield self
            self.hurried, pids = True, [pid for child in self.children for pid in child.pids]
        until(lambda: not self._strays(pids), seconds=15)

    def await_workers(self):
        until(lambda: len(self.workers()) >= self.size, seconds=240)

    def workers(self):
        with suppress(Exception):
            return [w for w in self.client.workers() if psutil.pid_exists(pid_of(w))]
        return []

    def submit(self, taught=True, surrogate=None, **train):
        """An endless job, unless `train` says otherwise. Its rewards wait while `gate` exists."""
        rows = [{"prompt": f"say {n}", "gate": str(self.folder / "gate")} for n in range(ROWS)]
        write_lines(self.folder / "rows.jsonl", rows)
        (self.folder / "reward.py").write_text(REWARD)
        job = {
            "model": str(self.student),
            "data": "rows.jsonl",
            "reward": "reward.py:score",
            "sampling": {"group_size": 2, "max_tokens": 4},
            "checkpoint": train.pop("checkpoint", {"every": 4}),
            "train": {"epochs": 10**6, "groups_per_step": 3, "learning_rate": 1e-3} | train,
        }
        if taught:
            job["algorithm"] = {"name": "mopd", "outcome_weight": 1}
            job["algorithm"] |= {"surrogate": surrogate} if surrogate else {}
            job["teachers"] = {"only": str(self.teacher)}
        (self.folder / "job.json").write_text(json.dumps(job))
        return self.client.submit(load_job(self.folder / "job.json")).id

    def path(self, job_id):
        return self.folder / "storage/jobs" / job_id

    def advance(self, job_id, steps, start=None, seconds=240):
        """Waits until the job is that many steps past where it is now, or past `start`."""
        goal = (self.client.job(job_id).step if start is None else start) + steps

        def there():
            job = self.client.job(job_id)
            assert not job.ended, job.error
            return job.step >= goal

        until(there, seconds, pause=0.1)

    def finish(self, job_id):
        """Lets the job end with the epoch after this one, and checks its whole history."""
        job = self.client.pause(job_id)
        epochs = 2 + job.step * job.job["train"]["groups_per_step"] // ROWS
        self.client.resume(job_id, amend_job(job.job, [f"train.epochs={epochs}"]))
        job = until(lambda: (now := self.client.job(job_id)).ended and now, 240, pause=0.1)
        assert job.state == "done", job.error
        check_ledger(self.path(job_id), ROWS, epochs, job.job["train"]["max_staleness"])
        return job

    def child(self, name):
        return next(child for child in self.children if child.name == name)

    def send(self, pid, number):
        with suppress(ProcessLookupError):
            os.kill(pid, number)

    @contextmanager
    def frozen(self, pid):
        self.send(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            self.send(pid, signal.SIGCONT)

    @property
    def redis(self):
        settings = Settings(
            redis_url=self.environment["MILLRACE_REDIS_URL"],
            redis_password_file=self.environment["MILLRACE_REDIS_PASSWORD_FILE"],
        )
        return Bus.connect(settings).redis

    def _environment(self, private):
        return super()._environment(private) | self._variables

    def _supervise(self):
        for child in (child for child in self.children if child.name not in self.down):
            child._deaths.clear()
            child.revive()

    def _strays(self, pids):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                ours = process.environ().get("TMPDIR") == self.environment["TMPDIR"]
                found += [process] * (ours or process.pid in pids)
        return found


def pid_of(worker):
    return int(worker["id"].split("-")[-2])


def check_ledger(folder, rows, epochs, staleness):
    groups, steps = read_lines(folder / "groups.jsonl"), read_lines(folder / "metrics.jsonl")
    seen = Counter((line["row"], line["epoch"], line["fate"]) for line in groups)
    expected = Counter((row, epoch, "trained") for row in range(rows) for epoch in range(epochs))
    assert seen == expected, (seen - expected, expected - seen)
    assert [line["step"] for line in steps] == list(range(1, groups[-1]["step"] + 1))
    for line in groups:
        oldest, newest = line["versions"]
        assert line["step"] - 1 - staleness <= oldest <= newest < line["step"], line
