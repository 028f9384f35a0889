"""Writes this folder's data."""

import json
import math
import random
from pathlib import Path


def write(name: str, rows: list[dict[str, object]]) -> None:
    (Path(__file__).parent / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


random.seed(0)
factors = [random.sample(range(100, 1000), 3) for _ in range(256)]
write(
    "products.jsonl",
    [
        {"prompt": "What is {} * {} * {}?".format(*each), "answer": math.prod(each)}
        for each in factors
    ],
)
write(
    "ladder.jsonl",
    [{"prompt": "Let's play.", "numbers": random.sample(range(10, 100), 4)} for _ in range(512)],
)
write(
    "coding.jsonl",
    [
        {
            "prompt": f"Write a Python function f(n) that returns {words} {k}.",
            "tests": [f"assert f({n}) == {rule(n, k)}" for n in (0, 7, 30)],
        }
        for k in range(1, 13)
        for words, rule in (
            ("n plus", lambda n, k: n + k),
            ("the remainder of n divided by", lambda n, k: n % k),
            (
                "the sum of the positive numbers below n that are multiples of",
                lambda n, k: sum(range(0, n, k)),
            ),
        )
    ],
)
