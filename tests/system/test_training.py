"""Whole jobs through the real services, Redis and gRPC."""

import json
import statistics
import time
from collections import Counter

import numpy as np
import pytest

from millrace.job.algorithms import PRESETS
from millrace_client import Refused, load_job
from tests.support import serving, until
from tests.tiny import ARCHITECTURES, make_model, plain_model

EVERY_ALGORITHM = {
    *("step", "seconds", "reward", "loss", "grad_norm", "learning_rate", "entropy", "tokens"),
    *("staleness", "sampler_gap", "sampler_kl", "length", "truncated", "flat_groups"),
    *("with_teacher", "extra/letters", "agent/default/reward"),
}


@pytest.mark.parametrize("staleness", [0, 1, 4])
def test_each_row_is_trained_once_an_epoch_and_nothing_is_too_stale(server, job_file, staleness):
    run = server.train(job_file(rows=17, train={"epochs": 2, "max_staleness": staleness}))
    seen = Counter(
        (line["source"], line["row"], line["epoch"], line["fate"]) for line in run.groups
    )
    assert seen == {
        ("rows.jsonl", row, epoch, "trained"): 1 for row in range(17) for epoch in (0, 1)
    }
    ages = [line["step"] - 1 - line["versions"][0] for line in run.groups]
    assert min(ages) == 0
    assert min(staleness, 1) <= max(ages) <= staleness
    assert [line["step"] for line in run.metrics] == list(range(1, 10))


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_sampler_and_learner_agree_through_every_update(server, job_file, temperature):
    train = {"steps": 4, "max_staleness": 0, "learning_rate": 0.02}
    run = server.train(job_file(sampling={"temperature": temperature}, train=train))
    assert max(line["sampler_gap"] for line in run.metrics) < 1e-4
    assert min(line["delta_bytes"] for line in run.metrics) > 10_000


@pytest.mark.parametrize("name", [name for name in PRESETS if name not in ("mopd", "sdpo")])
def test_each_reward_preset_learns_by_its_name_alone(server, job_file, name):
    evaluation = {"data": "rows.jsonl", "samples": 4}
    run = server.train(job_file(algorithm=name, train={"steps": 16}, eval=evaluation))
    before, after = run.evals
    assert after["reward"] > before["reward"] + 0.1
    for line in run.metrics:
        assert line.keys() >= EVERY_ALGORITHM | {"gate" if name == "sapo" else "clip_fraction"}
        assert ("reference_kl" in line) == name.startswith("reinforce_pp")


@pytest.mark.parametrize(
    "settings",
    [{}, {"form": "paper"}, {"teacher": "frozen", "demonstration": "never", "feedback": "always"}],
    ids=["hybrid", "paper", "feedback"],
)
def test_sdpo_trains_asynchronously_in_each_form(server, job_file, settings):
    threshold = {} if "feedback" in settings else {"success_threshold": 0.1}
    algorithm = {"name": "sdpo"} | threshold | settings
    run = server.train(job_file(algorithm=algorithm, train={"steps": 4, "minibatches": 2}))
    assert max(line["staleness"] for line in run.metrics) > 0
    for line in run.metrics:
        assert line.keys() >= EVERY_ALGORITHM
        assert line["with_teacher"] == 1 if settings else 0 < line["with_teacher"] < 1
        assert abs(line["teacher_kl"]) > 1e-3
        assert line["grad_norm"] > 0


def test_distillation_with_no_reward_halves_the_kl(server, job_file, models):
    teachers = {"only": models("qwen2", seed=1, initializer_range=0.05)}
    train = {"steps": 30, "groups_per_step": 8, "learning_rate": 0.01}
    run = server.train(job_file(algorithm="mopd", reward=None, teachers=teachers, train=train))
    gaps = [line["teacher_kl"] for line in run.metrics]
    assert statistics.fmean(gaps[-3:]) < statistics.fmean(gaps[:2]) / 2
    assert {line["teacher"] for line in run.groups} == {"only"}
    assert run.metrics[0]["reward"] is None


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_each_group_is_scored_by_its_own_teacher(server, job_file, models, temperature):
    """The teacher that equals the student gives no signal, and the other does."""
    path = job_file(
        agents_of_rows=("same", "other", "alias", "stray"),
        algorithm="mopd",
        teachers={
            "same": models(),
            "other": models(seed=1),
            "alias": models(),
            "idle": models(seed=2),
        },
        default_teacher="other",
        sampling={"temperature": temperature},
        train={"learning_rate": 0, "shuffle": False},
    )
    run = server.train(path)
    routes = {(line["agent"], line["teacher"]) for line in run.groups}
    assert routes == {("same", "same"), ("other", "other"), ("alias", "alias"), ("stray", "other")}
    for line in run.metrics:
        assert abs(line["teacher/same/teacher_kl"]) + abs(line["teacher/alias/teacher_kl"]) < 1e-4
        assert min(line["agent/other/teacher_kl"], line["agent/stray/teacher_kl"]) > 0.1
        assert (line["teacher_aliases"], line["teacher_checkpoints"]) == (3, 2)
    hosted = [worker["models"] for worker in server.client.workers() if worker["role"] == "teacher"]
    assert sorted(map(len, hosted)) == [1, 1]


def test_a_teacher_equal_to_the_student_gives_no_gradient(server, job_file, models):
    settings = {
        "algorithm": "mopd",
        "teachers": {"same": models()},
        "sampling": {"temperature": 0.7},
    }
    (line,) = server.train(job_file(**settings, train={"steps": 1})).metrics
    assert line["grad_norm"] < 1e-4


