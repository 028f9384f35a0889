"""The tree along which the weights reach the rollout workers."""

from collections import defaultdict
from collections.abc import Mapping

from millrace.bus.board import FAN_OUT

_LEARNER = ""


def assign_sources(relays: Mapping[str, str], before: Mapping[str, str]) -> dict[str, str]:
    """For each worker, the address of the relay that it follows, or an empty one for the learner.

    `relays` has each worker's own address, which is empty if it cannot relay. Whoever has a live
    source keeps it, and the others take the free place nearest to the learner.
    """
    live = {_LEARNER, *relays.values()}
    sources = {worker: before[worker] for worker in relays if before.get(worker) in live}
    followers = defaultdict[str, list[str]](list)
    for worker, source in sources.items():
        followers[source].append(worker)
    for worker in sorted(relays.keys() - sources.keys(), key=lambda w: (not relays[w], w)):
        # Only places that the learner reaches, so no worker follows one of its own followers.
        reached = [_LEARNER]
        for source in reached:
            if len(followers[source]) < FAN_OUT:
                break
            reached += [a for each in followers[source] if (a := relays[each]) not in reached]
        else:
            source = _LEARNER
        followers[source].append(worker)
        sources[worker] = source
    return sources
