"""The rollout worker. It holds nothing that matters, so replicas may come and go."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NoReturn

from millrace.background import repeating
from millrace.bus.messages import decode_prompt
from millrace.bus.streams import PROMPTS, Consumer
from millrace.bus.worker import POLL_SECONDS, Session, Worker
from millrace.data.tokenizer import load_vocabulary
from millrace.engines.shelf import Shelf
from millrace.errors import Refusal
from millrace.job.memory import Needs, Sizes
from millrace.job.schema import parse_job
from millrace.models.device import identify, pick_device
from millrace.rewards.pool import RewardPool
from millrace.rollout.code import fetch_code
from millrace.rollout.episodes import Episodes
from millrace.rollout.pipeline import Pipeline
from millrace.settings import Settings
from millrace.weights.subscriber import Subscriber


def serve(settings: Settings) -> NoReturn:
    device = pick_device(settings.device)
    worker, shelf = Worker("rollout", settings, identify(device)), Shelf(device, settings.vllm_args)
    worker.follow(lambda session: _serve_attempt(session, worker, shelf, settings.url))


def _serve_attempt(session: Session, worker: Worker, shelf: Shelf, api_url: str) -> None:
    record = session.record
    job = parse_job(record.job)
    with ExitStack() as stack:
        enter, limits = stack.enter_context, job.rollout
        code = fetch_code(record, api_url, worker.secret, Path(enter(TemporaryDirectory())))
        rewards = enter(
            RewardPool(job.rewards, code, limits.reward_processes, limits.reward_timeout)
        )
        vocabulary, devices = load_vocabulary(job.spec()), limits.tensor_parallel
        if not worker.heartbeat.can_split(devices):
            raise Refusal(f"rollout.tensor_parallel: {worker.id} has {len(worker.devices)} GPUs")
        while (budget := session.record.budgets.get(worker.id)) is None:
            if session.over.wait(POLL_SECONDS / 2):
                return
        needs = Needs(job, Sizes.model_validate(record.sizes))
        specs = {"policy": needs.engine(None, budget.memory, worker.memory)}
        engine = enter(worker.housing(lambda: shelf.hold(specs), devices, budget))["policy"]
        weights = Subscriber(record.weights, record.attempt, worker.secret, engine.apply)

        @contextmanager
        def turn() -> Iterator[None]:
            with worker.turn(devices, engine if budget.sleeps else None):
                # The learner has often just published; starting without that would waste a prefill.
                weights.settle(1.0)
                yield

        enter(engine.serving(turn))
        enter(weights)
        prompts = enter(Consumer(session.streams, PROMPTS, worker.id, decode_prompt).renewing())
        episodes = Episodes(vocabulary, job.seed, job.sampling.stop)
        pipeline = Pipeline(job, prompts, engine, episodes, rewards)
        enter(repeating(pipeline.drain, 0))
        while weights.version is None and not session.over.wait(POLL_SECONDS / 5):
            pass
        worker.report(state="ready", models=[job.model.path])
        while not session.over.is_set():
            pipeline.feed(session)
