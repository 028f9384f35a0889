"""The recipes under recipes/agents, on a tiny model that calls tools and writes code by chance."""

import json
from pathlib import Path

import pytest

from tests import tiny

RECIPES = Path(__file__).parents[2] / "recipes/agents"
PHRASES = [
    '<call>{"name": "multiply", "arguments": {"a": 6, "b": 7}}</call>',
    '<call>{"name": "python", "arguments": {"code": "print(6 * 7)"}}</call>',
    "```python\ndef f(n):\n    return n + 1\n```",
    "<think>so</think>",
]
EXACT = ["model.weights_dtype=float32", "train={steps: 2, groups_per_step: 3, max_staleness: 0}"]
EXACT += ["train.learning_rate=1e-3", "sampling={group_size: 4, max_tokens: 30, temperature: 0.8}"]


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    return tiny.make_talker(
        tmp_path_factory.mktemp("talker"), PHRASES, max_position_embeddings=2048
    )


@pytest.fixture
def train(server, talker):
    def run(name, *overrides):
        settings = [f"model={talker}", *EXACT, "keep_samples=all", *overrides]
        done = server.train(RECIPES / f"{name}.yaml", overrides=settings)
        assert max(line["sampler_gap"] for line in done.metrics) < 1e-4
        assert {line["unscored"] for line in done.metrics + done.evals} == {0}
        return done

    return run


def results(run):
    messages = (m for line in run.samples for sequence in line["sequences"] for m in sequence)
    return {message["content"] for message in messages if message["role"] == "tool"}


def taught_by(talker):
    return "algorithm=mopd", f"teachers={{same: {talker}}}"


def test_a_calculator_over_several_turns_with_a_teacher(train, talker, server):
    run = train("calculator", "eval.holdout=4", *taught_by(talker))
    assert "42" in results(run)
    assert run.metrics[0]["teacher_kl_std"] < 1e-4 < run.metrics[1]["teacher_kl_std"]
    for line in run.metrics + run.evals:
        assert line.keys() >= {"turns", "tool_calls", "tool_errors", "tool_seconds", "out_of_turns"}
    assert run.metrics[0]["turns"] > 1
    shown = server.command("samples", run.info.id).stdout.splitlines()
    assert list(map(json.loads, shown)) == run.samples


def test_a_game_with_state(train, tmp_path):
    """With rigged numbers and a model that often says the right one."""
    (tmp_path / "rows.jsonl").write_text('{"prompt": "p", "numbers": [99, 10, 20, 30]}\n' * 8)
    model = tiny.make_talker(tmp_path / "model", [" 99 "] + [" 99" + " " * n for n in range(2, 5)])
    run = train("ladder", f"model.path={model}", f"data={tmp_path}/rows.jsonl", "eval.holdout=2")
    for line in run.samples:
        (messages,) = line["sequences"]
        turns = len(messages) // 2
        assert line["reward"] in (pytest.approx((turns - 1) / 3), 1)
        assert all(
            f"{10 * turn}" in messages[2 * turn - 1]["content"] for turn in range(1, turns + 1)
        )
    assert {len(line["sequences"][0]) // 2 for line in run.samples} == {1, 2, 3}


def test_a_program_that_rewrites_its_history_with_a_teacher(train, talker):
    run = train("program", "eval.holdout=2", *taught_by(talker))
    assert "42" in results(run)
    assert 2 in {len(line["sequences"]) for line in run.samples}
    assert run.metrics[0]["teacher_kl_std"] < 1e-4


def test_a_coding_task_with_failed_tests_as_feedback(train):
    run = train("coding", "train.shuffle=false", "sampling.group_size=8")
    assert "42\n" in results(run)
    assert {line["reward"] for line in run.samples} == {0, 1}
    for line in run.metrics:
        assert (line["with_teacher"] > 0.8, line["teacher_kl_std"] > 0) == (True, True)
