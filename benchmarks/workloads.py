"""The workloads that both sides train."""

import json
import random
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
LEARNING_RATE = 1e-6
LORA_RANK, KL_COEF, TURNS = 16, 0.01, 3
SUCCESS = 0.5  # for SDPO; the checksum is below 1, so that no sample would otherwise have a teacher
ROWS = 128


def score(completion: str, row: dict[str, Any]) -> float:
    """Varies within every group, so that skipping flat groups earns nothing."""
    return zlib.crc32(completion.encode()) / 2**32


def slow_score(completion: str, row: dict[str, Any]) -> float:
    time.sleep(2)
    return score(completion, row)


class Reader:
    """An environment that answers every turn with about 60 tokens."""

    def reset(self, row: dict[str, Any]) -> None:
        self.turn = 0

    def step(self, action: str) -> tuple[str, float, bool]:
        self.turn += 1
        entry = f"On day {self.turn} the barge took {len(action)} crates of barley to Ashford. "
        return entry * 3 + "What happened?", score(action, {}), False


def short() -> list[str]:
    pairs = [random.sample(range(10, 100), 2) for _ in range(ROWS)]
    return [f"Which number is larger, {a} or {b}?" for a, b in pairs]


def reasoning() -> list[str]:
    import reasoning_gym

    problems = reasoning_gym.create_dataset("gsm_symbolic", size=ROWS, seed=0)
    return [problem["question"] for problem in problems]


def story() -> list[str]:
    heroes = ["miller", "barge", "heron", "lock-keeper", "otter", "smith", "pedlar", "mule"]
    return [
        "Tell a long story of a {} and a {}.".format(*random.sample(heroes, 2)) for _ in range(ROWS)
    ]


def document() -> list[str]:
    goods = ["flour", "barley", "timber", "wool", "salt", "copper", "linen", "apples"]
    towns = ["Ashford", "Brill", "Colne", "Denby", "Elmet", "Frome", "Goole", "Hythe"]

    def entry(day: int) -> str:
        load = f"{random.randrange(10, 100)} crates of {random.choice(goods)}"
        return f"On day {day} the barge took {load} to {random.choice(towns)}."

    return [
        " ".join(entry(day) for day in range(1, 29))
        + f"\n\nDescribe what happened on day {random.randrange(1, 29)} and the day after."
        for _ in range(ROWS)
    ]


@dataclass(frozen=True)
class Workload:
    system: str
    questions: Callable[[], list[str]]
    groups: int
    max_tokens: int
    group_size: int = 8


WORKLOADS = {
    "short": Workload("Answer very briefly.", short, groups=8, max_tokens=12),
    "reasoning": Workload(
        "Solve the problem step by step, then give the final answer as a number.",
        reasoning,
        groups=4,
        max_tokens=96,
    ),
    "document": Workload("Answer from the log below.", document, groups=2, max_tokens=32),
    # Two on which there is little to share.
    "story": Workload("Write at length.", story, groups=1, max_tokens=192),
    "pairs": Workload("Answer very briefly.", short, groups=24, max_tokens=12, group_size=2),
    "turns": Workload("Answer very briefly.", short, groups=2, max_tokens=8),
}


def write_rows(workload: Workload, path: Path) -> None:
    random.seed(0)
    system = {"role": "system", "content": workload.system}
    rows = [{"prompt": [system, {"role": "user", "content": q}]} for q in workload.questions()]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
