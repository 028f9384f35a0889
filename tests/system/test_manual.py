"""The manual's examples, as they stand but for a tiny model."""

import subprocess
import sys

import pytest

from millrace.study.plan import load_study
from tests.docs.snippets import ROOT, blocks, write_files


@pytest.fixture
def train(server, models, tmp_path):
    for page in ("first-job.md", "teachers.md", "extending.md", "studies.md"):
        write_files(page, tmp_path)
    subprocess.run([sys.executable, "make_rows.py"], cwd=tmp_path, check=True)
    small = [f"model={models()}", "train.steps=2", "eval.holdout=4", "sampling.max_tokens=3"]
    return lambda name, *more: server.train(tmp_path / name, overrides=[*small, *more])


def test_the_first_job_and_the_study_that_builds_on_it(train, tmp_path):
    run = train("job.yaml")
    assert [(line["step"], line["unscored"]) for line in run.evals] == [(0, 0), (2, 0)]
    assert "Evaluation, after" in (run.folder / "report.html").read_text()
    assert len(load_study(tmp_path / "study.yaml").trials) == 9


def test_a_teacher_and_an_objective_of_ones_own(train, models):
    assert train("distil.yaml", f"teachers.general={models(seed=1)}").metrics[0]["teacher_kl"] > 0
    run = train("mine.yaml", "reward={use: format, pattern: '[a-m].*'}")
    assert all(line["grad_norm"] > 0 and "extra/capped" in line for line in run.metrics)


def test_the_clients_example(server, job_file, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("MILLRACE_URL", "MILLRACE_TOKEN"):
        monkeypatch.setenv(name, server.env[name])
    (block,) = blocks(ROOT / "docs/services.md", "python")
    exec(block.replace("recipes/quickstart.yaml", str(job_file())), {})
    assert "step {'step': 10," in capsys.readouterr().out
    assert (tmp_path / "model/model.safetensors").is_file()
