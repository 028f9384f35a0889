"""The running job's latest figures, for Prometheus. They vanish with the attempt."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import get_args

from prometheus_client import REGISTRY, Counter
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from millrace.learner.batches import Entry
from millrace.learner.exchange import clear_backlog
from millrace.learner.summary import Line
from millrace.learner.watch import BOTTLENECK
from millrace.monitor import gauges
from millrace.vocabulary import Fate

STEPS = Counter("millrace_steps", "Steps trained")
TOKENS = Counter("millrace_trained_tokens", "Prompt and completion tokens trained")
GROUPS = Counter("millrace_groups", "Groups in the ledger", ["fate"])
for _fate in get_args(Fate):
    GROUPS.labels(_fate)

MAX_LABELS = 20  # agents, teachers or evaluation sets
_LATEST = "The latest in the job's history"
_TURNS = ("turns", "tool_calls", "tool_errors", "tool_seconds")
_SCOPED = (
    *_TURNS,
    "reward",
    "entropy",
    "length",
    "truncated",
    "sampler_gap",
    "teacher_kl",
    "reference_kl",
)
_WHOLE = (*_SCOPED, "seconds", "loss", "grad_norm", "staleness", "max_staleness", "delta_bytes")


class Gauges(Collector):
    def __init__(self, agents: Sequence[str], teachers: Sequence[str]) -> None:
        self._scopes = {"agent": agents[:MAX_LABELS], "teacher": teachers[:MAX_LABELS]}
        self._step: Line = {}
        self._evaluations: Sequence[Line] = ()

    @contextmanager
    def shown(self) -> Iterator[Gauges]:
        REGISTRY.register(self)
        try:
            yield self
        finally:
            REGISTRY.unregister(self)
            BOTTLENECK.clear()
            clear_backlog()

    def step(self, line: Line, batch: Sequence[Entry]) -> None:
        self._step = line
        STEPS.inc()
        TOKENS.inc(line["tokens"])
        for entry in batch:
            GROUPS.labels(entry.fate).inc()

    def evaluation(self, lines: Sequence[Line]) -> None:
        self._evaluations = lines

    def collect(self) -> Iterator[GaugeMetricFamily]:
        line = self._step
        yield from gauges("step_number", _LATEST, {"": line.get("step")})
        for key in _WHOLE:
            yield from gauges(f"step_{key}", _LATEST, {"": line.get(key)})
        for scope, names in self._scopes.items():
            for key in _SCOPED:
                values = {name: line.get(f"{scope}/{name}/{key}") for name in names}
                yield from gauges(f"by_{scope}_{key}", _LATEST, values, scope)
        rewards = {each["set"]: each["reward"] for each in self._evaluations[:MAX_LABELS]}
        yield from gauges("eval_reward", _LATEST, rewards, "set")
