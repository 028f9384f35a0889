"""`millrace run` and `millrace check`, as commands."""

import json
import os
import signal
import subprocess
import uuid
from contextlib import suppress

import psutil
import pytest

from tests.support import read_lines, until
from tests.system.conftest import MILLRACE, millrace


@pytest.fixture
def env(tmp_path):
    """An environment whose processes and temporary files can be told from all others."""
    (tmp_path / "tmp").mkdir()
    marked = os.environ | {"TMPDIR": str(tmp_path / "tmp"), "MARK": uuid.uuid4().hex}
    yield marked | {"OMP_NUM_THREADS": "1"}
    until(lambda: not [p for p in psutil.process_iter() if has_mark(p, marked["MARK"])], seconds=10)


def has_mark(process, mark):
    with suppress(psutil.Error):
        return process.environ().get("MARK") == mark
    return False


def test_a_run_that_is_killed_moved_and_extended_ends_bit_for_bit_as_an_unbroken_one(
    job_file, tmp_path, env
):
    """With dropped groups, an EMA teacher, a reference and a surrogate that draws numbers."""
    job = job_file(
        model={"weights_dtype": "bfloat16"},
        reward="rewards.py:patchy",
        algorithm={"name": "sdpo", "success_threshold": 0.1, "teacher": "ema"}
        | {"surrogate": "rewards.py:noisy", "kl": {"coef": 0.1}, "dynamic_sampling": True},
        train={"max_staleness": 0, "warmup_steps": 20},
        rollout={"max_samples": 8},
        eval={"data": "rows.jsonl", "every": 3},
        checkpoint={"every": 4},
    )

    def run(*arguments):
        done = millrace("run", *arguments, "--set", "train.steps=40", env=env)
        assert done.returncode == 0, done.stderr
        return done.stdout

    shown = run(job, "--output", tmp_path / "unbroken")
    assert all(text in shown for text in ("step 40/40  reward", "evaluation at step 6", " left"))
    assert shown.endswith(f"The model is in {tmp_path / 'unbroken/model'}\n")
    command = [MILLRACE, "run", job, "--output", tmp_path / "first", "--set", "train.steps=36"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=env) as process:
        until(lambda: list(tmp_path.glob("first/checkpoints/step-*[1-9]?")), seconds=200)
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.Error):
                member.kill()
    assert not (tmp_path / "first/model").exists()
    (tmp_path / "first").rename(tmp_path / "moved")
    for name in ("rows.jsonl", "rewards.py", "job.json"):
        (tmp_path / name).unlink()
    stored = (tmp_path / "moved/job.yaml").read_text()
    (tmp_path / "moved/job.yaml").write_text(stored.replace("\nseed: 0", "\nseed: 1"))
    assert "seed: cannot change" in millrace("run", tmp_path / "moved", env=env).stderr
    (tmp_path / "moved/job.yaml").write_text(stored)
    left = set((tmp_path / "tmp").iterdir())
    run(tmp_path / "moved")
    for name in (
        "model/model.safetensors",
        "groups.jsonl",
        "evals.jsonl",
        "samples.jsonl",
        "job.yaml",
    ):
        assert (tmp_path / "moved" / name).read_bytes() == (
            tmp_path / "unbroken" / name
        ).read_bytes()
    assert set((tmp_path / "tmp").iterdir()) == left


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_no_process_outlives_an_interrupted_run(job_file, tmp_path, env, how):
    command = [MILLRACE, "run", job_file(train={"steps": 10**6}), "--output", tmp_path / "out"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=env
    ) as process:
        next(line for line in process.stdout if line.startswith(b"step"))
        family = psutil.Process(process.pid).children(recursive=True)
        second = millrace(*command[1:], env=env)
        process.send_signal(how)
        errors = process.communicate(timeout=60)[1]
    assert (second.returncode, "another millrace command" in second.stderr) == (2, True)
    assert len(family) >= 5
    until(lambda: not [p for p in family if p.is_running() and p.status() != "zombie"], seconds=10)
    if how == signal.SIGINT:
        assert (process.returncode, b"Traceback" in errors) == (130, False)
        step = read_lines(tmp_path / "out/metrics.jsonl")[-1]["step"]
        assert f"goes on from step {step}.".encode() in errors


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
