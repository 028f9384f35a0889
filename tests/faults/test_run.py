"""`millrace run`, killed or interrupted."""

import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

from tests.support import read_lines, until
from tests.system.conftest import MILLRACE, millrace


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
