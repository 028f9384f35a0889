import asyncio
import threading
from types import SimpleNamespace as Fake

from millrace.rollout.pipeline import Pipeline
from tests.support import job_with


def test_a_synchronous_batch_starts_whole_though_the_last_was_ending_during_the_wait():
    job = job_with(
        train={"max_staleness": 0, "groups_per_step": 4},
        sampling={"group_size": 4},
        rollout={"max_samples": 8},
    )
    waiting, left_at_start = [Fake(message=Fake(samples=4)) for _ in range(4)], []
    session = Fake(
        over=threading.Event(), worker=Fake(leaving=False), record=Fake(rollout_replicas=1)
    )

    def take(count, wait):
        episodes.playing = 0
        taken, waiting[:count] = waiting[:count], []
        return taken

    async def group(_):
        left_at_start.append(len(waiting))
        session.over.set()
        await asyncio.Event().wait()

    episodes = Fake(playing=13, group=group)
    asyncio.run(Pipeline(job, Fake(take=take), episodes).run(session, lambda: True))
    assert left_at_start == [0] * 4
