"""Writes recipes/data/. The rows are generated, and held-out rows never appear in training."""

import json
import random
from itertools import combinations, product
from pathlib import Path

Rows = list[dict[str, object]]


def write(task: str, rows: Rows, held_out: int) -> None:
    for split, part in (("test", rows[:held_out]), ("train", rows[held_out:])):
        path = Path(__file__).parent / "data" / f"{task}-{split}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in part))


def larger() -> Rows:
    pairs = random.sample(list(combinations(range(10, 100), 2)), 640)
    shown = [random.sample(pair, 2) for pair in pairs]
    return [
        {"prompt": f"Which number is larger, {a} or {b}?", "answer": max(a, b)} for a, b in shown
    ]


def largest() -> Rows:
    lists = [random.sample(range(10, 100), 4) for _ in range(512)]
    return [
        {"prompt": f"Which is largest: {', '.join(map(str, each))}?", "answer": max(each)}
        for each in lists
    ]


def addition() -> Rows:
    pairs = random.sample(list(product(range(10), repeat=2)), 100)
    return [{"prompt": f"What is {a} + {b}?", "answer": a + b} for a, b in pairs]


def last_word() -> Rows:
    words = [
        "apple",
        "river",
        "stone",
        "cloud",
        "tiger",
        "bread",
        "chair",
        "green",
        "music",
        "paper",
        "horse",
        "light",
    ]
    words += [
        "water",
        "glass",
        "money",
        "night",
        "house",
        "dream",
        "plant",
        "smile",
        "train",
        "sugar",
        "queen",
        "table",
    ]
    lists = dict.fromkeys(tuple(random.sample(words, 3)) for _ in range(640))
    return [
        {"prompt": f"What is the last word of this list? {', '.join(each)}", "answer": each[-1]}
        for each in lists
    ]


if __name__ == "__main__":
    random.seed(0)
    write("larger", larger(), held_out=128)
    write("addition", addition(), held_out=20)
    write("last-word", last_word(), held_out=128)
    write("largest", largest(), held_out=128)
