"""Users' own rewards, in child processes."""

import logging

import psutil
import pytest

from millrace.errors import Refusal
from millrace.rewards.scorer import Verdict
from tests.support import until

CODE = """
import asyncio, os, signal, time
from dataclasses import dataclass

@dataclass
class Unused:
    value: "int"

def run(completion, row):
    return eval(completion)

async def later(completion, row):
    await asyncio.sleep(float(completion))
    return os.getpid()

def one_argument(completion):
    return 0

def meet(completion, row):
    open(os.path.join(row["at"], completion), "w").close()
    while len(os.listdir(row["at"])) < row["count"]:
        time.sleep(0.05)
    return 1

async def meet_blocking(completion, row):
    return meet(completion, row)

def trl(prompts, completions, completion_ids, level, trainer_state, **kwargs):
    assert prompts == [[{"role": "user", "content": "q"}]] * 2 and trainer_state.global_step == 5
    return [len(c[0]["content"]) * l + i[0] for c, l, i in zip(completions, level, completion_ids)]

def abstains(completions, **kwargs):
    return [None for _ in completions]

def verl(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    return {"score": (solution_str == ground_truth) + bonus, "index": extra_info["index"], "p": "x"}

def short_verl(solution_str, ground_truth):
    return solution_str == ground_truth
"""
FILES = {"mine.py": CODE}


def test_every_form_of_result_is_understood(rewards):
    one = rewards.start("mine.py:run", FILES).one
    assert one("True") == Verdict(1.0)
    assert one("None") == Verdict(None)
    mapping = "{'reward': 0.5, 'feedback': 'close', 'steps': 3, 'label': 'text'}"
    assert one(mapping) == Verdict(0.5, "close", {"steps": 3})
    assert one("row == {'a': 7, 'b': '007'}", {"a": 7, "b": "007"}).reward == 1
    assert one("signal.signal(signal.SIGALRM, print) and 1 or 1").reward == 1
    assert one("asyncio.run(asyncio.sleep(0, 2))").reward == one("1 + 1").reward == 2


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
        ("{'reward': 1, 'feedback': 'a' * 2**26}", "returned over 32 MiB"),
    ],
)
def test_a_failure_is_never_a_score(rewards, expression, error):
    rewards.start("mine.py:run", FILES, rollout={"reward_timeout_score": 0})
    verdict = rewards.one(expression)
    assert (verdict.reward, verdict.mishap) == (None, "error")
    assert error in verdict.error
    assert "millrace" not in verdict.error
    assert rewards.one("1").reward == 1


@pytest.mark.parametrize("score", [None, -1])
def test_more_stuck_rewards_than_places_are_all_stopped_and_replaced(rewards, score):
    limits = {"reward_timeout": 0.5, "reward_concurrency": 2, "reward_timeout_score": score}
    before = set(psutil.Process().children())
    stuck = rewards.start("mine.py:run", FILES, rollout=limits).score(
        "time.sleep(999)", "9**9**9**9", "time.sleep(999)"
    )
    assert {(each.reward, each.mishap) for each in stuck} == {(score, "timeout")}
    assert set(psutil.Process().children()) <= before
    assert rewards.one("1").reward == 1


@pytest.mark.parametrize("name", ["meet", "meet_blocking"])
def test_calls_that_block_overlap(rewards, tmp_path, name):
    (tmp_path / "at").mkdir()
    row = {"at": str(tmp_path / "at"), "count": 12}
    met = rewards.start(f"mine.py:{name}", FILES).score(*map(str, range(12)), row=row)
    assert met == [Verdict(1)] * 12


def test_async_calls_share_a_process_and_a_late_one_harms_no_other(rewards):
    limits = {"reward_timeout": 2, "code_memory_gb": 1e-6}
    late, *rest = rewards.start("mine.py:later", FILES, rollout=limits).score("999", *["0.5"] * 50)
    assert late.mishap == "timeout"
    assert {each.reward for each in rest} == {rewards.one("0").reward} != {None}


