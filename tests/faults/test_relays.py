"""More rollout workers than the learner serves itself."""

import re
import signal

import httpx

from tests.faults.rig import Rig, pid_of
from tests.support import until


def figure(worker, name):
    text = httpx.get(f"{worker['monitor']}/metrics", trust_env=False, timeout=30).text
    return sum(map(float, re.findall(rf"^millrace_{name}\S* (\S+)", text, re.MULTILINE)))


def test_a_worker_gets_the_weights_through_another_and_goes_on_when_that_one_dies(models, tmp_path):
    with Rig(tmp_path, models(), None).up(rollouts=5, teachers=0) as rig:

        def rollouts(but=None):
            return [w for w in rig.workers() if w["role"] == "rollout" and w["id"] != but]

        job = rig.submit(taught=False)
        relay, *_ = until(
            lambda: [w for w in rollouts() if figure(w, "weight_bytes_total")], 240, pause=0.5
        )
        rig.down.update(child.name for child in rig.children if pid_of(relay) in child.pids)
        rig.send(pid_of(relay), signal.SIGKILL)
        rig.advance(job, 4)
        step = rig.client.job(job).step
        others = rollouts(but=relay["id"])
        assert len(others) == 4
        until(lambda: all(figure(w, "weight_version") >= step for w in others), 240, pause=0.5)
        assert rig.finish(job).restarts == []
