"""The learner: holds the lease, and trains the oldest unfinished job."""

import logging
import os
import platform
import time
from contextlib import ExitStack, suppress
from typing import NoReturn

import torch
from redis import RedisError

from millrace import logs
from millrace.background import repeating
from millrace.bus.presence import POLL_SECONDS, Presence
from millrace.bus.streams import delete_all_streams
from millrace.errors import Failure, Refusal, describe
from millrace.job.folder import Attempt, Fault, JobFolder, State, Status, Superseded
from millrace.job.provenance import Provenance, versions
from millrace.job.storage import Storage
from millrace.learner.controller import Controller, Interrupted
from millrace.learner.journal import Journal
from millrace.learner.lease import Lease
from millrace.learner.trainers import Trainers
from millrace.models.device import identify, pick_device
from millrace.models.ranks import Ranks
from millrace.report.page import leave_report
from millrace.settings import Settings

log = logging.getLogger(__name__)

_MAX_DEATHS = 5  # at one step
_RESERVE_BYTES = 2**17


def serve(settings: Settings) -> NoReturn:
    # These are torchrun's variables.
    index, local = (int(os.environ.get(name, 0)) for name in ("RANK", "LOCAL_RANK"))
    device = pick_device(settings.device, local)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    ranks = Ranks.join(device, settings.rendezvous, index, int(os.environ.get("WORLD_SIZE", 1)))
    own = settings.model_copy(update={"port": 0}) if local else settings
    worker = Presence("learner", own, ranks.gather(identify(device)[0]))
    trainers = Trainers(device, ranks, worker.id)
    if ranks.index:
        with repeating(lambda: worker.report(state="draining" if worker.leaving else "ready"), 0.2):
            trainers.follow()
    else:
        _lead(Lease(worker), settings, trainers)
        trainers.dismiss()
    worker.leave()


def _lead(lease: Lease, settings: Settings, trainers: Trainers) -> None:
    """Until any rank is told to stop."""
    worker, storage, ranks = lease.worker, Storage(settings.storage), trainers.ids

    with repeating(lease.renew, 0.25):
        while not lease.leaving(ranks, worker.board.workers() if len(ranks) > 1 else []):
            if not (lease.take() and (queue := storage.queue())):
                time.sleep(POLL_SECONDS)
                continue
            delete_all_streams(worker.bus)
            try:
                with suppress(Superseded):
                    _attempt(queue[0].folder, lease, settings, trainers)
                worker.report(error=None)
            except (OSError, Refusal) as error:
                worker.report(error=f"cannot use the storage folder: {describe(error)}")
                log.error("%s", worker.heartbeat.error)
                time.sleep(2)
            logs.context.update(job=None, step=None)
            if lease.take():
                delete_all_streams(worker.bus)
    lease.release()


def _attempt(folder: JobFolder, lease: Lease, settings: Settings, trainers: Trainers) -> None:
    fault = folder.fault()
    lease.renew()
    if not lease.held:
        return
    attempt = Attempt(folder)
    # Read behind the fence, where nothing but a cancellation can change it.
    if (status := folder.status()).ended:
        leave_report(attempt, status)  # this attempt may have fenced off the api's
        return
    attempt.reserve(_RESERVE_BYTES)
    logs.context.update(job=folder.path.name)
    if status.state == "running" and not fault:
        status.restarts = [*status.restarts[-19:], status.step]
    state: State = "done"
    reason, journal = None, None
    with ExitStack() as outer:
        try:
            _refuse_repeats(status, fault)
            journal = outer.enter_context(Journal(attempt, status))
            log.info("job %s starts from step %d", folder.path.name, journal.start.step)
            attempt.write(
                "provenance.json", _provenance(folder, settings, trainers).model_dump_json()
            )
            if fault:
                log.warning("%s", fault.error)
                journal.set_status(pack_tokens=fault.pack_tokens)
            with ExitStack() as stack:
                Controller(attempt, journal, lease, settings, trainers, stack).run()
        except Interrupted as interruption:
            state = interruption.state
        except Superseded, RedisError:
            raise  # the job is still in the queue, for the next attempt
        except Exception as error:
            started = journal and journal.status.step > journal.start.step
            state = "refused" if isinstance(error, Refusal) and not started else "failed"
            reason = describe(error)
            if isinstance(error, OSError):
                reason = (
                    f"the job folder cannot be written: {error}. Make room, and resume the job."
                )
            log.error("%s", reason, exc_info=not isinstance(error, Refusal | Failure))
        log.info("the job is %s", state)
        status = (journal.status if journal else status).ending(state, reason)
        if status.ended:
            leave_report(attempt, status)  # first, so that whoever sees the end finds it
        attempt.reserve(0)
        attempt.clear()
        attempt.set_status(status)


def _provenance(folder: JobFolder, settings: Settings, trainers: Trainers) -> Provenance:
    if pick_device(settings.device, 0).type == "cuda":
        hardware = f"{trainers.ranks.size} of {torch.cuda.get_device_name()}"
    else:
        hardware = f"{os.cpu_count()} {platform.machine()} cores"
    files = folder.manifest().files
    inputs = {name: files[name] for name in folder.job().files}
    return Provenance(versions=versions(), hardware=hardware, inputs=inputs)


def _refuse_repeats(status: Status, fault: Fault | None) -> None:
    """Raises what ended the earlier attempts, if another would end the same way."""
    if fault and not fault.pack_tokens:
        raise (Refusal if fault.refused else Failure)(fault.error)
    if status.restarts[-_MAX_DEATHS:] == [status.step] * _MAX_DEATHS:
        raise Failure(
            f"the learner died {_MAX_DEATHS} times in a row after step {status.step}; it may have "
            "run out of memory. Set model.lora, add learner ranks, or lower train.pack_tokens."
        )
