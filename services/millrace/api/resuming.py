"""Which changes a job with a checkpoint can take."""

from collections.abc import Iterator, Mapping
from typing import Any

from millrace.errors import Refusal
from millrace.job.inputs import Inputs
from millrace.job.schema import Job
from millrace.job.tables import training_digests


def fixed_settings(
    job: Job, inputs: Inputs, tables: Mapping[str, str], model: str
) -> dict[str, Any]:
    """What a checkpoint depends on. Every other setting takes effect on resume."""
    free = {"path", "revision", "compute_dtype", "trust_remote_code"}
    sources = zip(job.data, training_digests(job, inputs, tables), strict=True)
    return {
        "seed": job.seed,
        "model": job.model.model_dump(exclude=free) | {"path": model},
        "data": [(rows, s.agent, s.weight, s.columns.get("agent")) for s, rows in sources],
        "train": {"shuffle": job.train.shuffle},
        "eval": {"holdout": sum(each.holdout or 0 for each in job.eval_sets.values())},
        "algorithm": job.algorithm,
        "agents": {n: {"algorithm": a.algorithm} for n, a in job.agents.items() if a.algorithm},
    }


def refuse_changes(before: dict[str, Any], after: dict[str, Any]) -> None:
    if changed := list(_differences(before, after, "")):
        raise Refusal(
            f"{', '.join(changed)}: cannot change once the job has a checkpoint, and nor can what "
            "the data or the model holds. Start a new job, in another folder."
        )


def _differences(before: Any, after: Any, place: str) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(after, dict):
        for key in {**before, **after}:
            yield from _differences(before.get(key), after.get(key), f"{place}.{key}")
    elif before != after:
        yield place[1:]