def test_agents_have_their_own_algorithms_and_functions(server, job_file, models):
    agents = {
        "code": {"algorithm": {"name": "mopd", "outcome_weight": 0.5}},
        "own": {"algorithm": {"name": "grpo", "estimator": "rewards.py:ranks"}},
    }
    path = job_file(
        agents_of_rows=("math", "code", "own", "math"),
        algorithm="sapo",
        agents=agents,
        teachers={"coder": models(seed=1)},
        train={"shuffle": False},
    )
    run = server.train(path)
    assert {(g["agent"], g["teacher"]) for g in run.groups} == {
        ("math", None),
        ("code", "coder"),
        ("own", None),
    }
    for line in run.metrics:
        assert line.keys() >= {
            "agent/math/gate",
            "agent/code/teacher_kl",
            "agent/own/clip_fraction",
        }
        assert not line.keys() & {"agent/code/gate", "agent/math/teacher_kl"}
        assert line["with_teacher"] == 0.25


def test_dropped_groups_are_replaced_logged_and_still_counted_in_the_reward(server, job_file):
    train = {"shuffle": False, "max_staleness": 0}
    run = server.train(job_file(reward="rewards.py:patchy", algorithm="dapo", train=train))
    fates = {line["row"]: line["fate"] for line in run.groups}
    assert (len(run.groups), fates[3], fates[5]) == (16, "failed", "filtered")
    assert run.groups[3]["rewards"] == [None] * 4
    for line in run.metrics:
        groups = [group for group in run.groups if group["step"] == line["step"]]
        rewards = [r for group in groups for r in group["rewards"] if r is not None]
        assert line["reward"] == pytest.approx(np.mean(rewards))
        assert line == run.metrics[-1] or sum(g["fate"] == "trained" for g in groups) == 4
    logs = server.client.logs(run.info.id)
    assert "ZeroDivisionError" in logs
    assert "user code printed: scoring 3" in logs


def test_a_reward_that_always_fails_stops_the_job_with_its_traceback(server, job_file):
    run = server.train(job_file(reward="rewards.py:broken", train={"steps": 50}), "failed")
    assert 'File "rewards.py", line 11, in broken' in run.info.error
    assert "KeyError: 'missing'" in run.info.error


def test_a_teacher_that_does_not_load_is_refused_before_anything_is_generated(
    server, job_file, tmp_path
):
    (make_model(tmp_path / "teacher") / "model.safetensors").write_bytes(b"torn")
    path = job_file(algorithm="mopd", teachers={"torn": tmp_path / "teacher"}, eval="rows.jsonl")
    run = server.train(path, "refused")
    assert run.info.error.startswith("teachers: model ./teacher does not load")
    assert run.evals == run.groups == []


def test_an_evaluation_sees_one_version_whatever_training_is_doing(server, job_file):
    """The same weights and seeds give the same evaluation, with or without prompts in flight."""
    evaluation = {"data": "rows.jsonl", "every": 2, "samples": 4, "temperature": 0.5}
    run = server.train(job_file(train={"steps": 5, "max_staleness": 2}, eval=evaluation))
    assert [(line["step"], line["rows"]) for line in run.evals] == [
        (0, 16),
        (2, 16),
        (4, 16),
        (5, 16),
    ]
    model = {"path": run.folder / "model"}
    again = server.train(job_file(model=model, train={"steps": 1}, eval=evaluation))
    assert again.evals[0] == pytest.approx(run.evals[-1] | {"step": 0})
    assert run.evals[0]["reward"] != run.evals[-1]["reward"]


def test_a_slow_teacher_does_not_change_the_mix_of_agents(server, job_file, models):
    path = job_file(
        agents_of_rows=("a", "b"),
        algorithm="mopd",
        teachers={"a": models(seed=1), "b": models(seed=2)},
        train={"steps": 30, "shuffle": False, "max_staleness": 4},
    )
    job_id = server.client.submit(load_job(path)).id
    until(lambda: server.client.job(job_id).step)
    slow = serving("teacher")
    slow.suspend()
    time.sleep(2)
    slow.resume()
    run = server.finish(job_id)
    assert max(line["seconds"] for line in run.metrics) > 1
    trained = Counter((g["step"], g["teacher"]) for g in run.groups if g["fate"] == "trained")
    assert trained == {(step, teacher): 2 for step in range(1, 31) for teacher in "ab"}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_each_architecture_is_sampled_as_it_is_trained_and_exports(server, job_file, models, kind):
    folder = models(kind, template=None) if kind == "gpt2" else models(kind)
    train = {"steps": 3, "max_staleness": 0, "learning_rate": 0.02}
    run = server.train(job_file(model={"path": folder}, train=train))
    assert max(line["sampler_gap"] for line in run.metrics) < 1e-4
    before, after = (
        plain_model(each).get_input_embeddings().weight for each in (folder, run.folder / "model")
    )
    assert not after.equal(before)


def test_a_models_own_code_runs_only_when_the_job_asks(server, job_file, tmp_path):
    folder, mark = make_model(tmp_path / "custom"), tmp_path / "ran"
    (folder / "custom.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"open({str(mark)!r}, 'w').close()\n"
        "class Config(LlamaConfig):\n    model_type = 'custom'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "custom"}
    config["auto_map"] = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(Refused, match="set trust_remote_code"):
        server.client.submit(load_job(job_file(model={"path": folder})))
    assert not mark.exists()
    run = server.train(
        job_file(model={"path": folder, "trust_remote_code": True}, train={"steps": 1})
    )
    assert mark.exists()
    assert (run.folder / "model/custom.py").is_file()
