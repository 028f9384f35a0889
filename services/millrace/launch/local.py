"""`millrace run` and `millrace up`."""

import fcntl
import os
import re
import secrets
import shlex
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from millrace.errors import Refusal
from millrace.job.folder import JobFolder
from millrace.job.schema import parse_job
from millrace.job.storage import Storage
from millrace.launch.layout import Seat, Wishes, arrange, find_gpus
from millrace.launch.process import read_settings
from millrace.launch.stack import Stack
from millrace_client import Client, JobFile, load_job
from millrace_client.terminal import EXIT_STATUS, say, watch

_JOB_ID = "local"


def run_job(path: Path, output: Path | None, overrides: Sequence[str], wishes: Wishes) -> int:
    """Returns the exit status."""
    file = load_job(path, overrides)
    job = parse_job(file.settings)
    folder = JobFolder(output or Path("runs") / re.sub(r"^\.|[^\w.-]", "_", job.name))
    instances = [job.teachers[name] for name in job.teachers if job.router.instance(name) == name]
    teachers = [(teacher.pool, teacher.tensor_parallel) for teacher in instances]
    seats = arrange(find_gpus(), wishes, teachers, job.rollout.tensor_parallel)
    _interrupt_once()
    with _exclusive(folder.path):
        if folder.holds_job:
            folder.manifest()  # refuses another format before anything is written
        elif any(folder.path.iterdir()):
            raise Refusal(
                f"{folder.path} holds something other than a job; choose another --output"
            )
        try:
            state = _train(file, folder, seats)
        except KeyboardInterrupt:
            step = max(folder.checkpoints(), default=0)
            say(f"\nStopped. The same command goes on from step {step}.", error=True)
            return 130
        finally:
            _withdraw(folder)
    if state == "done":
        say(f"The model is in {folder.path / 'model'}")
    else:
        say(f"The logs are in {folder.path / 'logs'}", error=True)
    return EXIT_STATUS[state]


def keep_up(port: int, storage: Path, wishes: Wishes) -> None:
    settings = read_settings()
    # A server does not know its jobs yet, so its teacher shares GPUs unless told otherwise.
    seats = arrange(find_gpus(), wishes, [(None, 1)] if wishes.teacher_replicas else [])
    if not (wishes.teacher_replicas or wishes.gpus):
        seats.append(Seat("teacher", seats[1].gpus))
    _interrupt_once()
    with _exclusive(storage), suppress(KeyboardInterrupt):
        given = settings.token or settings.token_file
        token = settings.secret("token") if given else _stored_token(storage / "token")
        stack = Stack(storage, token, port)
        with stack.running(seats):
            say(f"Millrace is up, with its jobs in {storage}. Ctrl-C stops it. To use it:")
            say(f"export MILLRACE_URL={stack.url}")
            if not given:
                say(f"export MILLRACE_TOKEN=$(cat {shlex.quote(str(storage.resolve() / 'token'))})")
            while True:
                signal.pause()


def _train(file: JobFile, folder: JobFolder, seats: Sequence[Seat]) -> str:
    resuming, token = folder.holds_job, secrets.token_urlsafe(32)
    _withdraw(folder)
    with TemporaryDirectory(prefix="millrace-") as scratch:
        storage = Storage(Path(scratch))
        storage.create()
        storage.folder(_JOB_ID).path.symlink_to(folder.path.resolve())
        stack = Stack(storage.path, token)
        say(f"Starting the services for {folder.path}")
        with stack.running(seats), Client(stack.url, token) as client:
            if resuming:
                client.resume(_JOB_ID, file)
            else:
                client.submit(file, _JOB_ID)
            return watch(client, _JOB_ID).state


def _withdraw(folder: JobFolder) -> None:
    """With no stack around it, an unfinished job is not running, and must not say so."""
    if folder.holds_job and not folder.status().ended:
        folder.cancellation.touch()


@contextmanager
def _exclusive(folder: Path) -> Iterator[None]:
    """Makes the folder, keeps a second launcher out of it, and removes it if it stays empty."""
    made = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Refusal(f"{folder} cannot be used as a folder: {error.strerror}") from None
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Refusal(f"another millrace command is using {folder}") from None
        yield
    finally:
        if made and not any(folder.iterdir()):
            folder.rmdir()
        os.close(descriptor)


def _stored_token(path: Path) -> str:
    if not path.exists():
        path.touch(mode=0o600)
        path.write_text(secrets.token_urlsafe(32))
    return path.read_text().strip()


def _interrupt_once() -> None:
    """Any request to stop acts as Ctrl-C, and a second cannot break off the cleaning up."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)

    def interrupt(*_: object) -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in numbers:
        signal.signal(number, interrupt)
