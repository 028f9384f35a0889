import json

import pytest

from millrace_client import Refused, load_job
from millrace_client.terminal import plain

JOB = "model: org/model\ndata: rows.jsonl\ntrain: {learning_rate: 1e-6}\n"
SETTINGS = {"model": "org/model", "data": "rows.jsonl", "train": {"learning_rate": 1e-6}}


@pytest.fixture
def folder(tmp_path):
    for name in ("rows.jsonl", "base/rows.jsonl", "base/reward.py", "base/student/config.json"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


@pytest.mark.parametrize(
    "content",
    [
        JOB.encode(),
        JOB.replace("\n", "\r\n").encode("utf-8-sig"),
        JOB.encode("utf-16"),
        json.dumps(SETTINGS, indent="\t").encode(),
    ],
    ids=["clean", "bom-crlf", "utf-16", "json"],
)
def test_a_job_reads_the_same_however_it_was_saved(folder, content):
    (folder / "job.yaml").write_bytes(content)
    assert load_job(folder / "job.yaml").settings == SETTINGS | {"name": "job"}


def test_layers_merge_deeply_and_paths_follow_the_file_that_names_them(folder, monkeypatch):
    (folder / "base/base.yaml").write_text(
        "model: student\ndata: [rows.jsonl]\nreward: reward.py:score\nalgorithm: sapo\n"
        "train: {steps: 5, learning_rate: 1}\nteachers: {a: ./student, b: org/big}"
    )
    (folder / "job.yaml").write_text("extends: base/base.yaml\ntrain: {steps: 9}\neval: rows.jsonl")
    monkeypatch.chdir(folder / "base")
    overrides = ["algorithm.tau_neg=2", "eval.every=3", "agents.x.reward=reward.py:other"]
    job = load_job("../job.yaml", [*overrides, "model.weights_dtype=float32"])
    assert job.settings == {
        "name": "job",
        "model": {"path": str(folder / "base/student"), "weights_dtype": "float32"},
        "teachers": {"a": str(folder / "base/student"), "b": "org/big"},
        "data": ["base/rows.jsonl"],
        "reward": "base/reward.py:score",
        "agents": {"x": {"reward": "base/reward.py:other"}},
        "algorithm": {"name": "sapo", "tau_neg": 2},
        "train": {"steps": 9, "learning_rate": 1},
        "eval": {"data": "rows.jsonl", "every": 3},
    }
    assert job.files == {n: folder / n for n in ("base/rows.jsonl", "rows.jsonl", "base/reward.py")}


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("content", "overrides", "message"),
    [
        ("data: gone.jsonl", [], "names gone.jsonl, but there is no file"),
        ("extends: gone.yaml", [], r"gone.yaml, which .*job.yaml extends"),
        ("extends: job.yaml", [], "extends itself"),
        ("seed: 1\nseed: 2", [], 'line 2: found duplicate key "seed"'),
        ("train:\n\tsteps: 1", [], "job.yaml, line 2"),
        ("- a list", [], "must hold settings"),
        ("a: &a [*a]", [], "Circular"),
        (BOMB, [], "larger than 512 KiB"),
        (JOB, ["train.steps"], "write it as a.b=value"),
    ],
    ids=range(9),
)
def test_a_bad_job_file_is_refused_with_its_cause(folder, content, overrides, message):
    (folder / "job.yaml").write_text(content)
    with pytest.raises(Refused, match=message):
        load_job(folder / "job.yaml", overrides)


def test_control_characters_do_not_reach_the_terminal():
    assert plain("[red]é\x1b[2J\r\n") == "[red]é\\x1b[2J\\r\n"
