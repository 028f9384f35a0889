"""The client, installed alone, against `millrace up`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import until
from tests.system.conftest import job_file, server  # noqa: F401
from tests.tiny import plain_model

CLIENT = Path(__file__).parents[2] / "clients/python"


@pytest.mark.timeout(600)
def test_the_client_alone_takes_a_job_from_submission_to_a_model(server, job_file, tmp_path):  # noqa: F811
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    scripts = tmp_path / "env/bin"
    subprocess.run([scripts / "pip", "install", "--quiet", CLIENT], check=True)
    env = {name: server.env[name] for name in ("MILLRACE_URL", "MILLRACE_TOKEN")}
    listed = subprocess.run([scripts / "pip", "freeze"], env=env, capture_output=True, text=True)
    assert not any(name in listed.stdout for name in ("torch", "transformers", "numpy", "redis"))

    def run(*arguments):
        command = [scripts / "millrace", *arguments]
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    path = job_file(train={"steps": 10**6}, checkpoint={"every": 2})
    first, again = (run("submit", path, "--key", "once") for _ in range(2))
    assert ("uploaded model.safetensors" in first.stderr, again.stderr) == (True, "")
    assert (job := first.stdout.strip()) == again.stdout.strip()
    until(lambda: "Checkpoints:" in run("status", job).stdout)
    assert "completion" in json.loads(run("samples", job).stdout.splitlines()[0])
    assert "cancelled" in run("cancel", job).stdout
    steps = server.client.job(job).step + 5
    run("resume", job, "--set", f"train.steps={steps}")
    assert f"step {steps}/{steps}" in run("watch", job).stdout
    run("download", job)
    assert plain_model(tmp_path / "model").num_parameters() > 0
    run("delete", job)
    assert run("list").stdout == ""
    assert not list((server.storage / "files").iterdir())
