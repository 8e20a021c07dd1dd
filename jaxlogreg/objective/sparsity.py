"""What the solvers ask of a penalty that has a kink at zero, and so sets coefficients to zero exactly."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from jaxlogreg.arrays import Array, pytree, xp
from jaxlogreg.objective.active_set import minimise_by_signs


@pytree
class Sparsity(ABC):
    """A convex penalty that is proportional to `strength`. w is (D,), or (K, D) for K > 2 classes.

    Each array field has an entry for each column of w, or is one number. It gains a 0 for the intercept.
    """

    strength: Array

    name: ClassVar[str]  # in messages and summaries

    def on_features(self, columns: np.ndarray) -> "Sparsity":
        """What `penalty=` asks of its value. `columns` numbers the column of the data that each feature is from."""
        return self

    @abstractmethod
    def value(self, w: Array) -> Array: ...

    @abstractmethod
    def change(self, w: Array, step: Array) -> Array:
        """value(w + step) - value(w), without cancelling."""

    @abstractmethod
    def gradient(self, w: Array) -> Array:
        """Zero at a kink."""

    @abstractmethod
    def least_slope(self, w: Array, slope: Array) -> Array:
        """The shortest vector that is `slope` plus a subgradient at w."""

    @abstractmethod
    def proximal_step(self, w: Array, step: Array, curvature: Array) -> Array:
        """The s that minimises Σ curvature (s - step)² / 2 + value(w + s). It is exactly -w where that is a zero."""

    @abstractmethod
    def pull(self, slope: Array) -> Array:
        """For each column, a number above 1 if it cannot stay at zero. It is inversely proportional to the strength."""

    def exact_step(self, w: np.ndarray, slope: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """The s that minimises slope · s + s · matrix s / 2 + value(w + s), all flattened, in NumPy.

        NaN leaves it to proximal steps, which are slow where columns are alike.
        """
        return np.full(w.size, np.nan)

    def with_companions(self, chosen: Array) -> Array:
        """Flags on columns, and on those that enter and leave with them."""
        return chosen


@pytree
class L1(Sparsity):
    """Σ strength |w|"""

    name: ClassVar[str] = "l1"

    def value(self, w: Array) -> Array:
        return (self.strength * w * xp.sign(w)).sum()  # |w|, with slope 0 at 0

    def change(self, w: Array, step: Array) -> Array:
        return (self.strength * xp.where(w * (w + step) > 0, xp.sign(w) * step, abs(w + step) - abs(w))).sum()

    def gradient(self, w: Array) -> Array:
        return self.strength * xp.sign(w)

    def least_slope(self, w: Array, slope: Array) -> Array:
        return slope + xp.where(w == 0, xp.clip(-slope, -self.strength, self.strength), self.gradient(w))

    def proximal_step(self, w: Array, step: Array, curvature: Array) -> Array:
        reach = self.strength / curvature
        return xp.minimum(xp.maximum(-w, step - reach), step + reach)  # (w + s) - w would round a small step away

    def pull(self, slope: Array) -> Array:
        return abs(slope) / self.strength

    def exact_step(self, w: np.ndarray, slope: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        return minimise_by_signs(matrix, slope.ravel(), w.ravel(), np.broadcast_to(self.strength, w.shape).ravel())
