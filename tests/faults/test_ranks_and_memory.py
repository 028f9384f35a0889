"""Several learner ranks, pools and memory budgets, through `millrace run`."""

import os

import pytest
import torch
from safetensors.torch import load_file

from tests.support import read_lines
from tests.system.conftest import millrace


@pytest.fixture
def run(tmp_path):
    def command(job, name, *options, memory=""):
        env = os.environ | {"OMP_NUM_THREADS": "1", "MILLRACE_DEVICE_MEMORY_GB": str(memory)}
        return millrace("run", job, "--output", tmp_path / name, *options, env=env)

    return command


def test_a_job_begun_on_two_ranks_and_ended_on_one_equals_a_job_on_one(run, job_file, tmp_path):
    job = job_file(algorithm="reinforce_pp", train={"max_staleness": 0, "adam_eps": 1e-3})
    assert run(job, "one").returncode == 0
    first = run(job, "mixed", "--learner-ranks", 2, "--set", "train.steps=3")
    assert first.returncode == 0, first.stderr
    assert run(job, "mixed").returncode == 0
    weights = [load_file(tmp_path / name / "model/model.safetensors") for name in ("one", "mixed")]
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)


def test_a_users_fault_on_any_rank_fails_the_job_with_its_cause(run, job_file):
    failed = run(job_file(algorithm={"surrogate": "rewards.py:empty"}), "out", "--learner-ranks", 2)
    assert failed.returncode == 1
    assert "failed: rewards.py:empty must return a tensor" in failed.stderr


def test_several_ranks_out_of_memory_start_again_with_half_the_packs(
    run, job_file, tmp_path, monkeypatch
):
    monkeypatch.setenv("MARK", str(tmp_path / "mark"))
    job = job_file(algorithm={"surrogate": "rewards.py:hungry"}, train={"pack_tokens": 100})
    done = run(job, "out", "--learner-ranks", 2)
    assert done.returncode == 0, done.stderr
    assert "packs now have 50 tokens" in (tmp_path / "out/logs/learner.log").read_text()
    assert sorted(line["row"] for line in read_lines(tmp_path / "out/groups.jsonl")) == [*range(16)]


def test_services_that_do_not_fit_together_take_turns(run, job_file, models, tmp_path):
    """Each service is estimated at 2.5 GiB, nearly all of it fixed."""
    teachers = {"a": {"path": models("qwen3_moe"), "pool": "own", "dtype": "bfloat16"}}
    job = job_file(algorithm="mopd", teachers=teachers, model={"lora": {"rank": 4}})
    done = run(job, "out", memory=5)
    assert done.returncode == 0, done.stderr
    assert len(read_lines(tmp_path / "out/metrics.jsonl")) == 4
    assert (tmp_path / "out/logs/learner.log").read_text().count(", by turns") == 3
    assert (tmp_path / "out/adapter/adapter_model.safetensors").is_file()


def test_a_job_that_cannot_fit_is_refused_before_anything_loads(run, job_file, tmp_path):
    refused = run(job_file(), "out", memory=2)
    assert refused.returncode == 2
    assert "the learner needs about 2.5 GiB" in refused.stderr
    assert "loading the model\n" not in refused.stdout
