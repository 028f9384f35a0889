"""A real service whose engine or trainer sleeps in place of computing, and a stack of them.

Run as `scripted.py SERVICE`. Each such process counts as a device of its own.
"""

import gc
import heapq
import importlib
import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from millrace.heap import keep_freed_memory
from millrace.launch.layout import Seat
from millrace.launch.secrets import stored
from millrace.launch.stack import Stack
from millrace_client import Client, load_job

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))


@dataclass(frozen=True)
class Script:
    """Lengths are log-normal; a `spread` of 1 puts the 99th percentile at ten times the median."""

    median_tokens: int = 8
    spread: float = 0.0
    slots: int = 2**12  # samples that a worker decodes at a time
    decode_seconds: float = 0.0  # for one token of each of them
    train_seconds: float = 0.0  # a token
    score_seconds: float = 0.0  # a token


@dataclass
class Bench:
    stack: Stack
    client: Client
    folder: Path

    def submit(self, **settings: object) -> str:
        job = {"model": f"server:{self.folder / 'model'}", "data": "rows.jsonl", "reward": "exact"}
        (self.folder / "job.json").write_text(json.dumps(job | settings))
        return self.client.submit(load_job(self.folder / "job.json")).id

    @property
    def taught(self) -> dict[str, object]:
        """The settings of a job whose groups all go through a teacher."""
        return {"algorithm": "mopd", "teachers": {"only": f"server:{self.folder / 'model'}"}}

    def finish(self, job_id: str) -> list[dict]:
        while not (job := self.client.job(job_id)).ended:
            time.sleep(0.2)
        if job.state != "done":
            sys.exit(f"the job is {job.state}: {job.error}")
        return self.client.metrics(job_id)


@contextmanager
def running(script: Script, rollouts: int = 1, teachers: int = 0) -> Iterator[Bench]:
    with TemporaryDirectory() as folder:
        yield from _running(Path(folder), script, rollouts, teachers)


def _running(folder: Path, script: Script, rollouts: int, teachers: int) -> Iterator[Bench]:
    from tests.tiny import make_model

    make_model(folder / "model", max_position_embeddings=2**16)
    rows = (json.dumps({"prompt": f"say {n}", "answer": "a"}) + "\n" for n in range(1000))
    (folder / "rows.jsonl").write_text("".join(rows))
    os.environ |= {"SCRIPT": json.dumps(asdict(script)), "OMP_NUM_THREADS": "1"}
    os.environ |= {"COPIES": json.dumps({"rollout": rollouts, "teacher": teachers})}
    token, stack = stored(folder / "token"), Stack(folder / "storage", folder / "token")
    stack.command = [sys.executable, __file__]
    seats = [Seat("learner"), Seat("rollout"), *[Seat("teacher")] * bool(teachers)]
    with stack.running(seats), Client(stack.url, token) as client:
        while len(client.workers()) < 1 + rollouts + teachers:
            time.sleep(0.2)
        yield Bench(stack, client, folder)


def _replace_computation(script: Script) -> None:
    import numpy as np

    from millrace.engines.protocol import Completion, Version
    from millrace.engines.queueing import Order, QueueingEngine
    from millrace.engines.shelf import Shelf
    from millrace.learner.lessons import Lesson
    from millrace.learner.trainer import Trainer
    from millrace.objectives.tally import Tally
    from millrace.vocabulary import Floats, Trace

    class Engine(QueueingEngine):
        def __init__(self) -> None:
            super().__init__()
            self._due: dict[Order, tuple[float, list[Completion]]] = {}
            self._free_at = [0.0] * script.slots

        def _step(self, updated: bool) -> None:
            with self._changed:
                while self._admissible():
                    self._running.append(order := self._waiting.popleft())
                    group = [self._completion(seed, order) for seed in order.request.seeds]
                    self._due[order] = max(map(self._seat, group)), group
                soonest = min((due for due, _ in self._due.values()), default=0.0)
                if not self._offer:
                    self._changed.wait(max(0.0, soonest - time.monotonic()))
            for order in [o for o, (due, _) in self._due.items() if due <= time.monotonic()]:
                order.future.set_result(self._due.pop(order)[1])

        def _seat(self, sample: Completion) -> float:
            """When it ends, in the slot that is free first."""
            end = (
                max(time.monotonic(), self._free_at[0]) + len(sample.tokens) * script.decode_seconds
            )
            heapq.heapreplace(self._free_at, end)
            return end

        def _completion(self, seed: int, order: Order) -> Completion:
            drawn = script.median_tokens * np.random.default_rng(seed).lognormal(0, script.spread)
            size = min(order.request.max_tokens, max(1, round(drawn)))
            ids, logprobs = np.full(size, 5, np.int32), np.full(size, -1, np.float32)
            return Completion(ids, logprobs, np.full(size, self._version, np.int32), "stop")

        def score(self, samples: Sequence[Sequence[Trace]], *_: object) -> list[Floats]:
            sizes = [sum(int(trace.chosen.sum()) for trace in traces) for traces in samples]
            time.sleep(sum(sizes) * script.score_seconds)
            return [np.full(size, -1, np.float32) for size in sizes]

        def _load(self, version: Version) -> None:
            pass

        def _abandon(self) -> None:
            self._due = {}

        sleep = wake = close = _abandon

    def train(trainer: Trainer, batch: Sequence[Lesson], learning_rate: float) -> Tally:
        tokens = sum(len(sample.logprobs) for lesson in batch for sample in lesson.group.samples)
        time.sleep(tokens * script.train_seconds)
        name, master = next(iter(trainer.optimizer.master.items()))
        master[0].neg_()  # something to publish
        trainer.policy.assign({name: master})
        (tally := Tally()).add("grad_norm", 1.0)
        return tally

    Shelf._load, Trainer.train = lambda *_: Engine(), train


def _multiply(service: str, copies: int) -> None:
    """Forks once the libraries are loaded, so that dozens of workers fit on a small machine."""
    for name in (f"millrace.{service}.service", "transformers.models.llama.modeling_llama"):
        importlib.import_module(name)
    gc.freeze()
    for _ in range(copies - 1):
        if not os.fork():
            return


if __name__ == "__main__":
    from millrace.launch.process import serve_forever

    if (service := sys.argv[1]) != "api":
        keep_freed_memory("cpu")
        _replace_computation(Script(**json.loads(os.environ["SCRIPT"])))
        _multiply(service, json.loads(os.environ["COPIES"]).get(service, 1))
    os.environ["MILLRACE_DEVICE_ID"] = f"scripted-{os.getpid()}"
    serve_forever(service)
