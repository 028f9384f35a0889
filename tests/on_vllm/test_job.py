"""Whole jobs with vLLM for rollout and for the teacher, through Redis and gRPC."""

import json
import subprocess

import pytest

from tests.support import read_lines, write_lines
from tests.system.conftest import MILLRACE
from tests.system.test_agents import PHRASES, RECIPES
from tests.tiny import make_talker


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("kind", "lora"), [("llama", None), ("qwen3", {"rank": 4})], ids=["full", "lora"]
)
def test_a_job_trains_with_sampler_teacher_and_learner_in_agreement(models, tmp_path, kind, lora):
    student = str(models(kind, head_dim=32))
    write_lines(tmp_path / "rows.jsonl", [{"prompt": f"say {n}", "answer": "a"} for n in range(8)])
    job = {
        # The default rounding to bfloat16, which vLLM's weights must have too.
        "model": {"path": student, "lora": lora, "compute_dtype": "float32"},
        "data": "rows.jsonl",
        "reward": "length.py:score",
        "algorithm": {"name": "mopd", "outcome_weight": 1},
        "teachers": {"same": {"path": student, "engine": "vllm"}},
        "rollout": {"engine": "vllm"},
        "sampling": {"group_size": 3, "max_tokens": 5, "temperature": 0.7},
        "train": {"groups_per_step": 2, "max_staleness": 0, "learning_rate": 0.01},
    }
    (tmp_path / "length.py").write_text(
        "def score(completion, row):\n    return sum(map(ord, completion))"
    )
    (tmp_path / "job.json").write_text(json.dumps(job))
    done = subprocess.run(
        [MILLRACE, "run", "job.json"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    steps = read_lines(tmp_path / "runs/job/metrics.jsonl")
    assert len(steps) == 4
    assert max(step["sampler_gap"] for step in steps) < 1e-4
    # The teacher is the student as it began.
    assert steps[0]["teacher_kl_std"] < 1e-4 < 0.01 < steps[-1]["teacher_kl_std"]
    assert (tmp_path / "runs/job/adapter").is_dir() == bool(lora)


@pytest.mark.timeout(1200)
def test_episodes_with_tools_are_sampled_taught_and_evaluated(tmp_path):
    model = str(make_talker(tmp_path / "model", PHRASES[:2], head_dim=32))
    engine = {"engine": "vllm"}
    settings = {
        "model": {"path": model, "weights_dtype": "float32"},
        "algorithm": "mopd",
        "teachers": {"same": {"path": model} | engine},
        "rollout": engine,
        "agents": {"default": {"max_turns": 3, "max_length": 300}},
        "sampling": {"group_size": 3, "max_tokens": 8},
        "train": {"steps": 2, "groups_per_step": 2, "max_staleness": 0, "learning_rate": 0.001},
        "eval": {"holdout": 1},
    }
    (tmp_path / "job.json").write_text(
        json.dumps(settings | {"extends": str(RECIPES / "calculator.yaml")})
    )
    done = subprocess.run(
        [MILLRACE, "run", "job.json"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    steps = read_lines(tmp_path / "runs/job/metrics.jsonl")
    assert max(step["sampler_gap"] for step in steps) < 1e-4
    assert (steps[0]["turns"] > 1, steps[0]["teacher_kl_std"] < 1e-4) == (True, True)
    assert len(read_lines(tmp_path / "runs/job/evals.jsonl")) == 2
