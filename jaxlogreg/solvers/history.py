"""What a run records as it goes: the objective, and scores on held-out rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxlogreg.arrays import Array, put, pytree, static, xp
from jaxlogreg.data.block import Data
from jaxlogreg.scores.held_out import HeldOut
from jaxlogreg.solvers.problem import Point


@pytree
class History:
    """The record itself is an array with a row for each entry, and a last one that takes what is not kept."""

    every: int = static(default=1)  # steps between entries
    length: int = static(default=0)  # in entries
    held_out: HeldOut | None = None

    @property
    def names(self) -> list[str]:
        """Of the scores that follow the objective in an entry."""
        return self.held_out.scores.names if self.held_out else []

    @property
    def width(self) -> int:
        return 1 + len(self.names)

    def on(self, rows: Data) -> "History":
        """With other held-out rows."""
        assert self.held_out is not None
        return replace(self, held_out=replace(self.held_out, rows=rows))

    def blank(self, dtype: Any) -> Array:
        return np.full((self.length + 1, self.width), np.nan, dtype)

    def entry(self, point: Point, divisor: Array) -> Array:
        value = (point.value / divisor)[None]
        if self.held_out is None:
            return value
        return xp.concatenate([value, self.held_out.scores.on(self.held_out.rows, point.theta).astype(value.dtype)])

    def with_entries(self, record: Array, steps: Array, entries: Array) -> Array:
        """Those after one number of steps, or after several."""
        due = (steps % self.every == 0) & (steps >= 0)
        return put(record, xp.where(due, xp.minimum(steps // self.every, self.length), self.length), entries)


def curves(entries: np.ndarray, names: list[str]) -> tuple[np.ndarray, dict[str, np.ndarray] | None]:
    """(history, validation history), from entries along the axis before the last."""
    objective, *scores = np.ascontiguousarray(np.moveaxis(entries, -1, 0), float)
    return objective, dict(zip(names, scores, strict=True)) or None
