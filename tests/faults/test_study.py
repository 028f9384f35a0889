"""A local study that is stopped part of the way, or extended."""

import json
import re
import signal
import subprocess

from tests.support import read_lines
from tests.system.conftest import MILLRACE, millrace

GATED = """
import os, time

def score(completion, row, gate):
    while row["id"] >= 12 and not os.path.exists(gate):
        time.sleep(0.05)
    return len(set(completion))
"""


def test_a_study_picks_up_in_the_run_that_was_interrupted(job_file, tmp_path):
    """The second arm cannot take its fourth step until the gate opens."""
    (tmp_path / "gated.py").write_text(GATED)
    second = {
        "model": {"path": "arm:first"},
        "reward": {"use": "gated.py:score", "gate": str(gate := tmp_path / "gate")},
        "train": {"steps": 4, "shuffle": False, "max_staleness": 0},
        "rollout": {"reward_timeout": 600},
    }
    study = {"base": job_file(train={"steps": 2}).name, "arms": {"first": {}, "second": second}}
    (tmp_path / "study.json").write_text(json.dumps(study | {"seeds": [0]}))
    arguments = ["study", tmp_path / "study.json", "--output", out := tmp_path / "out"]
    with subprocess.Popen([MILLRACE, *arguments], stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("step 3/4"))
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=120)
    assert process.returncode == 130
    gate.touch()
    done = millrace(*arguments)
    assert (done.returncode, "== first" in done.stdout) == (0, False), done.stderr
    assert "from step 3" in (out / "second/seed-0/logs/learner.log").read_text()
    assert [line["step"] for line in read_lines(out / "second/seed-0/metrics.jsonl")] == [
        1,
        2,
        3,
        4,
    ]
    assert not (out / ".work").exists()


def test_a_run_is_repeated_when_a_new_arm_needs_its_model(job_file, tmp_path):
    def runs_of(arms):
        study = {"base": job_file(train={"steps": 1}).name, "arms": arms, "seeds": [0]}
        (tmp_path / "s.json").write_text(json.dumps(study))
        done = millrace("study", "s.json", "--keep-models", cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return re.findall(r"^== (\w+)", done.stdout, re.MULTILINE)

    arms = {"first": {}, "other": {"algorithm": "rloo"}}
    assert runs_of(arms) == ["first", "other"]
    assert runs_of(arms | {"new": {"model": "arm:first"}}) == ["first", "new"]
    assert (tmp_path / "runs/s/new/seed-0/model/model.safetensors").is_file()
