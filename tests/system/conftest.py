import json
import os
import re
import subprocess
import sys
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from millrace_client import Client, load_job
from tests.support import read_lines, until, write_lines

MILLRACE = str(Path(sys.executable).with_name("millrace"))
REWARDS = """
def vowels(completion, row):
    share = sum(letter in "aeiou" for letter in completion) / 6
    return {"reward": share, "feedback": "more vowels", "letters": len(completion)}

def patchy(completion, row):
    print("scoring", row["id"])
    return 1 / 0 if row["id"] == 3 else 0.5 if row["id"] == 5 else vowels(completion, row)

def broken(completion, row):
    return row["missing"]

def empty(tokens, algorithm):
    return None

def hungry(tokens, algorithm):
    import os, torch

    def once(gradient):
        if os.environ["RANK"] == "1" and not os.path.exists(mark := os.environ["MARK"]):
            open(mark, "w").close()
            raise torch.OutOfMemoryError("out of memory")

    (loss := -tokens.advantages * tokens.ratio).register_hook(once)
    return loss

def noisy(tokens, algorithm):
    import torch

    return -tokens.advantages * tokens.ratio * torch.rand_like(tokens.ratio)

def ranks(group, algorithm):
    return group.centred.sign()
"""


@pytest.fixture
def job_file(models, tmp_path):
    """Writes a small job on a tiny model. Sections are merged into its own."""

    def write(rows=16, agents_of_rows=("default",), **changes):
        agents = agents_of_rows * rows
        lines = [{"prompt": f"say {n}", "id": n, "agent": agents[n]} for n in range(rows)]
        write_lines(tmp_path / "rows.jsonl", lines)
        (tmp_path / "rewards.py").write_text(REWARDS)
        base = {
            "model": {"path": str(models()), "weights_dtype": "float32"},
            "data": "rows.jsonl",
            "reward": "rewards.py:vowels",
            "sampling": {"group_size": 4, "max_tokens": 6},
            "train": {"groups_per_step": 4, "learning_rate": 3e-3},
        }
        (tmp_path / "base.json").write_text(json.dumps(base))
        (tmp_path / "job.json").write_text(
            json.dumps({"extends": "base.json"} | changes, default=str)
        )
        return tmp_path / "job.json"

    return write


@dataclass
class Run:
    info: object
    folder: Path

    def __getattr__(self, history):
        return read_lines(self.folder / f"{history}.jsonl")


@dataclass
class Server:
    client: Client
    storage: Path
    env: dict

    def finish(self, job_id, state="done"):
        events = list(self.client.events(job_id))
        info = self.client.job(job_id)
        assert info.state == events[-1].data["state"] == state, info.error
        return Run(info, self.storage / "jobs" / job_id)

    def train(self, path, state="done", overrides=()):
        return self.finish(self.client.submit(load_job(path, overrides)).id, state)

    def command(self, *arguments, **options):
        return millrace(*arguments, env=self.env, **options)


def millrace(*arguments, **options):
    command = [MILLRACE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, **options)


@pytest.fixture(scope="session")
def server(tmp_path_factory, bubblewrap):
    """`millrace up` with two rollout and two teacher workers, shared by the tests."""
    storage = tmp_path_factory.mktemp("storage")
    command = [MILLRACE, "up", "--port", "0", "--storage", storage]
    command += ["--rollout-replicas", "2", "--teacher-replicas", "2"]
    env = os.environ | {"OMP_NUM_THREADS": "1", "MILLRACE_TOKEN": "test-token"}
    env |= {"HF_MODULES_CACHE": str(storage / "modules"), "MILLRACE_CACHE": str(storage / "cache")}
    env["MILLRACE_SECRET_JUDGE_KEY"] = "the-judges-key"
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            url = next(
                found[1] for line in process.stdout if (found := re.search("URL=(.*)", line))
            )
            with Client(url, "test-token") as client:
                until(lambda: len(client.workers()) == 5, seconds=180)
                yield Server(client, storage, env | {"MILLRACE_URL": url})
        finally:
            process.terminate()


@pytest.fixture
def env(tmp_path):
    """An environment whose processes and temporary files can be told from all others."""
    (tmp_path / "tmp").mkdir()
    marked = os.environ | {"TMPDIR": str(tmp_path / "tmp"), "MARK": uuid.uuid4().hex}
    yield marked | {"OMP_NUM_THREADS": "1"}
    until(lambda: not [p for p in psutil.process_iter() if has_mark(p, marked["MARK"])], seconds=10)


def has_mark(process, mark):
    with suppress(psutil.Error):
        return process.environ().get("MARK") == mark
    return False
