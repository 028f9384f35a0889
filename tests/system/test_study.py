"""`millrace study`, and the reports that jobs leave."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from millrace.launch.cli import app
from millrace_client import load_job
from tests.support import read_lines, until


@pytest.fixture
def command(server, tmp_path, monkeypatch):
    """In this process, which saves starting one."""
    monkeypatch.chdir(tmp_path)
    env = {name: server.env[name] for name in ("MILLRACE_URL", "MILLRACE_TOKEN")}
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), env=env)


@pytest.fixture
def study_file(job_file, tmp_path):
    def write(arms, seeds=(0,), steps=2):
        study = {"base": job_file(train={"steps": steps}).name, "arms": arms, "seeds": seeds}
        (tmp_path / "trial.json").write_text(json.dumps(study))
        return tmp_path / "trial.json"

    return write


def study_jobs(server):
    return [job for job in server.client.jobs() if job.id.startswith("study-")]


def test_a_study_on_a_server_hands_models_on_and_leaves_only_records(
    server, command, study_file, tmp_path
):
    """A student that starts as its own teacher has no gap to it; one of another seed would."""
    own = {"model": {"path": "arm:expert"}, "algorithm": "mopd", "teachers": {"t": "arm:expert"}}
    path = study_file({"expert": {"train": {"learning_rate": 0.05}}, "pupil": own}, (1, 2))
    done, out = command("study", path, "--server"), tmp_path / "runs/trial"
    assert done.exit_code == 0, done.output
    for seed in (1, 2):
        assert abs(read_lines(out / f"pupil/seed-{seed}/metrics.jsonl")[0]["teacher_kl"]) < 1e-4
    assert (study_jobs(server), list(out.rglob("*.safetensors"))) == ([], [])
    table = (out / "table.md").read_text()
    assert "over 2 seeds" in table
    assert "that of pupil leaves out the training of arm:expert" in table
    assert "==" not in command("study", path, "--server").stdout
    changed = command("study", path, "--server", "--set", "sampling.max_tokens=5")
    assert (changed.exit_code, "expert/seed-1 was run with other" in changed.stderr) == (2, True)
    kept = shutil.copytree(out, tmp_path / "kept", ignore=shutil.ignore_patterns("logs", "*.html"))
    assert command("compare", kept).exit_code == 0
    assert (tmp_path / "report.html").read_text() == (out / "report.html").read_text()


def test_no_arm_runs_unless_all_are_valid(server, command, study_file, tmp_path):
    done = command("study", study_file({"a": {}, "b": {"agents": {"x": {}}}}), "--server")
    assert (done.exit_code, "arm b: agents.x: has no effect" in done.stderr) == (2, True)
    assert (study_jobs(server), (tmp_path / "runs").exists()) == ([], False)


def test_a_failed_run_is_reported_and_the_study_goes_on(server, command, study_file, tmp_path):
    arms = {"bad": {"reward": "rewards.py:broken"}, "next": {"model": "arm:bad"}}
    arms["flat"] = {"reward": {"use": "format"}, "algorithm": "sdpo"}
    done, out = command("study", study_file(arms), "--server"), tmp_path / "runs/trial"
    assert (done.exit_code, study_jobs(server)) == (1, [])
    assert "failed: bad/seed-0, next/seed-0." in done.stderr
    assert "warning: in the last 2 steps, no sample succeeded" in done.stderr
    assert "no success to learn from" in (out / "flat/seed-0/logs/learner.log").read_text()
    assert "KeyError" in (out / "bad/seed-0/report.html").read_text()
    said = ("have no record: next/seed-0", "bad (seed 0) failed", "no success to learn from")
    assert [text for text in said if text not in (out / "report.html").read_text()] == []


def test_a_running_job_has_a_report_and_a_cancelled_one_leaves_it(
    server, command, job_file, tmp_path
):
    job = server.client.submit(load_job(job_file(train={"steps": 10**6}))).id
    until(lambda: server.client.job(job).step)
    fetched = command("report", job)
    server.client.cancel(job)
    assert (fetched.exit_code, "is running" in (tmp_path / "report.html").read_text()) == (0, True)
    until((left := server.storage / "jobs" / job / "report.html").exists)
    assert all(text in left.read_text() for text in ("was cancelled", "torch 2.", "say "))
