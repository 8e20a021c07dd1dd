"""Bounds, low ≤ w ≤ high: a penalty that is infinite outside them, and within them L1 or nothing."""

from typing import Any, Self

import numpy as np

from jaxlogreg.arrays import Array, is_traced, pytree, static, xp
from jaxlogreg.members import any_of
from jaxlogreg.objective.lasso import Lasso
from jaxlogreg.objective.penalty import Penalty


@pytree
class Bounds(Lasso):
    """The objective is only ever evaluated within the bounds, so its value and its gradient are those of `Lasso`."""

    low: Array
    high: Array
    with_l1: bool = static()

    @property
    def name(self) -> str:
        return "l1" if self.with_l1 else "bounds"

    @property
    def selects(self) -> bool:
        return self.with_l1

    @property
    def has_corners(self) -> Array:
        return (self.strength > 0) | (self.low > -np.inf) | (self.high < np.inf)

    @property
    def confines(self) -> Array:
        return (self.strength > 0) | ((self.low > -np.inf) & (self.high < np.inf))

    @property
    def has_bounds(self) -> bool:
        return True

    def faces_a_bound(self, w: Array) -> Array:
        return ((w >= 0) & (self.high < np.inf)) | ((w <= 0) & (self.low > -np.inf))

    def without_room(self, w: Array) -> Self:
        low, high = xp.where(self.low > -np.inf, w, -np.inf), xp.where(self.high < np.inf, w, np.inf)
        return type(self)(self.strength, low, high, self.with_l1)

    def needless_shift(self, w: Array, mean: Array, l2: Array) -> Array:
        allowed = xp.clip(mean, (w - self.high).max(-2, keepdims=True), (w - self.low).min(-2, keepdims=True))
        return xp.where((self.strength == 0) & (l2 > 0), allowed, super().needless_shift(w, mean, l2))

    def on_the_intercept(self) -> Self:
        return type(self)(0, -np.inf, np.inf, self.with_l1)

    def value(self, w: Array) -> Array:
        """It is NaN where no w is within the bounds, which a traced call cannot refuse."""
        return super().value(w) + xp.where(any_of(~(self.low <= self.high)), np.float32(np.nan), 0)

    def project(self, w: Array) -> Array:
        """Unlike `clip`, this gives autodiff all of the slope to the bound, for a coefficient that is on it."""
        return xp.where(w <= self.low, self.low, xp.where(w >= self.high, self.high, w))

    def is_free(self, w: Array) -> Array:
        return super().is_free(w) & (w > self.low) & (w < self.high)

    def one_sided_slopes(self, w: Array) -> tuple[Array, Array]:
        left, right = super().one_sided_slopes(w)
        return xp.where(w <= self.low, -np.inf, left), xp.where(w >= self.high, np.inf, right)

    def next_corner(self, w: Array, move: Array) -> Array:
        return np.clip(super().next_corner(w, move), self.low, self.high)

    def proximal_step(self, w: Array, step: Array, curvature: Array) -> Array:
        return xp.clip(super().proximal_step(w, step, curvature), self.low - w, self.high - w)

    def entry_ratio(self, slope: Array) -> Array:
        return xp.maximum(-slope * (self.high > 0), slope * (self.low < 0)) / self.strength


def with_bounds(penalty: Penalty, bounds: Any, n_features: int) -> Penalty:
    """Return the penalty with the keyword `bounds`: (low, high), each a number, one for each feature, or None."""
    if bounds is None:
        return penalty
    if not (isinstance(bounds, tuple | list) and len(bounds) == 2):
        raise ValueError(f"bounds must be (low, high), as in (0, None), but is {bounds!r}")
    if penalty.nonsmooth and type(penalty.nonsmooth) is not Lasso:
        raise ValueError(f"bounds go with l1 and l2, and not with the {penalty.nonsmooth.name} penalty")
    low, high = _side(bounds[0], "low", -np.inf, n_features), _side(bounds[1], "high", np.inf, n_features)
    if not is_traced(low, high):
        for feature in np.flatnonzero(~(low <= high) | (low == np.inf) | (high == -np.inf))[:1]:
            raise ValueError(
                f"no coefficient lies within the bounds of feature {feature}: "
                f"its low is {low[feature]:g}, and its high {high[feature]:g}"
            )
        if np.isinf(low).all() and np.isinf(high).all():
            return penalty
    strength = 0.0 if penalty.nonsmooth is None else penalty.nonsmooth.strength
    return Penalty(penalty.l2, Bounds(strength, low, high, with_l1=penalty.nonsmooth is not None))


def _side(given: Any, name: str, absent: float, n_features: int) -> Array:
    """Return one bound for each feature. None stands for no bound, alone or in a list."""
    if hasattr(given, "keys") and list(given.keys()) != list(range(len(given))):
        raise ValueError(f"the {name} bounds are read by position, and not by name: pass a list")
    if isinstance(given, list | tuple):
        given = [absent if each is None else each for each in given]
    try:
        side = 1.0 * xp.asarray(given) if is_traced(given) else np.asarray(absent if given is None else given, float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the {name} bounds must be numbers or None, but are {given!r}") from error
    if side.shape not in ((), (n_features,)):
        raise ValueError(
            f"the {name} bounds must be a number, or one for each of {n_features} features, but have shape {side.shape}"
        )
    return xp.broadcast_to(side, (n_features,))
