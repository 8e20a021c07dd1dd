"""What a run records as it goes."""

from typing import Any

import numpy as np

from jaxlogreg.arrays import Array, put, pytree, static, xp
from jaxlogreg.solvers.problem import Point


@pytree
class History:
    """The record itself is an array with a row for each entry, and a last one that takes what is not kept."""

    every: int = static(default=1)  # steps between entries
    length: int = static(default=0)  # in entries

    @property
    def width(self) -> int:
        return 1

    def blank(self, dtype: Any) -> Array:
        return np.full((self.length + 1, self.width), np.nan, dtype)

    def entry(self, point: Point, divisor: Array) -> Array:
        """The objective."""
        return (point.value / divisor)[None]

    def with_entries(self, record: Array, steps: Array, entries: Array) -> Array:
        """Those after one number of steps, or after several."""
        due = (steps % self.every == 0) & (steps >= 0)
        return put(record, xp.where(due, xp.minimum(steps // self.every, self.length), self.length), entries)
