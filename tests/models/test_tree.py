import numpy as np
import pytest

from millrace.models.tree import build_tree, cut_packs


def sequences(seed):
    random = np.random.default_rng(seed)
    return [random.choice(np.int32([0, 1, 256]), random.integers(1, 9)) for _ in range(30)]


@pytest.mark.parametrize("seed", range(10))
def test_each_prefix_is_one_node_that_sees_only_its_ancestors(seed):
    given = sequences(seed)
    tree = build_tree(given)
    assert len(tree.tokens) == len({tuple(s[: n + 1]) for s in given for n in range(len(s))})
    for sequence, path in zip(given, tree.paths, strict=True):
        assert tree.tokens[path].tolist() == sequence.tolist()
        assert tree.depths[path].tolist() == list(range(len(sequence)))
        leaf = path[-1]
        assert np.flatnonzero(tree.ends[: leaf + 1] > leaf).tolist() == path.tolist()


@pytest.mark.parametrize("budget", [1, 9, 20, 1000])
def test_packs_hold_every_sample_once_within_the_budget(budget):
    given = sequences(0)
    packs = cut_packs([[each] for each in given], budget)
    assert sorted(index for pack in packs for index in pack) == list(range(len(given)))
    for pack in packs:
        assert len(pack) == 1 or len(build_tree([given[i] for i in pack]).tokens) <= budget


def test_packs_are_cut_between_groups_when_that_is_near():
    groups = [[np.int32([g] * 10 + [s] * 5)] for g in range(2) for s in range(10, 14)]
    assert cut_packs(groups, budget=46) == [[0, 1, 2, 3], [4, 5, 6, 7]]
