"""The rollout worker. It holds nothing that matters, so replicas may come and go."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import replace
from typing import NoReturn

from millrace.bus.messages import decode_prompt
from millrace.bus.presence import Presence
from millrace.bus.streams import PROMPTS, Consumer
from millrace.bus.worker import Session, follow
from millrace.engines.shelf import Shelf
from millrace.errors import Refusal
from millrace.job.checks import renderer_for
from millrace.job.code import running_code
from millrace.job.fetch import fetched
from millrace.job.memory import Needs, Sizes
from millrace.job.schema import parse_job
from millrace.models.device import identify, pick_device
from millrace.rollout.episodes import Episodes
from millrace.rollout.following import following
from millrace.rollout.gateway import Gateway
from millrace.rollout.pipeline import Pipeline
from millrace.rollout.play import Player
from millrace.rollout.sampler import Sampler
from millrace.settings import Settings, job_secrets


def serve(settings: Settings) -> NoReturn:
    device = pick_device(settings.device)
    worker = Presence("rollout", settings, identify(device))
    shelf = Shelf(device, settings.vllm_args)
    follow(worker, lambda session: asyncio.run(_serve_attempt(session, shelf, settings)))


async def _serve_attempt(session: Session, shelf: Shelf, settings: Settings) -> None:
    record, worker = session.record, session.worker
    job = parse_job(record.job)
    inputs = fetched(settings, record.job_id, record.files, session.wait)
    async with AsyncExitStack() as stack:
        enter, devices = stack.enter_context, job.rollout.tensor_parallel
        code = running_code(job, inputs, job_secrets(job.secrets), settings.cache)
        player = Player(
            await stack.enter_async_context(code),
            renderer_for(job, inputs),
            Gateway(),
            job.rollout.reward_timeout_score,
        )
        if any(agent.program for agent in job.agents.values()):
            await stack.enter_async_context(player.gateway.serving())
        model = inputs.model(job.spec())
        if not worker.heartbeat.can_split(devices):
            raise Refusal(f"rollout.tensor_parallel: {worker.id} has {len(worker.devices)} GPUs")
        while (budget := session.record.budgets.get(worker.id)) is None:
            session.wait()
        needs = Needs(job, Sizes.model_validate(record.sizes))
        specs = {"policy": replace(needs.engine(None, budget.memory, worker.memory), model=model)}
        engine = enter(worker.housing(lambda: shelf.hold(specs), devices, budget))["policy"]

        @contextmanager
        def turn() -> Iterator[None]:
            with worker.turn(devices, engine if budget.sleeps else None):
                # The learner has often just published; starting without that would waste a prefill.
                weights.settle(1.0)
                yield

        def connected() -> bool:
            """A worker that is cut off from the learner lets its prompts go to others."""
            trouble = weights.trouble
            return not trouble or time.monotonic() - trouble[0] < settings.lapse_seconds

        enter(engine.serving(turn))
        weights = enter(following(session, settings, engine.apply))
        prompts = enter(Consumer(session.streams, PROMPTS, worker.id, decode_prompt).renewing())
        episodes = Episodes(job, Sampler(engine), player, needs.sizes.longest_sample)
        worker.work = episodes.work
        worker.report(state="ready", models=[job.model.path], error=None)
        await Pipeline(job, prompts, episodes).run(session, connected)
