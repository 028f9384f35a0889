"""The running job's latest figures, for Prometheus. They vanish with the attempt."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

from prometheus_client import REGISTRY, Counter
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from millrace.learner.batches import Entry
from millrace.learner.exchange import clear_backlog
from millrace.learner.summary import Line
from millrace.learner.watch import BOTTLENECK

STEPS = Counter("millrace_steps", "Steps trained")
TOKENS = Counter("millrace_trained_tokens", "Prompt and completion tokens trained")
GROUPS = Counter("millrace_groups", "Groups in the ledger", ["fate"])
for _fate in ("trained", "filtered", "failed"):
    GROUPS.labels(_fate)

MAX_LABELS = 20  # agents, teachers or evaluation sets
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
    def shown(self) -> Iterator["Gauges"]:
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
        yield from _family("step_number", {(): line.get("step")})
        for key in _WHOLE:
            yield from _family(f"step_{key}", {(): line.get(key)})
        for scope, names in self._scopes.items():
            for key in _SCOPED:
                values = {(name,): line.get(f"{scope}/{name}/{key}") for name in names}
                yield from _family(f"by_{scope}_{key}", values, scope)
        sets = islice(self._evaluations, MAX_LABELS)
        yield from _family("eval_reward", {(each["set"],): each["reward"] for each in sets}, "set")


def _family(
    name: str, values: Mapping[Any, float | None], *labels: str
) -> Iterator[GaugeMetricFamily]:
    family = GaugeMetricFamily(f"millrace_{name}", "The latest in the job's history", labels=labels)
    for label, value in values.items():
        if value is not None:
            family.add_metric(label, value)
    yield from [family] if family.samples else []
