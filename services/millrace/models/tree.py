"""Token sequences merged into a trie, so that a shared prefix is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from millrace.vocabulary import Ids

Nodes = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Tree:
    """N nodes in depth-first order: node j is i or an ancestor of i when j <= i < ends[j]."""

    tokens: Nodes  # [N]
    depths: Nodes  # [N]
    ends: Nodes  # [N]
    paths: list[Nodes]  # for each sequence, the node of each of its tokens


def build_tree(sequences: Sequence[Ids]) -> Tree:
    paths: list[Nodes] = [np.empty(0, np.int64)] * len(sequences)
    tokens, depths, ends = np.empty((3, sum(map(len, sequences))), np.int64)
    size, path = 0, paths[0]
    for index, shared in zip(*_sorted_with_overlap(sequences), strict=True):
        sequence = sequences[index]
        fresh = np.arange(size, size + len(sequence) - shared)
        tokens[fresh], depths[fresh] = sequence[shared:], np.arange(shared, len(sequence))
        size += len(fresh)
        paths[index] = path = np.concatenate([path[:shared], fresh])
        ends[path] = size
    return Tree(tokens[:size], depths[:size], ends[:size], paths)


def cut_packs(samples: Sequence[Sequence[Ids]], budget: int) -> list[list[int]]:
    """Splits samples, by index, into packs whose trees have at most `budget` nodes.

    A sample larger than the budget gets a pack of its own. A cut repeats the prefix that its two
    sides share, so it is made where they share least.
    """
    order, shared = _sorted_with_overlap([sequences[0] for sequences in samples])
    sizes = [sum(map(len, samples[index])) for index in order]
    packs, start = [], 0
    while start < len(order):
        stop, nodes, cut = start + 1, sizes[start], start + 1
        while stop < len(order) and nodes + sizes[stop] - shared[stop] <= budget:
            nodes += sizes[stop] - shared[stop]
            stop += 1
            if stop == len(order) or shared[stop] <= shared[cut] or nodes <= budget // 2:
                cut = stop
        packs.append(order[start:cut])
        start = cut
    return packs


def split_evenly(samples: Sequence[Sequence[Ids]], parts: int) -> list[list[int]]:
    """Splits samples, by index, into parts of about equal work that keep prefixes together."""
    order, shared = _sorted_with_overlap([sequences[0] for sequences in samples])
    work = np.array([sum(map(len, samples[index])) for index in order]) - np.array(shared)
    owners = (work.cumsum() - work / 2) * parts // (work.sum() + 1)
    return [[i for i, owner in zip(order, owners, strict=True) if owner == n] for n in range(parts)]


def _sorted_with_overlap(sequences: Sequence[Ids]) -> tuple[list[int], list[int]]:
    """An order that keeps equal prefixes together, and what each shares with the one before."""
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    shared = []
    previous: Ids = np.empty(0, np.int32)
    for sequence in (sequences[index] for index in order):
        length = min(len(previous), len(sequence))
        differing = np.flatnonzero(previous[:length] != sequence[:length])
        shared.append(int(differing[0]) if len(differing) else length)
        previous = sequence
    return order, shared
