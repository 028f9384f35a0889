"""The teacher worker. It hosts the instances that the learner places on it, a thread each."""

import math
from contextlib import ExitStack
from functools import partial
from typing import NoReturn

from millrace.background import repeating
from millrace.bus.messages import decode_group
from millrace.bus.streams import Consumer, score_stream
from millrace.bus.worker import POLL_SECONDS, Session, Worker
from millrace.engines.shelf import Shelf
from millrace.errors import Refusal
from millrace.job.schema import Job, parse_job
from millrace.models.device import identify, pick_device
from millrace.settings import Settings
from millrace.teacher.instance import Instance


def serve(settings: Settings) -> NoReturn:
    device = pick_device(settings.device)
    worker, shelf = Worker("teacher", settings, identify(device)), Shelf(device)
    worker.follow(lambda session: _serve_attempt(session, worker, shelf))


def _serve_attempt(session: Session, worker: Worker, shelf: Shelf) -> None:
    job = parse_job(session.record.job)

    def placed() -> list[str]:
        return [name for name, hosts in session.record.placement.items() if worker.id in hosts]

    while not session.over.is_set():
        names = placed()
        with ExitStack() as stack:
            # Until the learner has seen this worker, what the last job loaded may still be wanted.
            if names or not job.teachers:
                _host(names, job, session, worker, shelf, stack)
            worker.report(state="ready", models=names)
            while placed() == names and not session.over.wait(POLL_SECONDS):
                pass


def _host(
    names: list[str], job: Job, session: Session, worker: Worker, shelf: Shelf, stack: ExitStack
) -> None:
    try:
        engines = shelf.hold({name: job.spec(name) for name in names})
    except Refusal as error:
        raise Refusal(f"teachers: {error}") from None

    def work(name: str, instance: Instance) -> None:
        replicas = len(session.record.placement.get(name, ())) or 1
        instance.work(math.ceil(job.train.groups_per_step / replicas))

    for name in names:
        groups = Consumer(session.streams, score_stream(name), worker.id, decode_group)
        instance = Instance(
            stack.enter_context(groups.renewing()),
            engines[name],
            worker.turns.take,
            job.sampling.temperature,
            job.train.pack_tokens,
        )
        stack.enter_context(repeating(partial(work, name, instance), 0))
