"""The learner: holds the lease, and trains the oldest unfinished job."""

import logging
import os
import time
from contextlib import ExitStack, suppress
from typing import NoReturn

import torch
from redis import RedisError

from millrace.background import repeating
from millrace.bus.streams import delete_all_streams
from millrace.bus.worker import POLL_SECONDS, Worker
from millrace.errors import Failure, Refusal, describe
from millrace.job.folder import Attempt, JobFolder, State, Superseded
from millrace.job.storage import Storage
from millrace.learner.controller import Cancelled, Controller
from millrace.learner.journal import Journal
from millrace.learner.lease import Lease
from millrace.learner.trainers import Trainers
from millrace.models.device import identify, pick_device
from millrace.models.ranks import Ranks
from millrace.settings import Settings

log = logging.getLogger(__name__)


def serve(settings: Settings) -> NoReturn:
    # These are torchrun's variables.
    index, local = (int(os.environ.get(name, 0)) for name in ("RANK", "LOCAL_RANK"))
    device = pick_device(settings.device, local)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    ranks = Ranks.join(device, settings.rendezvous, index, int(os.environ.get("WORLD_SIZE", 1)))
    trainers, hardware = Trainers(device, ranks), ranks.gather(identify(device)[0])
    if ranks.index:
        trainers.follow()
    worker, storage = Worker("learner", settings, hardware), Storage(settings.storage)
    lease = Lease(worker)
    with repeating(lease.renew, 1.0):
        while True:
            if not (lease.take() and (folder := storage.next_job())):
                time.sleep(2 * POLL_SECONDS)
                continue
            delete_all_streams(worker.bus)
            with suppress(Superseded):
                _attempt(folder, lease, settings, trainers)
            if lease.take():
                delete_all_streams(worker.bus)


def _attempt(folder: JobFolder, lease: Lease, settings: Settings, trainers: Trainers) -> None:
    fault = folder.fault()
    attempt = Attempt(folder)
    with Journal(attempt) as journal:
        log.info(
            "attempt %d at job %s, from step %d",
            attempt.number,
            folder.path.name,
            journal.start.step,
        )
        if fault and fault.pack_tokens:
            log.warning("%s", fault.error)
            journal.set_status(pack_tokens=fault.pack_tokens)
        state: State = "done"
        reason = None
        try:
            if fault and not fault.pack_tokens:
                raise (Refusal if fault.refused else Failure)(fault.error)
            with ExitStack() as stack:
                Controller(attempt, journal, lease, settings, trainers, stack).run()
        except Cancelled:
            state = "cancelled"
        except (Superseded, RedisError):
            raise  # the job is still in the queue, for the next attempt
        except Exception as error:
            started = journal.status.step > journal.start.step
            state = "refused" if isinstance(error, Refusal) and not started else "failed"
            reason = describe(error)
            log.error("%s", reason, exc_info=not isinstance(error, Refusal | Failure))
        log.info("the job is %s", state)
        journal.set_status(state=state, stage="", error=reason)
