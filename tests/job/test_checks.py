import json

import pytest

from millrace.errors import Refusal
from millrace.job.checks import check_job
from tests import tiny
from tests.support import inputs_of, job_with, write_lines


@pytest.fixture
def check(models, tmp_path):
    def run(rows=({"prompt": "hi"},), **settings):
        job = job_with(**{"model": str(models()), "sampling": {"max_tokens": 8}} | settings)
        write_lines(tmp_path / "rows.jsonl", rows)
        return check_job(job, inputs_of(tmp_path, "rows.jsonl"), {})

    return run


def teachers(**folders):
    return {"algorithm": "mopd", "teachers": {name: str(path) for name, path in folders.items()}}


def test_findings_count_rows_agents_and_steps(check):
    rows = [{"prompt": "hi", "agent": "a"}] * 9 + [{"prompt": "longer"}] * 8
    found = check(rows, train={"epochs": 2})
    assert (found.rows, found.agents, found.sizes.steps) == (17, {"a": 9, "default": 8}, 5)
    assert (found.prompts[0], found.sizes.longest_prompt) == ("<begin>u:hi<turn>a:", 12)


def test_a_prompt_that_fills_the_context_after_templating_is_refused(check):
    assert check([{"prompt": "a" * 505}]).sizes.longest_prompt == 511
    with pytest.raises(Refusal, match=r"rows.jsonl, line 2: field 'prompt' has 512 tokens"):
        check([{"prompt": "a"}, {"prompt": "a" * 506}])


def test_a_misspelt_agent_is_refused_unless_there_is_a_default_teacher(check, models):
    rows, two = [{"prompt": "hi", "agent": "mth"}], teachers(math=models(), code=models(seed=1))
    with pytest.raises(Refusal, match=r"rows.jsonl, line 1: agent 'mth' has no teacher"):
        check(rows, **two)
    assert check(rows, **two, default_teacher="code").rows == 1
    with pytest.raises(Refusal, match="strict is on"):
        check(rows, **two, default_teacher="code", strict=True)


def test_a_teacher_must_share_the_tokenizer_but_not_its_padding(check, models):
    assert check(**teachers(padded=models("qwen3"))).notes == []
    with pytest.raises(Refusal, match=r"teachers.other: .* token 3, 'a', is 45 for"):
        check(**teachers(other=models(characters=tiny.CHARACTERS[::-1])))


def test_other_stop_ids_and_templates_are_reported(check, tmp_path):
    folder = tiny.make_model(tmp_path / "chat", template="{{ messages[0].content }}")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 2]}))
    stops, template = check(**teachers(chat=folder)).notes
    assert "stops at ids [0, 2] and the student at [0]" in stops
    assert "another chat template" in template


def test_a_teacher_must_have_room_for_the_longest_sample(check, models):
    with pytest.raises(Refusal, match=r"teachers.short: reads at most 15 tokens, .* can have 16"):
        check(**teachers(short=models(max_position_embeddings=15)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward": None}, "reward: training needs one for agent 'default'"),
        ({"agents": {"ghost": {"reward": "math"}}}, "agents.ghost: has no effect"),
        ({"reward": "mine.py:score"}, "files that were not sent with it: mine.py"),
        ({"model": "/no/such/folder"}, "model /no/such/folder is not a folder"),
    ],
)
def test_what_only_the_data_or_model_shows_is_refused(check, settings, message):
    with pytest.raises(Refusal, match=message):
        check(**settings)


def test_distillation_needs_a_reward_only_to_evaluate(check, models):
    settings = teachers(only=models()) | {"reward": None}
    assert check(**settings).rows == 1
    with pytest.raises(Refusal, match="reward: evaluation needs one"):
        check(**settings, eval="rows.jsonl")
