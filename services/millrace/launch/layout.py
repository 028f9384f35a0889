"""Which local processes to start, and on which of this machine's GPUs."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

from millrace.errors import Refusal


@dataclass(frozen=True)
class Seat:
    """One worker. The learner has a process for each rank, and each rank a GPU."""

    role: str
    gpus: tuple[str, ...] = ()
    pool: str | None = None
    ranks: int = 1

    def __str__(self) -> str:
        return f"{self.role}{f':{self.pool}' if self.pool else ''}={','.join(self.gpus)}"


@dataclass(frozen=True)
class Wishes:
    """What the command line asks for; None leaves the choice to `arrange`."""

    rollout_replicas: int | None = None
    teacher_replicas: int | None = None
    learner_ranks: int | None = None
    gpus: Sequence[str] = ()


def find_gpus() -> list[str]:
    """Their UUIDs or indices, as CUDA_VISIBLE_DEVICES takes them."""
    if os.environ.get("MILLRACE_DEVICE") == "cpu" or not (smi := shutil.which("nvidia-smi")):
        return []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in visible.replace(" ", "").split(",") if name not in ("", "-1")]
    query = [smi, "--query-gpu=index", "--format=csv,noheader"]
    listing = subprocess.run(query, capture_output=True, text=True, check=False)
    return listing.stdout.split() if listing.returncode == 0 else []


def arrange(
    gpus: Sequence[str],
    wishes: Wishes,
    teachers: Sequence[tuple[str | None, int]],
    rollout_size: int = 1,
) -> list[Seat]:
    """`teachers` has the pool and tensor parallelism of each teacher that needs a worker.

    Teachers get GPUs of their own if at least two remain. The learner takes the larger half of
    the rest, and rollout replicas the other. What finds no GPU of its own shares rollout's.
    """
    if wishes.gpus:
        return _as_given(wishes, gpus, bool(teachers))
    pools = {pool: max(size for p, size in teachers if p == pool) for pool, _ in teachers}
    hosts = [(pool, pools[pool]) for pool, _ in teachers]
    apart = len(gpus) - sum(size for _, size in hosts) > rollout_size
    if wishes.teacher_replicas or not apart:
        hosts = list(pools.items()) * (wishes.teacher_replicas or 1)
    if not gpus:
        return [
            Seat("learner", ranks=wishes.learner_ranks or 1),
            *[Seat("rollout")] * (wishes.rollout_replicas or 1),
            *(Seat("teacher", pool=pool) for pool, _ in hosts),
        ]
    taught = sum(size for _, size in hosts)
    rest = len(gpus) - taught if len(gpus) - taught > rollout_size else len(gpus)
    sampling = (wishes.rollout_replicas or max(1, rest // 2 // rollout_size)) * rollout_size
    ranks = wishes.learner_ranks or max(1, rest - sampling)
    if (most := max(ranks, rollout_size, *pools.values())) > len(gpus):
        raise Refusal(f"one service is to have {most} GPUs, but this machine has {len(gpus)}")
    replicas = wishes.rollout_replicas or max(1, (rest - ranks) // rollout_size)
    learner, others = gpus[len(gpus) - ranks :], gpus[: len(gpus) - ranks]
    turn = cycle(others if len(others) >= max([rollout_size, *pools.values()]) else gpus)
    return [
        Seat("learner", tuple(learner), ranks=ranks),
        *(Seat("rollout", tuple(islice(turn, rollout_size))) for _ in range(replicas)),
        *(Seat("teacher", tuple(islice(turn, size)), pool) for pool, size in hosts),
    ]


def _as_given(wishes: Wishes, gpus: Sequence[str], needs_teacher: bool) -> list[Seat]:
    if wishes != Wishes(gpus=wishes.gpus):
        raise Refusal("--gpus names every worker, so it takes no counts of replicas or ranks")
    seats = []
    for text in wishes.gpus:
        if not (parts := re.fullmatch(r"(learner|rollout|teacher)(?::([^=]+))?=(.+)", text)):
            raise Refusal(f"--gpus {text}: write it as learner=0,1 or rollout=2 or teacher:POOL=3")
        role, own = parts[1], tuple(dict.fromkeys(parts[3].split(",")))
        if unknown := [name for name in own if name not in gpus]:
            found = ", ".join(gpus) or "none was found"
            raise Refusal(f"--gpus {text}: {unknown[0]} is not among the GPUs ({found})")
        seats.append(Seat(role, own, parts[2], len(own) if role == "learner" else 1))
    roles = [seat.role for seat in seats]
    if (
        roles.count("learner") != 1
        or "rollout" not in roles
        or (needs_teacher and "teacher" not in roles)
    ):
        raise Refusal("--gpus must name one learner, a rollout worker, and any teacher needed")
    return seats
