"""Passes a job's metrics to Weights & Biases or TensorBoard, from the machine that watches it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from millrace_client.client import Event, JobInfo
from millrace_client.errors import Refused

Sink = Callable[[int, dict[str, float]], None]


@dataclass(frozen=True)
class Tracking:
    wandb: str | None = None  # a project
    tensorboard: Path | None = None

    def require_libraries(self) -> None:
        for wanted, name in ((self.wandb, "wandb"), (self.tensorboard, "tensorboardX")):
            if wanted and not find_spec(name):
                raise Refused(f"that needs a package: pip install {name}")

    @contextmanager
    def recording(self, job: JobInfo) -> Iterator[Callable[[Event], None]]:
        """Every watch sends the job's whole history."""
        self.require_libraries()
        with ExitStack() as stack:
            sinks = [_wandb(self.wandb, job, stack)] if self.wandb else []
            sinks += [_tensorboard(self.tensorboard, stack)] if self.tensorboard else []

            def record(event: Event) -> None:
                if event.kind != "status":
                    prefix = f"eval/{event.data['set']}/" if event.kind == "eval" else ""
                    numbers = {k: v for k, v in event.data.items() if isinstance(v, int | float)}
                    step = int(numbers.pop("step"))
                    for sink in sinks:
                        sink(step, {prefix + key: value for key, value in numbers.items()})

            yield record


def _wandb(project: str, job: JobInfo, stack: ExitStack) -> Sink:
    import wandb

    try:
        run = stack.enter_context(wandb.init(project=project, name=job.name, config=job.job))
    except wandb.Error as error:
        raise Refused(f"Weights & Biases: {error}") from None
    # Its own step may only rise, and ours goes back after a restart.
    run.define_metric("*", step_metric="step")
    return lambda step, values: run.log({"step": step, **values})


def _tensorboard(folder: Path, stack: ExitStack) -> Sink:
    from tensorboardX import SummaryWriter

    writer = stack.enter_context(SummaryWriter(str(folder), purge_step=0, flush_secs=10))

    def write(step: int, values: dict[str, float]) -> None:
        for key, value in values.items():
            writer.add_scalar(key, value, step)

    return write
