"""`millrace check`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from millrace.job.schema import parse_job
from millrace.launch.process import quieten_libraries
from millrace.rewards.pool import RewardPool
from millrace_client import load_job
from millrace_client.terminal import say


def check_file(path: Path, overrides: Sequence[str], as_json: bool) -> None:
    file = load_job(path, overrides)
    job = parse_job(file.settings)
    quieten_libraries(with_torch=False)
    from millrace.job.checks import check_job

    with RewardPool(job.rewards, file.files, 1, job.rollout.reward_timeout):
        findings = check_job(job, file.files)
    if as_json:
        say(json.dumps(asdict(findings) | {"job": job.model_dump(mode="json")}))
        return
    for number, prompt in enumerate(findings.prompts, 1):
        say(f"--- prompt {number} ---\n{prompt}")
    agents = ", ".join(f"{name} {count}" for name, count in findings.agents.items())
    say(f"---\n{findings.rows} rows ({agents}); {findings.eval_rows} for evaluation")
    say(f"The longest prompt has {findings.longest_prompt} tokens.")
    for note in findings.notes:
        say(f"note: {note}")
    say(f"{job.name} is ready: {findings.steps} steps of {job.algorithm['name']}.")
