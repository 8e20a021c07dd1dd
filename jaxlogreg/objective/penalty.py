"""The penalty: (l2 / 2) ‖w‖² + l1 ‖w‖₁."""

import numpy as np

from jaxlogreg.arrays import Array, pytree, xp


@pytree
class Penalty:
    """Each strength is one number, or one for each entry along the last axis of w."""

    l2: Array
    l1: Array | None = None  # None promises a smooth objective

    def value(self, w: Array) -> Array:
        ridge = (self.l2 * w * w).sum() / 2
        return ridge if self.l1 is None else ridge + (self.l1 * w * xp.sign(w)).sum()  # |w|, with slope 0 at 0

    def smooth_gradient(self, w: Array) -> Array:
        return self.l2 * w

    def gradient(self, w: Array) -> Array:
        return self.smooth_gradient(w) + (0 if self.l1 is None else self.l1 * xp.sign(w))

    def least_slope(self, w: Array, smooth_gradient: Array) -> Array:
        """The objective's smallest subgradient, which is zero at the optimum."""
        if self.l1 is None:
            return smooth_gradient
        return smooth_gradient + xp.where(w == 0, xp.clip(-smooth_gradient, -self.l1, self.l1), self.l1 * xp.sign(w))

    def first_order_change(self, w: Array, step: Array, smooth_gradient: Array) -> Array:
        """The objective's change from `w` to `w + step`, with its smooth part taken as linear."""
        if self.l1 is None:
            return (smooth_gradient * step).sum()
        growth = xp.where(w * (w + step) > 0, xp.sign(w) * step, abs(w + step) - abs(w))  # of |w|, without cancelling
        return (smooth_gradient * step + self.l1 * growth).sum()

    def for_theta(self, n_features: int, fit_intercept: bool, dtype: np.dtype) -> "Penalty":
        """With a strength for the intercept too: none, or one that pins an absent intercept at zero."""

        def extended(strength: Array, last: float) -> Array:
            return xp.concatenate([xp.broadcast_to(strength, (n_features,)).astype(dtype), np.full(1, last, dtype)])

        return Penalty(extended(self.l2, not fit_intercept), None if self.l1 is None else extended(self.l1, 0))
