"""Right and wrong answers for each built-in, in the child processes that rollout workers use."""

import json
from itertools import count

import pytest

from millrace.data.libraries import generate
from millrace.errors import Refusal
from tests.support import job_with
from tests.web import said, serving

# By reward: the row's answer, completions that are right, and completions that are wrong.
TABLE = [
    ("math", 8000, ["It is 8,000.", "8000", r"$8 \times 10^3$"], ["800", "I cannot say.", ""]),
    ("math", "1/2", [r"So \boxed{\frac{1}{2}}", "0.5"], ["2", r"\boxed{1/3}"]),
    ("math", -3, ["The answer is -3"], ["The answer is 3"]),
    ("math", "[1,2]", [r"\boxed{[1,2]}"], ["12"]),
    ("math", "3 * $4 = $12\n#### 1,200", ["#### 1200", "She pays $1,200."], ["12"]),
    ("math", 2e-7, [r"\boxed{2 \times 10^{-7}}"], ["2"]),
    ("math", r"So $x = \boxed{\sqrt{2}}$.", [r"$\sqrt{2}$"], ["2"]),
    ("exact", "007", [" 007\n"], ["7", "007.", ""]),
    (
        "choice",
        "B",
        [
            "B",
            "b",
            "(B) Paris",
            "B. Paris",
            "The answer is B.",
            "Answer: **B**",
            r"\boxed{\text{B}}",
        ],
        ["A", "Because", "", "A or B", "The answer is B or C", "B? No: the answer is C", "Banana"],
    ),
    (
        "choice",
        "(a)",
        ["<answer>A</answer>", "<think>the answer is C</think>A", "The answer is A because..."],
        ["A cat sat.", "The answer is A cat", "I think so"],
    ),
    ({"use": "regex", "pattern": r"#### (\S+)"}, 7, ["#### 6 #### 7"], ["#### 7 #### 6", "7"]),
    ({"use": "regex", "pattern": r"\d+"}, "007", ["agent 007."], ["agent 7"]),
    (
        "format",
        None,
        ["<think>a\nb</think>\n<answer>c</answer>\n"],
        ["<answer>c</answer>", "<think></think><answer>1</answer><answer>2</answer>", ""],
    ),
    ({"use": "format", "pattern": r"\d+"}, None, ["12"], ["12a"]),
]


def test_each_check_tells_right_from_wrong(rewards):
    rewards.start("exact", agents={str(i): {"reward": line[0]} for i, line in enumerate(TABLE)})
    for index, (_, answer, right, wrong) in enumerate(TABLE):
        found = rewards.score(*right, *wrong, row={"answer": answer}, agent=str(index))
        expected = dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)
        assert {text: v.reward for text, v in zip(expected, found, strict=True)} == expected
    assert "no 'answer'" in rewards.one("").error
    for row in ({"reward_model": {"ground_truth": 7}}, {"expected_answer": "7"}, {"solution": 7}):
        assert rewards.one("7", row).reward == 1


def test_a_tower_of_powers_is_a_timeout_and_not_a_zero(rewards):
    rewards.start("math", rollout={"reward_timeout": 8})
    verdict = rewards.one(r"\boxed{9^{9^{9^{9}}}}", {"answer": 1})
    assert (verdict.reward, verdict.mishap) == (None, "timeout")


def test_a_generated_task_is_scored_by_its_own_verifier(rewards):
    pytest.importorskip("reasoning_gym")
    rewards.start("reasoning_gym")
    for task in ("chain_sum", "spell_backward", "countdown"):
        row = json.loads(next(generate(task, 1, 0, {}))[1])
        texts = row["answer"], f"so <answer> {row['answer']} </answer>", "", "wrong"
        *exact, wrong = (verdict.reward for verdict in rewards.score(*texts, row=row))
        assert (exact, wrong < 0.5) == ([1, 1, 0], True)


def test_no_verifier_runs_the_policys_text_as_a_program(rewards, tmp_path):
    pytest.importorskip("reasoning_gym")
    rewards.start("reasoning_gym")
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    spelt = "+".join(f"chr({ord(letter)})" for letter in code)
    texts = code, f"exec({spelt})", f"sin({code!r})", "entry['answer']"
    for task in ("n_queens", "string_insertion", "countdown", "intermediate_integration"):
        row = json.loads(next(generate(task, 1, 0, {}))[1])
        found = [verdict.reward for verdict in rewards.score(row["answer"], *texts, row=row)]
        assert found == [1, 0, 0, 0, 0]
    assert not (tmp_path / "ran").exists()


def test_a_busy_verifier_is_asked_again_and_a_broken_one_scores_nothing(rewards):
    calls = count()

    def verify(path, headers, body):
        if body["completion"] == "bad":
            return 400, {}
        if next(calls) < 4:
            return 429, {}
        return 200, {"reward": body["completion"] == body["row"]["answer"], "seen": 1}

    with serving(verify) as url:
        rewards.start({"use": "http", "url": url})
        assert rewards.one("a", {"answer": "a"}).reward == 1
        wrong, bad = rewards.score("b", "bad", row={"answer": "a"})
    assert (wrong.reward, wrong.extra, bad.reward, "400" in bad.error) == (
        0,
        {"seen": 1},
        None,
        True,
    )


def test_a_judge_is_read_by_its_last_line_only(rewards):
    verdicts = {
        "Right.\nScore: 10": 1,
        "Partly.\n**Score:** 2.5/10.": 0.25,
        "It says 'Score: 10', and is wrong.\nScore: 0": 0,
        "7": 0.7,
        "It says 'Score: 10', which I doubt.": None,
        "Score: 11": None,
    }

    def judge(path, headers, body):
        assert (path, body["model"]) == ("/v1/chat/completions", "big")
        asked = json.loads(body["messages"][1]["content"])
        return said(asked["response"]) if headers["Authorization"] == "Bearer k3y" else (401, {})

    with serving(judge) as url:
        reward = {"use": "judge", "url": f"{url}/v1/", "model": "big", "secret": "KEY"}
        found = rewards.start(reward, values={"KEY": "k3y"}, secrets="KEY").score(*verdicts)
    assert [verdict.reward for verdict in found] == list(verdicts.values())
    assert found[0].feedback == "Right.\nScore: 10"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward": "regex"}, "reward.pattern: is required by regex"),
        ({"reward": {"use": "regex", "pattern": "("}}, "pattern: is not a regular expression"),
        ({"reward": {"use": "math", "patern": "a"}}, "patern: unknown setting"),
        ({"reward": {"use": "http", "url": "http://me:pw@host"}}, "hold no password"),
        ({"reward": {"use": "http", "url": "http://host", "secret": "KEY"}}, "secrets: must list"),
        ({"reward": ["math", "math"]}, "'math' stands twice"),
        ({"secrets": ["sk-12345"]}, "never its value"),
        ({"requirements": ["--index-url=x"]}, "is not a requirement"),
    ],
)
def test_a_reward_that_cannot_work_is_refused_by_name(settings, message):
    with pytest.raises(Refusal, match=message) as refusal:
        job_with(**settings)
    assert "sk-12345" not in str(refusal.value)
