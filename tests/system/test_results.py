"""Evaluations, checkpoints and what can be fetched or exported."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tensorboardX.proto.event_pb2 import Event

from millrace_client import load_job
from tests.support import read_lines, until
from tests.system.conftest import millrace
from tests.tiny import make_model, plain_model

FORMATS = Path(__file__).parents[1] / "formats"


def test_named_sets_have_their_own_settings_and_the_best_checkpoint_stays(
    server, job_file, tmp_path
):
    """The first set's reward is the opposite of what is trained, so the best step is early."""
    sets = {
        "against": {"data": {"path": "other.jsonl", "agent": "against"}},
        "greedy": {"holdout": 3, "temperature": 0, "samples": 1, "max_tokens": 2},
    }
    (tmp_path / "other.jsonl").write_text('{"prompt": "say"}\n' * 8)
    path = job_file(
        agents={"against": {"reward": {"use": "rewards.py:vowels", "weight": -1}}},
        eval={"every": 2, "samples": 4, "sets": sets, "keep_best": True},
        train={"steps": 12, "learning_rate": 0.01},
        checkpoint={"keep": 1},
    )
    run = server.train(path)
    against, greedy = ([line for line in run.evals if line["set"] == name] for name in sets)
    assert {(line["rows"], "pass@4" in line) for line in against} == {(8, True)}
    assert {(line["rows"], "pass@4" in line, line["length"] <= 2) for line in greedy} == {
        (3, False, True)
    }
    best = max(against[1:], key=lambda line: line["reward"])
    assert run.info.checkpoints == [best["step"], 12] == [run.info.best, 12]
    assert server.command("download", run.info.id, "--step", "best", cwd=tmp_path).returncode == 0
    for model in (tmp_path / "model", f"job:{run.info.id}@{best['step']}"):
        again = server.train(path, overrides=[f"model.path={model}", "train.steps=0"])
        assert again.evals[0] == pytest.approx(best | {"step": 0})
        assert not (again.folder / "model").exists()


def test_eval_tells_whether_a_task_gives_any_signal(job_file, tmp_path):
    done = millrace("eval", job_file(agents_of_rows=("a", "b")), "--output", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    (line,) = read_lines(tmp_path / "out/evals.jsonl")
    assert (line["rows"], 0 < line["reward"] < 1, line["flat_groups"] < 1) == (16, True, True)
    assert f"  b  reward {line['agent/b/reward']:.3f}  pass@1" in done.stdout


def test_a_paused_job_loses_no_step_and_its_checkpoint_exports(server, job_file, tmp_path):
    client = server.client
    path = job_file(model={"lora": {"rank": 2}}, train={"steps": 10**6})
    first = client.submit(load_job(path)).id
    second = server.command("submit", path, "--set", "train.steps=1")
    assert "behind 1 job in the queue" in second.stderr
    until(lambda: client.job(first).step >= 2)
    paused = client.pause(first)
    assert (paused.state, paused.checkpoints) == ("paused", [paused.step])
    server.finish(second.stdout.strip())
    folder = server.storage / "jobs" / first
    assert millrace("export", folder, "--output", tmp_path / "merged").returncode == 0
    assert server.command("resume", first, "--set", f"train.steps={paused.step}").returncode == 0
    server.finish(first)
    weights = [
        load_file(each / "model.safetensors") for each in (tmp_path / "merged", folder / "model")
    ]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert (tmp_path / "merged/tokenizer.json").is_file()


def test_timeouts_and_errors_have_their_own_rates(server, job_file, tmp_path):
    (tmp_path / "slow.py").write_text(
        "import time\ndef f(completion, row):\n"
        "    return time.sleep(99) if row['id'] == 0 else len(completion) / (row['id'] - 1)"
    )
    limits = {"reward_timeout": 1, "reward_timeout_score": -1}
    run = server.train(
        job_file(reward="slow.py:f", rollout=limits, train={"steps": 1, "shuffle": False})
    )
    assert [line["rewards"] for line in run.groups[:2]] == [[-1] * 4, [None] * 4]
    (line,) = run.metrics
    assert line["reward_timeouts"] == line["reward_errors"] == line["unscored"] == 0.2


def test_the_record_the_logs_and_the_trackers(server, job_file, tmp_path):
    job = server.client.submit(load_job(job_file(eval="rows.jsonl"))).id
    followed = list(server.client.follow_logs(job))
    run = server.finish(job)
    assert [line for service, line in followed if service == "learner"] == (
        (run.folder / "logs/learner.log").read_text().splitlines()
    )
    server.client.download_record(job, tmp_path / "record")
    for name in ("job.yaml", "groups.jsonl", "evals.jsonl", "logs/rollout.log"):
        assert (tmp_path / "record" / name).read_bytes() == (run.folder / name).read_bytes()
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    options = ["--tensorboard", "board", "--wandb", "project"]
    done = millrace("watch", job, *options, cwd=tmp_path, env=server.env | offline)
    assert done.returncode == 0, done.stderr
    assert b"eval/default/reward" in next(tmp_path.glob("wandb/offline-*/*.wandb")).read_bytes()
    raw, rewards = next((tmp_path / "board").iterdir()).read_bytes(), {}
    while raw:
        size = int.from_bytes(raw[:8], "little")
        event, raw = Event.FromString(raw[12 : 12 + size]), raw[16 + size :]
        for value in (value for value in event.summary.value if value.tag == "reward"):
            rewards[event.step] = value.simple_value
    assert rewards == pytest.approx({line["step"]: line["reward"] for line in run.metrics})


def test_a_job_that_would_fill_the_disk_is_refused_before_it_trains(server, job_file, tmp_path):
    config = make_model(tmp_path / "huge") / "config.json"
    config.write_text(
        config.read_text().replace('"intermediate_size": 64', f'"intermediate_size": {2**42}')
    )
    run = server.train(job_file(model={"path": tmp_path / "huge"}), "refused")
    assert "GiB of disk for its model and checkpoints" in run.info.error


def test_a_folder_of_format_1_opens_whole_and_goes_on(server):
    folder = shutil.copytree(FORMATS / "1", server.storage / "jobs/format-1")
    before = plain_model(folder / "checkpoints/step-000002/model")
    stored = read_lines(folder / "metrics.jsonl")
    assert server.client.metrics("format-1") == stored
    assert server.command("resume", "format-1", "--set", "train.steps=3").returncode == 0
    run = server.finish("format-1")
    assert run.metrics[:2] == stored
    assert sorted(line["row"] for line in run.groups) == list(range(6))
    steps = load_file(folder / "checkpoints/step-000003/rank-0-of-1.safetensors")
    assert {t.item() for name, t in steps.items() if name.startswith("step/")} == {3}
    moved = plain_model(folder / "model").lm_head.weight - before.lm_head.weight
    assert 0 < moved.abs().max() < 0.002
