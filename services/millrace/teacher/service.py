"""The teacher worker. It hosts the instances that the learner places on it, a thread each."""

import math
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NoReturn

from millrace.background import repeating
from millrace.bus.board import Budget
from millrace.bus.messages import decode_group
from millrace.bus.presence import POLL_SECONDS, Presence
from millrace.bus.streams import Consumer, score_stream
from millrace.bus.worker import Session, follow
from millrace.engines.shelf import Shelf
from millrace.errors import Refusal
from millrace.job.fetch import fetched
from millrace.job.inputs import Inputs
from millrace.job.memory import Needs, Sizes
from millrace.job.schema import parse_job
from millrace.models.device import identify, pick_device
from millrace.settings import Settings
from millrace.teacher.instance import Instance


def serve(settings: Settings) -> NoReturn:
    device = pick_device(settings.device)
    worker = Presence("teacher", settings, identify(device))
    shelf = Shelf(device, settings.vllm_args)
    follow(worker, lambda session: _serve_attempt(session, shelf, settings))


def _serve_attempt(session: Session, shelf: Shelf, settings: Settings) -> None:
    worker, first = session.worker, session.record
    needs = Needs(parse_job(first.job), Sizes.model_validate(first.sizes))
    inputs = fetched(settings, first.job_id, first.files, session.wait)
    if not needs.sizes.teachers:
        shelf.hold({})

    def assignment() -> tuple[list[str], Budget | None]:
        record = session.record
        budget = record.budgets.get(worker.id)
        return [
            name for name, ids in record.placement.items() if budget and worker.id in ids
        ], budget

    while not (session.over.is_set() or worker.leaving):
        names, budget = current = assignment()
        with ExitStack() as stack:
            if names and budget:
                worker.report(state="loading", models=[])
                _host(names, budget, needs, inputs, session, shelf, stack)
            worker.report(state="ready", models=names)
            while assignment() == current and not worker.leaving:
                session.wait(seconds=POLL_SECONDS)


def _host(
    names: list[str],
    budget: Budget,
    needs: Needs,
    inputs: Inputs,
    session: Session,
    shelf: Shelf,
    stack: ExitStack,
) -> None:
    job, worker, specs = needs.job, session.worker, {}
    for name in names:
        share = budget.memory and budget.memory * needs.teacher(name) // budget.need
        spec = needs.engine(name, share, worker.memory)
        specs[name] = replace(spec, model=inputs.model(spec.model))
    devices = max(spec.tensor_parallel for spec in specs.values())
    try:
        engines = stack.enter_context(worker.housing(lambda: shelf.hold(specs), devices, budget))
    except Refusal as error:
        raise Refusal(f"teachers: {error}") from None

    def work(name: str, instance: Instance) -> None:
        replicas = len(session.record.placement.get(name, ())) or 1
        # A synchronous job can be repeated bit for bit, so timing must not decide its packs.
        share = math.ceil(job.train.groups_per_step / replicas)
        instance.work(share if job.train.max_staleness else 1)

    for name, engine in engines.items():
        groups = Consumer(session.streams, score_stream(name), worker.id, decode_group)
        instance = Instance(
            stack.enter_context(groups.renewing()),
            engine,
            partial(worker.turn, devices, engine if budget.sleeps else None),
            job.sampling.temperature,
            job.train.pack_tokens,
        )
        stack.enter_context(repeating(partial(work, name, instance), 0))
