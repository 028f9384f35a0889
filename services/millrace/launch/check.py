"""`millrace check`."""

import asyncio
import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from millrace.data.rows import Row
from millrace.errors import Refusal
from millrace.job.code import running_code
from millrace.job.inputs import Inputs, digest_of
from millrace.job.memory import GIB, Needs
from millrace.job.schema import Job, parse_job
from millrace.launch.process import own_secrets, quieten_libraries, read_settings
from millrace.rewards.checks import answer_of
from millrace.rewards.scorer import Case, Scorer
from millrace_client import JobFile, load_job
from millrace_client.terminal import say

if TYPE_CHECKING:
    from millrace.job.checks import Findings

_NO_ANSWER = "I do not know."
_TRIED_ROWS = 8


def examine(file: JobFile) -> tuple[Job, Findings, list[dict[str, Any]]]:
    """Checks the job and its data, and tries its rewards. Returns the trials last."""
    job = parse_job(file.settings)
    secrets = own_secrets(job.secrets)
    quieten_libraries(with_torch=False)
    from millrace.job.checks import check_job

    digests = {name: digest_of(path) for name, path in file.files.items()}
    paths = {digest: file.files[name] for name, digest in digests.items()}
    with TemporaryDirectory() as scratch:
        findings = check_job(job, inputs := Inputs(digests, paths.__getitem__, Path(scratch)), {})

    async def try_rewards() -> list[dict[str, Any]]:
        async with running_code(job, inputs, secrets, read_settings().cache) as code:
            for index, row in enumerate(findings.examples[: len(findings.prompts)]):
                if tools := code.schemas(job.agent(row.agent)):
                    findings.prompts[index] = findings.renderer.text(replace(row, tools=tools))
            rows = [row for row in findings.examples[:_TRIED_ROWS] if job.reward_for(row.agent)]
            found = await asyncio.gather(*(_try(job, code.scorer, row) for row in rows))
        return [trial for trials in found for trial in trials]

    trials = asyncio.run(try_rewards())
    if trials and all(trial["error"] for trial in trials):
        raise Refusal(f"the reward fails on every try. {trials[0]['row']}: {trials[0]['error']}")
    return job, findings, trials


def check_file(path: Path, overrides: Sequence[str], as_json: bool, ranks: int) -> None:
    logging.getLogger("millrace").setLevel(logging.INFO)
    logging.getLogger("millrace").addHandler(_Shown())
    job, findings, trials = examine(load_job(path, overrides, send_models=False))
    sizes, needs = findings.sizes, Needs(job, findings.sizes)
    memory = {"learner": needs.learner(ranks), "rollout": needs.rollout()}
    memory |= {f"teacher {name}": needs.teacher(name) for name in sizes.teachers}
    if as_json:
        shown = {
            k: getattr(findings, k) for k in ("rows", "eval_rows", "agents", "prompts", "notes")
        }
        shown |= {"steps": sizes.steps, "sizes": sizes.model_dump(), "memory": memory}
        say(json.dumps(shown | {"trials": trials, "job": job.model_dump(mode="json")}))
        return
    for number, prompt in enumerate(findings.prompts, 1):
        say(f"--- prompt {number} ---\n{prompt}")
    say("--- the reward, on made-up completions ---" if trials else "---")
    for trial in trials:
        say(f"{trial['row']}: {trial['completion']!r:.60} gets {trial['error'] or trial['reward']}")
    agents = ", ".join(f"{name} {count}" for name, count in findings.agents.items())
    say(f"{findings.rows} rows ({agents}); {findings.eval_rows} for evaluation")
    say(f"The longest prompt has {sizes.longest_prompt} tokens.")
    each = ", ".join(f"{name} {size / GIB:.1f} GiB" for name, size in memory.items())
    say(f"Estimated memory on each of a service's GPUs: {each}.")
    for note in findings.notes:
        say(f"note: {note}")
    say(f"{job.name} is ready: {sizes.steps} steps of {job.algorithm['name']}.")


async def _try(job: Job, scorer: Scorer, row: Row) -> list[dict[str, Any]]:
    """With the row's own answer, if it has one, and with none."""
    answer = answer_of(json.loads(row.json))
    texts = [_NO_ANSWER] if answer is None else [str(answer), _NO_ANSWER]
    case = Case(texts, row.json, row.prompt, row.agent, [[0]] * len(texts), 0, job.train.steps or 0)
    verdicts = await scorer.score(job.reward_for(row.agent), case)
    return [
        {"row": row.place, "completion": text} | asdict(verdict)
        for text, verdict in zip(texts, verdicts, strict=True)
    ]


class _Shown(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), error=True)
