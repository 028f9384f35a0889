"""The recipes under recipes/own, as they stand but for a tiny model."""

import json
from importlib.util import find_spec
from itertools import count
from pathlib import Path

import pytest

from tests.web import said, serving

RECIPES = Path(__file__).parents[2] / "recipes/own"


@pytest.fixture
def train(server, models):
    def run(name, *overrides, state="done"):
        small = [f"model={models()}", "train.steps=3", "sampling={group_size: 4, max_tokens: 3}"]
        return server.train(RECIPES / f"{name}.yaml", state, [*small, *overrides])

    return run


def test_verl_rows_with_their_reward(train):
    run = train("verl")
    assert {(line["source"], line["agent"]) for line in run.groups} == {("verl.parquet", "sums")}
    assert all(0 < line["extra/answered"] < 1 for line in run.metrics + run.evals)
    assert [line["rows"] for line in run.evals] == [16, 16]


def test_a_sum_of_trl_rewards_on_a_spreadsheet(train):
    run = train("trl", "sampling.max_tokens=20", "keep_samples=all")
    for line in run.metrics:
        assert line["reward"] == pytest.approx(line["extra/correct"] + 0.1 * line["extra/brief"])
        assert (line["unscored"], line["extra/brief"] > 0) == (0, True)
    assert len(run.samples) == 3 * 8 * 4
    row = run.samples[0]["row"]
    assert run.samples[0]["prompt"] == f"What is {2 + row // 8} + {2 + row % 8}?"


def test_nemo_gym_rows_reach_their_teachers(train, models):
    teachers = {"sums_agent": str(models()), "larger_agent": str(models(seed=1))}
    run = train("nemo-gym", f"teachers={json.dumps(teachers)}", "train.learning_rate=0")
    assert {(line["agent"], line["teacher"]) for line in run.groups} == {(n, n) for n in teachers}
    first = run.metrics[0]
    assert (
        first["teacher/larger_agent/teacher_kl"] > 0.1 > abs(first["teacher/sums_agent/teacher_kl"])
    )
    assert first["unscored"] == 0


def test_reasoning_gym_tasks_are_mixed_by_weight_and_scored(train):
    pytest.importorskip("reasoning_gym")
    run = train("reasoning-gym")
    assert [line["agent"] for line in run.groups].count("sums") == 16
    assert all(line["unscored"] == 0 for line in run.metrics)
    assert run.evals[0].keys() >= {"pass@4", "agent/bits/pass@2", "agent/sums/reward"}


def test_a_judge_that_is_often_busy(train):
    calls = count()

    def judge(path, headers, body):
        if headers["Authorization"] != "Bearer the-judges-key":
            return 401, {}
        response = json.loads(body["messages"][1]["content"])["response"]
        return said(f"Score: {len(response)}") if next(calls) % 3 else (429, {})

    with serving(judge) as url:
        run = train("judge", f"reward.url={url}/v1")
        refused = train("judge", "secrets=[JUDGE_KEY, OTHER]", f"reward.url={url}", state="refused")
    assert all(line["reward"] == len(line["completion"]) / 10 for line in run.samples)
    assert all(line["unscored"] == 0 for line in run.metrics)
    files = [path for path in run.folder.rglob("*") if path.is_file()]
    assert not any(b"the-judges-key" in path.read_bytes() for path in files)
    assert "have no MILLRACE_SECRET_OTHER" in refused.info.error


def test_a_reward_that_needs_a_package_gets_it_once_and_the_worker_does_not(train, server):
    runs = [train("requirements"), train("requirements")]
    assert [server.client.logs(run.info.id).count("installing roman") for run in runs] == [1, 0]
    assert all(line["unscored"] == 0 for line in runs[1].metrics)
    assert find_spec("roman") is None
    assert (
        "No module named 'roman'"
        in train("requirements", "requirements=[]", state="refused").info.error
    )
