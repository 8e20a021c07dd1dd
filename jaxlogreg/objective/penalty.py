"""The penalty: (l2 / 2) ‖w‖², and a part that sets coefficients to zero, such as l1 ‖w‖₁."""

from dataclasses import replace

import jax
import numpy as np

from jaxlogreg.arrays import Array, inner, pytree, xp
from jaxlogreg.objective.sparsity import Sparsity


@pytree
class Penalty:
    l2: Array  # one number, or one for each column of w
    sparsity: Sparsity | None = None

    @property
    def is_smooth(self) -> bool:
        return self.sparsity is None

    @property
    def kinks(self) -> Array:
        """For each column, the strength with which it is held at zero."""
        return 0 * self.l2 if self.sparsity is None else self.sparsity.strength

    @property
    def spares(self) -> Array:
        """Whether each column goes unpenalised."""
        return self.l2 + self.kinks == 0

    def value(self, w: Array) -> Array:
        ridge = (self.l2 * w * w).sum() / 2
        return ridge if self.sparsity is None else ridge + self.sparsity.value(w)

    def smooth_gradient(self, w: Array) -> Array:
        return self.l2 * w

    def gradient(self, w: Array) -> Array:
        return self.smooth_gradient(w) + (0 if self.sparsity is None else self.sparsity.gradient(w))

    def least_slope(self, w: Array, smooth_gradient: Array) -> Array:
        """The objective's smallest subgradient, which is zero at the optimum."""
        return smooth_gradient if self.sparsity is None else self.sparsity.least_slope(w, smooth_gradient)

    def first_order_change(self, w: Array, step: Array, smooth_gradient: Array) -> Array:
        """The objective's change from `w` to `w + step`, with its smooth part taken as linear."""
        linear = inner(smooth_gradient, step)
        return linear if self.sparsity is None else linear + self.sparsity.change(w, step)

    def with_kinks(self, strength: Array) -> "Penalty":
        return self if self.sparsity is None else Penalty(self.l2, replace(self.sparsity, strength=strength))

    def for_theta(self, n_features: int, fit_intercept: bool, dtype: np.dtype) -> "Penalty":
        """With a strength for the intercept too: none, or one that pins an absent intercept at zero."""

        def extended(by_column: Array, last: float = 0) -> Array:
            by_column = xp.broadcast_to(by_column, (n_features,))
            own = dtype if by_column.dtype.kind == "f" else by_column.dtype
            return xp.concatenate([by_column.astype(own), np.full(1, last, own)])

        return Penalty(extended(1.0 * self.l2, not fit_intercept), jax.tree.map(extended, self.sparsity))
