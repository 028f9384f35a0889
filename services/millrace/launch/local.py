"""`millrace run` and `millrace up`."""

import fcntl
import os
import re
import shlex
import signal
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from millrace.errors import Refusal
from millrace.job.folder import Attempt, JobFolder
from millrace.job.schema import Job, parse_job
from millrace.job.storage import Storage
from millrace.launch.layout import Seat, Wishes, arrange, find_gpus
from millrace.launch.process import own_secrets, read_settings
from millrace.launch.secrets import stored
from millrace.launch.stack import Stack
from millrace.settings import SECRET_PREFIX
from millrace_client import Client, JobFile, amend_job, load_job
from millrace_client.terminal import EXIT_STATUS, say
from millrace_client.trackers import Tracking
from millrace_client.watching import watch

_JOB_ID = "local"


def run_job(
    path: Path, output: Path | None, overrides: Sequence[str], wishes: Wishes, tracking: Tracking
) -> int:
    """`path` is a job file, or a job folder to resume. Returns the exit status."""
    if (folder := JobFolder(path)).holds_job:
        if output:
            raise Refusal(f"{path} is a job folder, which is resumed where it is; drop --output")
        folder.manifest()
        file = amend_job(folder.written_job().model_dump(mode="json"), overrides, send_models=False)
    else:
        file = load_job(path, overrides, send_models=False)
        folder = JobFolder(output or default_output(str(file.settings["name"])))
    try:
        state = _run(file, folder, wishes, tracking)
    except KeyboardInterrupt:
        step = max(folder.checkpoints(), default=0)
        say(f"Stopped. The same command goes on from step {step}.", error=True)
        return 130
    if (folder.path / "report.html").is_file():
        say(f"The report is in {folder.path / 'report.html'}")
    if state != "done":
        say(f"The logs are in {folder.path / 'logs'}", error=True)
    elif (folder.path / "model").is_dir():
        say(f"The model is in {folder.path / 'model'}")
    return EXIT_STATUS[state]


def evaluate_job(path: Path, output: Path | None, overrides: Sequence[str], wishes: Wishes) -> int:
    if path.is_dir():
        raise Refusal(f"name a job file, and the model with --set model={path / 'model'}")
    overrides = [*overrides, "train.steps=0", "train.epochs=null"]
    output = output or default_output(f"{path.stem}-eval-{time.strftime('%Y%m%d-%H%M%S')}")
    if not (status := run_job(path, output, overrides, wishes, Tracking())):
        say(f"The figures are in {output / 'evals.jsonl'}, and some samples beside them.")
    return status


def keep_up(port: int, storage: Path, wishes: Wishes) -> None:
    settings = read_settings()
    # A server does not know its jobs yet, so its teacher shares GPUs unless told otherwise.
    seats = arrange(find_gpus(), wishes, [(None, 1)] if wishes.teacher_replicas else [])
    if not (wishes.teacher_replicas or wishes.gpus):
        seats.append(Seat("teacher", seats[1].gpus))
    with exclusive(storage), TemporaryDirectory() as private, suppress(KeyboardInterrupt):
        tokens = settings.token_file or storage / "token"
        if settings.token:
            (tokens := Path(private, "token")).write_text(settings.secret("token"))
        elif not settings.token_file:
            stored(tokens)
        stack = Stack(storage, tokens, port)
        with interruptible(stack), stack.running(seats):
            say(f"Millrace is up, with its jobs in {storage}. Ctrl-C stops it. To use it:")
            say(f"export MILLRACE_URL={stack.url}")
            if not (settings.token or settings.token_file):
                say(f"export MILLRACE_TOKEN=$(cat {shlex.quote(str(tokens.resolve()))})")
            while True:
                signal.pause()


def default_output(name: str) -> Path:
    return Path("runs") / re.sub(r"^\.|[^\w.-]", "_", name)


def prepare(jobs: Sequence[Job], wishes: Wishes) -> list[Seat]:
    """Passes the jobs' secrets on to the workers, and returns seats that suit each of the jobs."""
    teachers = Counter[tuple[str | None, int]]()
    for job in jobs:
        os.environ |= {SECRET_PREFIX + n: each for n, each in own_secrets(job.secrets).items()}
        instances = [t for name, t in job.teachers.items() if job.router.instance(name) == name]
        teachers |= Counter((t.pool, t.tensor_parallel) for t in instances if job.trains)
    size = max(job.rollout.tensor_parallel for job in jobs)
    return arrange(find_gpus(), wishes, list(teachers.elements()), size)


def _run(file: JobFile, folder: JobFolder, wishes: Wishes, tracking: Tracking) -> str:
    job = parse_job(file.settings)
    tracking.require_libraries()
    seats = prepare([job], wishes)
    with exclusive(folder.path), TemporaryDirectory(prefix="millrace-") as scratch:
        if resuming := folder.holds_job:
            folder.manifest()  # refuses another format before anything is written
        elif not folder.vacant:
            raise Refusal(
                f"{folder.path} holds something other than a job; choose another --output"
            )
        (storage := Storage(Path(scratch))).create()
        storage.folder(_JOB_ID).path.symlink_to(folder.path.resolve())
        token, stack = stored(storage.path / "token"), Stack(storage.path, storage.path / "token")
        say(f"Starting the services for {folder.path}")
        with (
            _withdrawn(folder),
            interruptible(stack),
            stack.running(seats),
            Client(stack.url, token, patient=True) as client,
        ):
            client.resume(_JOB_ID, file) if resuming else client.submit(file, _JOB_ID)
            return watch(client, _JOB_ID, tracking).state


@contextmanager
def _withdrawn(folder: JobFolder) -> Iterator[None]:
    """With no stack around it, an unfinished job is not running, and must not say so."""

    def withdraw() -> None:
        if folder.holds_job and not (status := folder.status()).ended:
            (attempt := Attempt(folder)).set_status(status := status.ending("paused"))
            from millrace.report.page import leave_report

            leave_report(attempt, status)

    withdraw()
    try:
        yield
    finally:
        withdraw()


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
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


@contextmanager
def interruptible(stack: Stack) -> Iterator[None]:
    """Any request to stop acts as Ctrl-C. A second skips the checkpoint, not the cleaning up."""
    numbers, first = [signal.SIGINT, signal.SIGTERM], list[float]()
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)

    def interrupt(number: int, _: object) -> None:
        if first:  # a wrapper such as make may pass one Ctrl-C on twice
            stack.hurried = time.monotonic() - first[0] > 0.5
            return
        first.append(time.monotonic())
        if number == signal.SIGINT:
            os.write(2, b"\nStopping at a checkpoint. Ctrl-C again stops without one.\n")
        raise KeyboardInterrupt

    before = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_IGN if first else handler)
