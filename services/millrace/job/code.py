"""A job's rewards, made ready to call: its files, packages and secrets in child processes."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from millrace.job.inputs import Inputs
from millrace.job.memory import GIB
from millrace.job.schema import Job
from millrace.rewards.scorer import Scorer
from millrace.usercode.pool import Pool, Runtime
from millrace.usercode.requirements import python_with


@asynccontextmanager
async def running_code(
    job: Job, inputs: Inputs, secrets: Mapping[str, str], cache: Path
) -> AsyncIterator[Scorer]:
    """Refuses code that does not install or import."""
    limits = job.rollout
    with TemporaryDirectory(prefix="code-") as folder:
        files, python = inputs.code(job, Path(folder)), python_with(job.requirements, cache)
        async with Pool(
            Runtime(files, python, secrets, round(limits.code_memory_gb * GIB))
        ) as pool:
            scorer = Scorer(
                pool, limits.reward_concurrency, limits.reward_timeout, limits.reward_timeout_score
            )
            await scorer.load(job.terms)
            yield scorer
