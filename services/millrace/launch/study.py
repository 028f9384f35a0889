"""`millrace study`."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from millrace.errors import Refusal
from millrace.launch.check import examine
from millrace.launch.compare import write_comparison
from millrace.launch.layout import Wishes
from millrace.launch.local import default_output, exclusive, interruptible, prepare
from millrace.launch.secrets import stored
from millrace.launch.stack import Stack
from millrace.study.plan import Study, load_study
from millrace.study.results import Results
from millrace.study.runner import Runner
from millrace_client import Client, JobFile
from millrace_client.terminal import say


def run_study(
    path: Path,
    output: Path | None,
    overrides: Sequence[str],
    wishes: Wishes,
    remote: bool,
    only_check: bool,
    keep_models: bool,
) -> int:
    """Returns the exit status."""
    if remote and wishes != Wishes():
        raise Refusal("--server uses the server's workers, so it takes no GPUs, replicas or ranks")
    study = load_study(path, overrides, send_models=remote)
    results = Results(output or default_output(study.name), study)
    if only_check or results.unfinished():
        with _checker(remote) as check:
            study.check(check)
        say(f"{study.name} is ready: {len(study.trials)} runs.")
    if only_check:
        return 0
    command = ["millrace", "study", str(path), *(w for each in overrides for w in ("--set", each))]
    with exclusive(results.path):
        results.begin(shlex.join(command))
        try:
            if results.unfinished():
                with Client() if remote else _stack(study, results.work, wishes) as client:
                    Runner(client, study, results, keep_models).run()
        except KeyboardInterrupt:
            where = "; its job goes on at the server" * remote
            say(f"Stopped{where}. The same command picks the study up.", error=True)
            return 130
        if not (unfinished := results.unfinished()):
            results.end()
        tables = [results.path / name for name in ("report.html", "table.md", "table.csv")]
        write_comparison([results.path], tables, results.path / "plots")
    if unfinished:
        names = ", ".join(trial.key for trial in unfinished)
        say(f"failed: {names}. The same command tries those again.", error=True)
    return int(bool(unfinished))


@contextmanager
def _checker(remote: bool) -> Iterator[Callable[[JobFile], object]]:
    """This machine may lack what a server has, such as its models and its secrets."""
    if remote:
        with Client() as client:
            yield client.check
    else:
        yield examine


@contextmanager
def _stack(study: Study, storage: Path, wishes: Wishes) -> Iterator[Client]:
    seats = prepare([trial.job for trial in study.trials], wishes)
    token, stack = stored(storage / "token"), Stack(storage, storage / "token")
    say("Starting the services")
    with interruptible(stack), stack.running(seats), Client(stack.url, token, True) as client:
        yield client
