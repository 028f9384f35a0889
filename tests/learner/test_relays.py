import random
from collections import Counter

from millrace.learner.relays import assign_sources


def depths(relays, sources):
    owner = {address: worker for worker, address in relays.items()}

    def depth(worker):
        return 1 + depth(owner[sources[worker]]) if sources[worker] else 1

    return [depth(worker) for worker in relays]


def test_256_workers_are_four_hops_away_and_no_one_sends_to_more_than_four():
    relays = {f"worker-{n}": f"host-{n}:1" for n in range(256)}
    sources = assign_sources(relays, {})
    assert max(depths(relays, sources)) == max(Counter(sources.values()).values()) == 4


def test_as_workers_come_and_go_only_orphans_move_and_all_reach_the_learner():
    chance, sources = random.Random(0), {}
    for _ in range(200):
        relays = {f"worker-{n}": f"host-{n}:1" for n in range(40) if chance.random() < 0.85}
        before, sources = sources, assign_sources(relays, sources)
        live = {"", *relays.values()}
        assert all(sources[w] == before[w] for w in relays if before.get(w) in live)
        assert len(depths(relays, sources)) == len(sources)
        assert max(Counter(sources.values()).values()) == 4


def test_workers_that_cannot_relay_all_follow_the_learner():
    assert set(assign_sources({f"worker-{n}": "" for n in range(9)}, {}).values()) == {""}