def test_functions_for_trl_and_verl_work_unchanged(rewards):
    rewards.start(["mine.py:trl", "mine.py:abstains"], FILES)
    chat = [{"role": "user", "content": "q"}]
    found = rewards.score("a", "bcd", row={"level": 2}, prompt=chat, ids=[[10], [20]], step=5)
    assert [(each.reward, each.extra) for each in found] == [(12, {"trl": 12}), (26, {"trl": 26})]
    rewards.start([{"use": "mine.py:verl", "bonus": 2}, "mine.py:short_verl"])
    row = {"data_source": "s", "reward_model": {"ground_truth": "7"}, "extra_info": {"index": 4}}
    assert rewards.one("7", row) == Verdict(4, None, {"verl": 3, "verl/index": 4, "short_verl": 1})


def test_a_weighted_sum_reports_each_part_and_needs_them_all(rewards):
    parts = [{"use": "exact", "weight": 2}, {"use": "mine.py:run", "name": "own", "weight": -0.5}]
    right, unscored, failed = rewards.start(parts, FILES).score("3", "None", "x", row={"answer": 3})
    assert right == Verdict(0.5, None, {"exact": 1, "own": 3})
    assert (unscored.reward, failed.reward, failed.mishap) == (None, None, "error")


def test_an_annotation_may_name_what_only_a_type_checker_imports(rewards):
    code = "def f(completion: str, row: Row) -> Score:\n    return 1"
    assert rewards.start("r.py:f", {"r.py": code}).one("") == Verdict(1.0)


def test_neighbours_and_included_files_are_each_rewards_own(rewards):
    code = "import near\ndef f(completion, row):\n    return near.VALUE * int(open('n.txt').read())"
    files = {"a/r.py": code, "a/near.py": "VALUE = 1", "a/n.txt": "3"}
    files |= {"b/r.py": f"from . {code}", "b/near/__init__.py": "VALUE = 2", "b/n.txt": "5"}
    parts = [{"use": f"{name}/r.py:f", "name": name} for name in "ab"]
    assert rewards.start(parts, files, include=["a/n.txt", "b/n.txt"]).one("").extra == {
        "a": 3,
        "b": 10,
    }


def test_user_code_sees_only_its_own_secrets_and_cannot_print_them(rewards, monkeypatch, caplog):
    for name in ("MILLRACE_TOKEN", "HF_TOKEN", "MILLRACE_SECRET_OTHER"):
        monkeypatch.setenv(name, "not-for-it")
    caplog.set_level(logging.INFO)
    one = rewards.start("mine.py:run", FILES, {"KEY": "s3cret"}, secrets="KEY").one
    assert one("print('key', os.environ['KEY']) or 'not-for-it' in os.environ.values()").reward == 0
    assert "KeyError: '[KEY]'" in one("{}[os.environ['KEY']]").error
    assert one("{'reward': 1, 'feedback': os.environ['KEY']}").feedback == "[KEY]"
    until(lambda: "user code printed: key [KEY]" in caplog.text)


@pytest.mark.parametrize(
    ("reward", "code", "message"),
    [
        ("mine.py:run", "import nowhere", r"(?s)mine.py:run does not import.*line 1.*'nowhere'"),
        ("mine.py:run", "def run(:", r"(?s)SyntaxError.*mine.py, line 1"),
        ("mine.py:run", "import os; os._exit(4)", "mine.py:run ended its process with status 4"),
        ("mine.py:missing", CODE, "mine.py has no function named 'missing'"),
        ("mine.py:one_argument", CODE, "must take two arguments"),
        ({"use": "mine.py:run", "wieght": 2}, CODE, "unexpected keyword argument 'wieght'"),
        ("no.module:score", "", "No module named 'no'"),
    ],
    ids=range(7),
)
def test_a_reward_that_does_not_import_is_refused(rewards, reward, code, message):
    with pytest.raises(Refusal, match=message) as refusal:
        rewards.start(reward, {"mine.py": code})
    assert "millrace" not in str(refusal.value)
