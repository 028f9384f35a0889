"""Metrics pooled as sums and counts, so that no average is ever averaged."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Tally:
    def __init__(self) -> None:
        self._moments: dict[str, NDArray[np.float64]] = {}

    def add(self, name: str, values: ArrayLike, scopes: Iterable[str] = ()) -> None:
        """Counts each value toward `name`, and toward `SCOPE/name` for each scope."""
        array = np.asarray(values, dtype=np.float64)
        if array.size:
            moments = np.array([array.size, array.sum(), np.square(array).sum()])
            for key in (name, *(f"{scope}/{name}" for scope in scopes)):
                self._moments[key] = self._moments.get(key, 0.0) + moments

    def merge(self, other: "Tally") -> None:
        for name, moments in other._moments.items():
            self._moments[name] = self._moments.get(name, 0.0) + moments

    def means(self) -> dict[str, float]:
        """By name, with the scoped ones last."""
        names = sorted(self._moments, key=lambda name: ("/" in name, name))
        return {name: float(self._moments[name][1] / self._moments[name][0]) for name in names}

    def total(self, name: str) -> float:
        return float(self._moments[name][1]) if name in self._moments else 0.0

    def std(self, name: str) -> float | None:
        """The unbiased standard deviation: 0 for one value, None for none."""
        if name not in self._moments:
            return None
        count, total, squares = self._moments[name]
        return math.sqrt(max(0.0, squares - total**2 / count) / (count - 1)) if count > 1 else 0.0
