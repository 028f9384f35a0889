"""Which row each group number stands for, so that the data position is one number."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from millrace.data.rows import Row, RowFile


class Draw(NamedTuple):
    row: Row
    position: int  # the row's index in its source
    epoch: int


class Order:
    """Every row of every file once an epoch; shuffled afresh each epoch if there is a seed."""

    def __init__(self, files: Sequence[RowFile], seed: int | None) -> None:
        self._files, self._seed = files, seed
        self._starts = [0, *accumulate(map(len, files))]
        self.agents = {agent for file in files for agent in file.agents}

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, number: int) -> Draw:
        epoch, index = divmod(number, len(self))
        if self._seed is not None:
            index = int(_permutation(self._seed, epoch, len(self))[index])
        file = bisect_right(self._starts, index) - 1
        index -= self._starts[file]
        return Draw(self._files[file][index], index, epoch)


@lru_cache(maxsize=4)
def _permutation(seed: int, epoch: int, size: int) -> NDArray[np.int64]:
    # NumPy keeps a bit generator's stream fixed across releases, but not its shuffles.
    return np.argsort(np.random.PCG64([seed, epoch]).random_raw(size), kind="stable")
