import json

import pytest

from millrace_client import Refused, amend_job, load_job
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
    job = load_job("../job.yaml", [*overrides, "model.weights_dtype=float32"], send_models=False)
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
MERGES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12)
)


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
        (BOMB, [], "over 20,000 values, with its aliases"),
        (MERGES, [], "over 20,000 values, with its aliases"),
        (f"a: &a {'x' * 9999}\nb: [{'*a, ' * 99}]", [], "larger than 512 KiB"),
        ("a: " + "[" * 99999, [], "nested more than 32 deep"),
        ("data: nothing-*.csv", [], "there is no file"),
        ("model: ./base", [], "not a folder with a config.json"),
        (JOB, ["train.steps"], "write it as a.b=value"),
    ],
    ids=range(14),
)
def test_a_bad_job_file_is_refused_with_its_cause(folder, content, overrides, message):
    (folder / "job.yaml").write_text(content)
    with pytest.raises(Refused, match=message):
        load_job(folder / "job.yaml", overrides)


def test_what_a_job_names_travels_with_it(folder):
    files = {
        "code/reward.py": "import json, near\ndef f():\n    from package.inner import x",
        "code/near.py": "from . import far",
        "code/far.py": "import near",
        "code/package/inner.py": "",
        "code/unused.py": "",
        "code/words.txt": "",
        "parts/b.csv": "",
        "parts/a.csv": "",
        "base/student/model.safetensors": "",
        "base/student/training_args.bin": "",
        "needs.txt": "\ufeffnumpy>=2  # why\r\n\r\nsix\r\n",
        "job.yaml": "model: base/student\ndata: parts/*.csv\nrequirements: needs.txt\n"
        "reward: [math, {use: 'code/reward.py:f'}]\ninclude: code/*.txt\n"
        f"teachers: {{a: 'server:{folder}/base/student', b: /not/here, c: 'job:x@3'}}",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    job = load_job(folder / "job.yaml")
    assert sorted(job.files) == [
        *("./base/student/config.json", "./base/student/model.safetensors", "code/far.py"),
        *("code/near.py", "code/package/inner.py", "code/reward.py", "code/words.txt"),
        *("parts/a.csv", "parts/b.csv"),
    ]
    assert job.settings["model"] == "./base/student"
    assert job.settings["data"] == {"path": ["parts/a.csv", "parts/b.csv"]}
    assert job.settings["requirements"] == ["numpy>=2", "six"]
    assert [*job.settings["teachers"].values()] == [
        f"{folder}/base/student",
        "/not/here",
        "job:x@3",
    ]


def test_amending_a_stored_job_sends_only_what_the_overrides_name(folder, monkeypatch):
    monkeypatch.chdir(folder)
    stored = {"data": [{"path": ["elsewhere.jsonl"]}], "train": {"steps": 1, "shuffle": False}}
    job = amend_job(stored, ["train.steps=9", "reward=base/reward.py:f"])
    assert job.settings == stored | {
        "train": {"steps": 9, "shuffle": False},
        "reward": "base/reward.py:f",
    }
    assert list(job.files) == ["base/reward.py"]


def test_control_characters_do_not_reach_the_terminal():
    assert plain("[red]é\x1b[2J\r\n") == "[red]é\\x1b[2J\\r\n"
