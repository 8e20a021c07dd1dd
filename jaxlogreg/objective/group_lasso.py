"""The group lasso (Yuan and Lin 2006), which sets whole groups of coefficients to zero."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from jaxlogreg.arrays import Array, inner, is_traced, pytree, static, xp
from jaxlogreg.control import while_loop
from jaxlogreg.matrix.indexing import gather, scatter_sum
from jaxlogreg.objective.sparsity import Sparsity

_MOST_NEWTON_STEPS = 30


@dataclass(frozen=True, eq=False)
class GroupLasso:
    """For `penalty=`: adds strength · Σ ‖w_g‖₂ over the groups g. For K > 2 classes a group spans all the classes.

    `groups` has a label for each feature. By default a group is a column of the data: for a frame, a category's
    levels. `strength` is one number, or one for each group in the sorted order of their labels.
    """

    strength: Any = 1.0
    groups: Any = None

    def on_features(self, columns: np.ndarray) -> Sparsity:
        """`columns` numbers the column of the data that each feature is from."""
        labels = np.asarray(columns if self.groups is None else self.groups)
        if labels.shape != columns.shape:
            raise ValueError(f"groups needs a label for each of {len(columns)} features, but has shape {labels.shape}")
        names, group = np.unique(labels, return_inverse=True)
        strength = self.strength if is_traced(self.strength) else np.asarray(self.strength, float)
        if strength.shape not in ((), names.shape):
            raise ValueError(
                f"strength must be one number, or one for each of {len(names)} groups, but has shape {strength.shape}"
            )
        return _Groups(1.0 * (strength[group] if strength.shape else strength), group.astype(np.int32) + 1, len(names))


@pytree
class _Groups(Sparsity):
    group: Array  # from 1, since the intercept's is 0
    n_groups: int = static()

    name: ClassVar[str] = "group lasso"

    def value(self, w: Array) -> Array:
        return inner(self.gradient(w), w)

    def change(self, w: Array, step: Array) -> Array:
        lengths = self._length(w) + self._length(w + step)
        return (self.strength * step * (2 * w + step) / _nonzero(lengths)).sum()

    def gradient(self, w: Array) -> Array:
        squares = self._total(w * w)
        return (squares > 0) * self.strength * w / xp.sqrt(_nonzero(squares))

    def least_slope(self, w: Array, slope: Array) -> Array:
        beyond = xp.maximum(1 - self.strength / _nonzero(self._length(slope)), 0)
        return xp.where(self._length(w) > 0, slope + self.gradient(w), beyond * slope)

    def proximal_step(self, w: Array, step: Array, curvature: Array) -> Array:
        """A group goes to r force / (r curvature + strength), where r is its own length there.

        Newton's method finds r from below, as for a trust region (Moré and Sorensen 1983).
        """
        force, strength = curvature * (w + step), _nonzero(self.strength)
        moves = (self._length(force) > self.strength) & (self.strength > 0)

        def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            count, length, _ = state
            shrink = 1 / (length * curvature + strength)
            squares = (force * shrink) ** 2
            total = self._total(squares)
            excess = xp.where(moves, xp.sqrt(total) - 1, 0)
            length = length + total * excess / _nonzero(self._total(squares * curvature * shrink))
            return count + 1, length, excess.max()

        close = np.finfo(force.dtype).eps ** 0.5  # before a step that doubles the digits
        start = improve((np.int32(0), 0 * self.strength, 0))
        length = while_loop(lambda state: (state[0] < _MOST_NEWTON_STEPS) & (state[2] > close), improve, start)[1]
        shrunk = step - (w + step) * self.strength / (length * curvature + strength)
        return xp.where(moves | (self.strength == 0), shrunk, -w)

    def pull(self, slope: Array) -> Array:
        return self._length(slope) / self.strength

    def with_companions(self, chosen: Array) -> Array:
        return self._total(1.0 * chosen) > 0

    def _total(self, by_entry: Array) -> Array:
        """For each column, over its group and over classes."""
        by_column = by_entry if by_entry.ndim == 1 else by_entry.sum(0)
        return gather(scatter_sum(by_column, self.group, self.n_groups + 1), self.group)

    def _length(self, w: Array) -> Array:
        return xp.sqrt(self._total(w * w))


def _nonzero(divisor: Array) -> Array:
    return xp.where(divisor > 0, divisor, 1)
