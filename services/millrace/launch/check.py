"""`millrace check`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from millrace.job.memory import GIB, Needs
from millrace.job.schema import parse_job
from millrace.launch.process import quieten_libraries
from millrace.rewards.pool import RewardPool
from millrace_client import load_job
from millrace_client.terminal import say


def check_file(path: Path, overrides: Sequence[str], as_json: bool, ranks: int) -> None:
    file = load_job(path, overrides)
    job = parse_job(file.settings)
    quieten_libraries(with_torch=False)
    from millrace.job.checks import check_job

    with RewardPool(job.rewards, file.files, 1, job.rollout.reward_timeout):
        findings = check_job(job, file.files)
    needs = Needs(job, findings.sizes)
    memory = {"learner": needs.learner(ranks), "rollout": needs.rollout()}
    memory |= {f"teacher {name}": needs.teacher(name) for name in findings.sizes.teachers}
    if as_json:
        more = {"sizes": findings.sizes.model_dump(), "memory": memory}
        say(json.dumps(asdict(findings) | more | {"job": job.model_dump(mode="json")}))
        return
    for number, prompt in enumerate(findings.prompts, 1):
        say(f"--- prompt {number} ---\n{prompt}")
    agents = ", ".join(f"{name} {count}" for name, count in findings.agents.items())
    say(f"---\n{findings.rows} rows ({agents}); {findings.eval_rows} for evaluation")
    say(f"The longest prompt has {findings.sizes.longest_prompt} tokens.")
    each = ", ".join(f"{name} {size / GIB:.1f} GiB" for name, size in memory.items())
    say(f"Estimated memory on each of a service's GPUs: {each}.")
    for note in findings.notes:
        say(f"note: {note}")
    say(f"{job.name} is ready: {findings.steps} steps of {job.algorithm['name']}.")
