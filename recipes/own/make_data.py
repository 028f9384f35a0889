"""Writes this folder's data, in the forms that other tools use."""

import json
from itertools import product
from pathlib import Path

import pyarrow
from pyarrow import parquet

HERE = Path(__file__).parent
PAIRS = list(product(range(2, 10), repeat=2))

verl = [
    {
        "data_source": "sums",
        "prompt": [{"role": "user", "content": f"What is {a} + {b}?"}],
        "reward_model": {"style": "rule", "ground_truth": str(a + b)},
        "extra_info": {"split": "train", "index": index},
    }
    for index, (a, b) in enumerate(PAIRS)
]
parquet.write_table(pyarrow.Table.from_pylist(verl), HERE / "verl.parquet")

lines = ["first,second,total", *(f"{a},{b},{a + b}" for a, b in PAIRS)]
(HERE / "sums.csv").write_text("\n".join(lines) + "\n")

with (HERE / "nemo-gym.jsonl").open("w") as file:
    for a, b in (pair for pair in PAIRS if pair[0] < pair[1]):
        for agent, question, answer in (
            ("sums_agent", f"What is {a} + {b}?", a + b),
            ("larger_agent", f"Which is larger, {a} or {b}?", b),
        ):
            row = {
                "responses_create_params": {"input": [{"role": "user", "content": question}]},
                "expected_answer": str(answer),
                "agent_ref": {"type": "responses_api_agents", "name": agent},
            }
            print(json.dumps(row), file=file)
