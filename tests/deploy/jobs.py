"""A job on every wire: an uploaded student, a mounted teacher, code, a secret and the sandbox."""

import json

from millrace_client import load_job
from tests.support import write_lines

JUDGE_KEY = "the-judges-key"
REWARDS = f"""
import os

def vowels(completion, row):
    assert os.environ["JUDGE_KEY"] == "{JUDGE_KEY}"
    return sum(letter in "aeiou" for letter in completion) / 6

class Echo:
    def reset(self, row):
        pass

    def step(self, action):
        return action, 0, False
"""


def job_with_teacher(folder, student, teacher, steps, **changes):
    rows = [{"prompt": f"say {n}", "agent": ("taught", "rewarded")[n % 2]} for n in range(16)]
    write_lines(folder / "rows.jsonl", [row | {"tests": "pass"} for row in rows])
    (folder / "rewards.py").write_text(REWARDS)
    settings = {
        "model": str(student),
        "data": "rows.jsonl",
        "reward": "rewards.py:vowels",
        "secrets": ["JUDGE_KEY"],
        "algorithm": {"name": "mopd", "kl": {"coef": 0.01}},
        "teachers": {"taught": teacher},
        "agents": {
            "rewarded": {
                "algorithm": {"name": "grpo", "kl": {"coef": 0.01}},
                "environment": "rewards.py:Echo",
                "max_turns": 2,
                "reward": ["rewards.py:vowels", "code"],
            }
        },
        "sampling": {"group_size": 4, "max_tokens": 6},
        "train": {"steps": steps, "groups_per_step": 4, "learning_rate": 1e-3, "shuffle": False},
        "eval": {"data": "rows.jsonl", "every": 10**6},
        "checkpoint": {"every": 10**6},
    }
    (folder / "job.json").write_text(json.dumps(settings | changes))
    return load_job(folder / "job.json")


def finish(client, job_id):
    """The job's metrics, once it is done."""
    for event in client.events(job_id):
        assert not event.data.get("error"), event.data["error"]
    assert client.job(job_id).state == "done"
    return client.metrics(job_id)
