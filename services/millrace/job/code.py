"""A job's code, made ready to call: its files, packages and secrets in child processes."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from millrace.environments import tools
from millrace.environments.players import Environment, Program
from millrace.job.inputs import Inputs
from millrace.job.memory import GIB
from millrace.job.schema import Job
from millrace.job.sections import Agent
from millrace.rewards.scorer import Scorer
from millrace.usercode.pool import Function, Pool, Runtime
from millrace.usercode.requirements import python_with


@dataclass(frozen=True)
class Code:
    """`functions` has the tools, environments and programs, by their references."""

    pool: Pool
    scorer: Scorer
    functions: Mapping[str, Function]

    def schemas(self, agent: Agent) -> list[dict[str, Any]]:
        return [{"type": "function", "function": self.functions[t].about} for t in agent.tools]


@asynccontextmanager
async def running_code(
    job: Job, inputs: Inputs, secrets: Mapping[str, str], cache: Path
) -> AsyncIterator[Code]:
    """Refuses code that does not install or import."""
    limits, adapters = job.rollout, dict[str | None, type]()
    for agent in job.agents.values():
        adapters |= dict.fromkeys(agent.tools, tools.Tool)
        adapters |= {agent.environment: Environment, agent.program: Program}
    with TemporaryDirectory(prefix="code-") as folder:
        files, python = inputs.code(job, Path(folder)), python_with(job.requirements, cache)
        runtime = Runtime(files, python, secrets, round(limits.code_memory_gb * GIB))
        async with Pool(runtime) as pool:
            scorer = Scorer(
                pool, limits.reward_concurrency, limits.reward_timeout, limits.reward_timeout_score
            )
            await scorer.load(job.terms)
            functions = {
                name: await pool.load(kind, name if ":" in name else f"{tools.__name__}:{name}", {})
                for name, kind in adapters.items()
                if name
            }
            yield Code(pool, scorer, functions)
