"""Whether a step had anything to learn from."""

from collections.abc import Mapping
from typing import Any

from millrace.job.schema import Job


def lack_of_signal(job: Job, line: Mapping[str, Any]) -> str | None:
    """Why the step of that line of metrics.jsonl had nothing, if so."""
    if line.get("with_teacher"):
        return None
    if job.algorithms[None].teaches_itself:
        return "no sample succeeded or had feedback to show, so SDPO had no success to learn from"
    if line.get("flat_groups") == 1 and job.sampling.group_size > 1:
        return "each group's rewards were all equal, so there was nothing to learn from"
    return None
