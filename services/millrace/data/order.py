"""Which row each group number stands for, so that the data position is one number."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from millrace.data.rows import Row
from millrace.data.table import Table

Indices = NDArray[np.int64]
_HALF = Fraction(1, 2)


class Draw(NamedTuple):
    row: Row
    position: int  # the row's index in its file
    epoch: int


class Deck:
    """Rows that are each drawn once an epoch; shuffled afresh each epoch if there is a seed.

    `kept` picks some of them, by rising index over all the tables.
    """

    def __init__(
        self, tables: Sequence[Table], seed: int | None, kept: Indices | None = None
    ) -> None:
        self._tables, self._seed = tables, seed
        self._starts = [0, *accumulate(map(len, tables))]
        self._kept = np.arange(self._starts[-1]) if kept is None else kept
        self._shuffle = lru_cache(2)(self._shuffled)

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, number: int) -> Draw:
        epoch, index = divmod(number, len(self))
        index = int(self._shuffle(epoch)[index])
        table = bisect_right(self._starts, index) - 1
        index -= self._starts[table]
        return Draw(self._tables[table][index], index, epoch)

    def rows(self) -> Iterator[Row]:
        """Each once, in the order of the files."""
        for table, bounds in zip(self._tables, pairwise(self._starts), strict=True):
            yield from table.rows(self._kept[slice(*self._kept.searchsorted(bounds))] - bounds[0])

    def _shuffled(self, epoch: int) -> Indices:
        seed = self._seed
        return self._kept if seed is None else self._kept[permutation(len(self), seed, epoch)]


class Order:
    """Decks interleaved evenly by their weights. Each goes through its own epochs.

    Draw k of a deck falls at time (k + 1/2) / weight, and numbers follow time.
    """

    def __init__(self, decks: Sequence[Deck], weights: Sequence[float] = (1,)) -> None:
        self._decks, self._weights = decks, [Fraction(str(weight)) for weight in weights]

    def __len__(self) -> int:
        return sum(map(len, self._decks))

    def __getitem__(self, number: int) -> Draw:
        if len(self._decks) == 1:
            return self._decks[0][number]
        weights = self._weights
        drawn = self._drawn_by(max(0, number - len(weights)) / sum(weights, Fraction()))
        while True:
            deck = min(range(len(weights)), key=lambda d: (drawn[d] + _HALF) / weights[d])
            if sum(drawn) == number:
                return self._decks[deck][drawn[deck]]
            drawn[deck] += 1

    def draws(self, epochs: int) -> int:
        """How many it takes until every deck has been through that many epochs."""
        pairs = zip(self._decks, self._weights, strict=True)
        return sum(self._drawn_by(max((epochs * len(d) - _HALF) / weight for d, weight in pairs)))

    def rows(self) -> Iterator[Row]:
        return (row for deck in self._decks for row in deck.rows())

    def _drawn_by(self, time: Fraction) -> list[int]:
        return [math.floor(time * weight + _HALF) for weight in self._weights]


def permutation(size: int, *seed: int) -> Indices:
    # NumPy keeps a bit generator's stream fixed across releases, but not its shuffles.
    return np.argsort(np.random.PCG64(seed).random_raw(size), kind="stable")
