"""`millrace run` and `millrace check`, as commands."""

import json

import pytest

from tests.system.conftest import millrace


def lose_data(folder):
    (folder / "rows.jsonl").unlink()


def break_row(folder):
    (folder / "rows.jsonl").write_text('{"prompt": "a"}\n{"prompt": "cut')


def break_reward(folder):
    (folder / "rewards.py").write_text("import nowhere")


def lose_model(folder):
    (folder / "job.json").write_text('{"extends": "base.json", "model": "no-one/no-model"}')


@pytest.mark.parametrize("command", ["run", "check"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lose_data, "names rows.jsonl, but there is no file"),
        (break_row, "rows.jsonl, line 2: not JSON"),
        (break_reward, "No module named 'nowhere'"),
        (lose_model, "model no-one/no-model is not a folder, and the hub does not give it"),
    ],
)
def test_a_mistake_gets_its_cause_and_no_traceback_of_ours(
    job_file, tmp_path, env, command, damage, cause
):
    job = job_file()
    damage(tmp_path)
    refused = millrace(command, job, cwd=tmp_path, env=env | {"HF_HUB_OFFLINE": "1"})
    assert refused.returncode == 2
    assert cause in refused.stderr
    assert "Traceback" not in refused.stderr
    assert "services/millrace" not in refused.stderr


def test_a_failed_job_exits_with_1(job_file, tmp_path, env):
    failed = millrace("run", job_file(reward="rewards.py:broken"), cwd=tmp_path, env=env)
    assert failed.returncode == 1
    assert "KeyError: 'missing'" in failed.stderr
    assert "KeyError: 'missing'" in (tmp_path / "runs/job/logs/rollout.log").read_text()


def test_a_folder_that_holds_something_else_is_left_alone(job_file, tmp_path):
    job = job_file()
    before = sorted(tmp_path.iterdir())
    refused = millrace("run", job, "--output", tmp_path)
    assert (refused.returncode, "holds something other than a job" in refused.stderr) == (2, True)
    assert sorted(tmp_path.iterdir()) == before


def test_check_counts_the_rows_and_shows_the_prompts(job_file):
    found = json.loads(millrace("check", job_file(rows=7), "--json").stdout)
    assert (found["rows"], found["prompts"][0]) == (7, "<begin>u:say 0<turn>a:")
    assert [trial["reward"] for trial in found["trials"]] == [0.5] * 3
    refused = millrace("check", job_file(reward="rewards.py:broken"))
    assert (refused.returncode, "KeyError: 'missing'" in refused.stderr) == (2, True)
