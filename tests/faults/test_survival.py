"""What each kind of trouble leaves behind, and what the status says meanwhile."""

import json
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from millrace_client import amend_job
from tests.faults.rig import Rig, pid_of
from tests.support import read_lines, until

LAPSE = 3


@pytest.fixture(scope="module")
def stack(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rig")
    with Rig(folder, models(), models(seed=1), lapse_seconds=LAPSE, stall_seconds=4).up() as rig:
        yield rig


@pytest.fixture
def rig(stack):
    stack.await_workers()
    yield stack
    stack.down.clear()
    (stack.folder / "gate").unlink(missing_ok=True)
    for job in stack.client.jobs():
        stack.client.cancel(job.id)


def stall_names(rig, job, text):
    return until(lambda: text in (rig.client.job(job).stall or ""), pause=0.2)


def test_the_status_names_the_stage_and_cause_of_each_stall(rig):
    rig.advance(job := rig.submit(), 2)
    (rig.folder / "gate").touch()
    stall_names(rig, job, "samples awaiting their reward")
    assert "groups are with rollout (rollout-" in rig.client.job(job).stall
    until(lambda: rig.client.job(job).bottleneck == "reward")
    (rig.folder / "gate").unlink()
    for name, cause in [
        ("teacher-0", "waiting for a teacher worker to host only"),
        ("rollout-0", "waiting for a rollout worker"),
        ("learner-0", "no learner is running"),
        ("redis", "Redis cannot be used"),
    ]:
        rig.advance(job, 4)
        assert rig.client.job(job).stall is None
        with rig.frozen(rig.child(name).pids[0]):
            stall_names(rig, job, cause)
    assert rig.finish(job).restarts == []


def test_a_long_step_is_not_a_stall(rig):
    (rig.folder / "slow.py").write_text(
        "import time\ndef loss(tokens, algorithm):\n    time.sleep(1)\n    return tokens.ratio"
    )
    job = rig.submit(
        steps=1, epochs=None, pack_tokens=1, surrogate="slow.py:loss", groups_per_step=4
    )
    events = [event.data for event in rig.client.events(job)]
    assert max(data.get("train_seconds", 0) for data in events) > 6
    assert not any(data.get("stall") for data in events)


def test_losing_redis_rolls_nothing_back(rig):
    rig.advance(job := rig.submit(checkpoint={"every": 1000}), 2)
    rig.redis.flushall()
    rig.advance(job, 4)
    rig.send(rig.child("redis").pids[0], signal.SIGKILL)
    rig.advance(job, 4)
    assert (rig.path(job) / "logs/learner.log").read_text().count("starts from step") == 1
    rig.finish(job)


def test_a_client_follows_events_and_logs_across_the_death_of_the_api(rig):
    job = rig.submit(taught=False, epochs=8)
    with ThreadPoolExecutor() as threads:
        followed = [
            threads.submit(list, f(job)) for f in (rig.client.events, rig.client.follow_logs)
        ]
        rig.advance(job, 2)
        rig.send(rig.child("api").pids[0], signal.SIGKILL)
        events, lines = (each.result() for each in followed)
    steps = [event.data for event in events if event.kind == "step"]
    assert steps == read_lines(rig.path(job) / "metrics.jsonl")
    logged = (rig.path(job) / "logs/learner.log").read_text().splitlines()
    assert [line for service, line in lines if service == "learner"] == logged


def test_sigterm_drains_a_worker(rig):
    rig.advance(job := rig.submit(taught=False), 2)
    (rig.folder / "gate").touch()
    stall_names(rig, job, "awaiting their reward")
    rig.down.add("rollout-0")
    step, (process,) = rig.client.job(job).step, rig.child("rollout-0")._processes
    process.terminate()
    until(lambda: any(worker["state"] == "draining" for worker in rig.workers()))
    (rig.folder / "gate").unlink()
    assert process.wait(60) == 0
    rig.advance(job, 2, start=step)  # on what it held, since there is no other
    assert "rollout" not in {worker["role"] for worker in rig.client.workers()}
    rig.down.clear()
    rig.finish(job)


def test_sigterm_makes_the_learner_save_and_hand_the_job_on(rig):
    rig.advance(job := rig.submit(checkpoint={"every": 1000}), 3)
    rig.down.add("learner-0")
    (process,) = rig.child("learner-0")._processes
    process.terminate()
    assert process.wait(60) == 0
    left = rig.client.job(job)
    assert (left.state, left.checkpoints) == ("queued", [left.step])
    rig.down.clear()
    rig.advance(job, 2)
    rig.finish(job)


def test_checkpoints_are_also_written_by_time(rig):
    job = rig.submit(checkpoint={"every": 10**6, "minutes": 0.01})
    first = until(lambda: rig.client.job(job).checkpoints)[0]
    assert len(until(lambda: first not in (kept := rig.client.job(job).checkpoints) and kept)) >= 2


def test_a_checkpoint_that_cannot_be_written_leaves_the_last_one_and_says_so(rig):
    job = rig.submit(checkpoint={"every": 3, "keep": 1})
    until(lambda: rig.client.job(job).checkpoints)
    learner, limit = psutil.Process(rig.child("learner-0").pids[0]), resource.RLIMIT_FSIZE
    learner.rlimit(limit, (200_000, resource.RLIM_INFINITY))
    try:
        failed = until(lambda: (now := rig.client.job(job)).ended and now)
    finally:
        learner.rlimit(limit, (resource.RLIM_INFINITY,) * 2)
    assert (failed.state, "cannot be written" in failed.error) == ("failed", True)
    assert f"it goes on from step {failed.checkpoints[-1]}." in failed.error
    assert not list(rig.path(job).rglob("*.partial"))
    rig.client.resume(job)
    rig.advance(job, 4)
    rig.finish(job)


def test_a_damaged_checkpoint_is_named_and_the_one_before_serves(rig):
    rig.advance(job := rig.submit(checkpoint={"every": 2}), 5)
    step = rig.client.pause(job).step
    (damaged := rig.path(job) / f"checkpoints/step-{step:06d}").joinpath(
        "rank-0-of-1.safetensors"
    ).write_bytes(b"torn")
    rig.client.resume(job)
    failed = until(lambda: (now := rig.client.job(job)).ended and now)
    assert failed.error.startswith(f"checkpoints/{damaged.name} cannot be loaded")
    damaged.rename(rig.folder / "damaged")
    rig.client.resume(job)
    rig.finish(job)


def test_a_job_that_kills_every_learner_fails_and_makes_way(rig):
    rig.advance(job := rig.submit(checkpoint={"every": 1000}), 1)
    (rig.folder / "gate").touch()
    rig.down.add("learner-0")
    rig.child("learner-0").stop()
    status = json.loads((path := rig.path(job) / "status.json").read_text())
    path.write_text(json.dumps(status | {"restarts": [status["step"]] * 4}))
    rig.down.clear()
    failed = until(lambda: (now := rig.client.job(job)).ended and now, 120)
    assert "the learner died 5 times in a row" in failed.error


def test_cancelling_frees_streams_and_processes(rig):
    rig.advance(job := rig.submit(), 2)
    (rig.folder / "gate").touch()
    stall_names(rig, job, "awaiting their reward")
    rollout = psutil.Process(rig.child("rollout-0").pids[0])
    assert rollout.children()
    rig.client.cancel(job)
    until(lambda: not rollout.children() and not rig.redis.keys("*:attempt:*:[prs]*"), seconds=20)
    rig.client.delete(job)
    assert not rig.path(job).exists()


def test_a_learner_that_wakes_without_its_lease_publishes_and_writes_nothing(models, tmp_path):
    with Rig(tmp_path, models(), models(seed=1), lapse_seconds=LAPSE).up(learners=2) as rig:
        rig.advance(job := rig.submit(max_staleness=0), 6)
        (old,) = (w for w in rig.workers() if w["role"] == "learner" and w["attempt"])
        with rig.frozen(pid_of(old)):
            rig.advance(job, 8)
            paused = rig.client.pause(job)
            time.sleep(1)
            files = [path for path in rig.path(job).rglob("*") if path.is_file()]
            before = {path: path.read_bytes() for path in files}
        until(lambda: any(w["id"] == old["id"] and not w["attempt"] for w in rig.workers()))
        assert {p: p.read_bytes() for p in rig.path(job).rglob("*") if p.is_file()} == before
        rig.client.resume(job, amend_job(paused.job, ["train.learning_rate=0.002"]))
        rig.finish(job)
        steps = read_lines(rig.path(job) / "metrics.jsonl")
        assert [line["learning_rate"] for line in steps[paused.step - 1 :][:2]] == [0.001, 0.002]


def test_a_frozen_rank_is_named_and_sigterm_to_one_rank_saves_all(models, tmp_path):
    rig = Rig(tmp_path, models(), models(seed=1), lapse_seconds=LAPSE, stall_seconds=4)
    with rig.up(ranks=2, teachers=0):
        rig.advance(job := rig.submit(taught=False, checkpoint={"every": 1000}), 2)
        with rig.frozen(second := rig.child("learner-0").pids[1]):
            stall_names(rig, job, "rank 1 of the learner does not answer")
        rig.advance(job, 2)
        rig.send(second, signal.SIGTERM)
        (step,) = until(lambda: rig.client.job(job).checkpoints)
        rig.advance(job, 2, start=step)
        assert rig.client.job(job).restarts == []
        rig.finish(job)
