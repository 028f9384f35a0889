import json
import logging

import psutil
import pytest

from millrace.errors import Refusal
from millrace.rewards.pool import RewardPool, Verdict
from tests.support import until

CODE = """
import os, time
from dataclasses import dataclass

@dataclass
class Unused:
    value: "int"

def run(completion, row):
    return eval(completion)

async def later(completion, row):
    return len(completion)

def one_argument(completion):
    return 0
"""


@pytest.fixture
def pool(tmp_path):
    def make(*references, code=CODE, timeout=30):
        (tmp_path / "stored").write_text(code)
        return RewardPool(references, {"mine.py": tmp_path / "stored"}, 2, timeout)

    return make


def run(pool, expression, row="{}"):
    return pool.score("mine.py:run", expression, row).result(60)


def test_every_form_of_result_is_understood(pool):
    with pool("mine.py:run", "mine.py:later") as rewards:
        assert run(rewards, "True") == Verdict(1.0)
        assert run(rewards, "None") == Verdict(None)
        mapping = "{'reward': 0.5, 'feedback': 'close', 'steps': 3, 'label': 'text'}"
        assert run(rewards, mapping) == Verdict(0.5, "close", {"steps": 3})
        assert run(rewards, "row == {'a': 7, 'b': '007'}", '{"a": 7, "b": "007"}').reward == 1
        assert rewards.score("mine.py:later", "abc", "{}").result(60).reward == 3


@pytest.mark.parametrize(
    ("expression", "error"),
    [
        ("1 / 0", 'File "mine.py", line 10, in run'),
        ("float('nan')", "nan, which is not a finite number"),
        ("float('inf')", "not a finite number"),
        ("'1'", "'1', which is not a finite number"),
        ("{'score': 1}", "without 'reward'"),
        ("exit(3)", "SystemExit"),
        ("os._exit(3)", "ended its process with status 3"),
    ],
)
def test_a_failure_is_never_a_score(pool, expression, error):
    with pool("mine.py:run") as rewards:
        verdict = run(rewards, expression)
        assert verdict.reward is None
        assert error in verdict.error
        assert "millrace" not in verdict.error
        assert run(rewards, "1").reward == 1


def test_more_stuck_rewards_than_processes_are_all_stopped_and_replaced(pool):
    before = set(psutil.Process().children())
    with pool("mine.py:run", timeout=0.5) as rewards:
        stuck = [rewards.score("mine.py:run", "time.sleep(999)", "{}") for _ in range(3)]
        assert all("within 0.5 s" in each.result(60).error for each in stuck)
        assert run(rewards, "1").reward == 1
        rewards.score("mine.py:run", "time.sleep(999)", "{}")
    assert set(psutil.Process().children()) == before


def test_user_code_sees_no_secrets_and_its_output_is_logged(pool, monkeypatch, caplog):
    monkeypatch.setenv("MILLRACE_TOKEN", "secret")
    monkeypatch.setenv("HF_TOKEN", "secret")
    caplog.set_level(logging.INFO)
    with pool("mine.py:run") as rewards:
        assert run(rewards, "print('hello') or 'secret' in os.environ.values()").reward == 0
        until(lambda: "reward output: hello" in caplog.text)


@pytest.mark.parametrize(
    ("reference", "code", "message"),
    [
        ("mine.py:run", "import nowhere", r"(?s)mine.py:run does not import.*line 1.*'nowhere'"),
        ("mine.py:run", "def run(:", r"(?s)SyntaxError.*mine.py, line 1"),
        ("mine.py:missing", CODE, "mine.py has no function named 'missing'"),
        ("mine.py:one_argument", CODE, "must take two arguments"),
        ("no.module:score", "", "No module named 'no'"),
    ],
    ids=range(5),
)
def test_a_reward_that_does_not_import_is_refused(pool, reference, code, message):
    with pytest.raises(Refusal, match=message) as refusal, pool(reference, code=code):
        pass
    assert "millrace" not in str(refusal.value)


def test_the_built_in_rewards_tell_right_from_wrong(pool):
    table = [
        ("math", "It is 8,000.", 8000, 1),
        ("math", r"So \boxed{\frac{1}{2}}", "1/2", 1),
        ("math", "The answer is -3", 3, 0),
        ("math", "12", "[1,2]", 0),
        ("math", "I cannot say.", 4, 0),
        ("exact", " 007\n", "007", 1),
        ("exact", "7", "007", 0),
    ]
    with pool("math", "exact") as rewards:
        for name, completion, answer, expected in table:
            verdict = rewards.score(name, completion, json.dumps({"answer": answer})).result(60)
            assert verdict == Verdict(expected), completion
        assert "no 'answer'" in rewards.score("exact", "", "{}").result(60).error
