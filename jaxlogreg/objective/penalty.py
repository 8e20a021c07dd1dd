"""The penalty: the ridge (l2 / 2) ‖w‖², and at most one part that is not smooth, such as l1 ‖w‖₁.

w is (M, K, P). A strength is (M, 1, P), with an entry for each column, and a value is (M, 1, 1).
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Self

import jax
import numpy as np

from jaxlogreg.arrays import Array, pytree, xp
from jaxlogreg.members import dot


@pytree
class Nonsmooth(ABC):
    """A convex penalty with corners, at which it holds coefficients exactly. It is proportional to `strength`.

    As users give it, each array field is one number, or has an entry for each feature.
    """

    strength: Array

    @property
    @abstractmethod
    def name(self) -> str:
        """What messages and summaries call it."""

    @abstractmethod
    def value(self, w: Array) -> Array: ...

    @abstractmethod
    def change(self, w: Array, step: Array) -> Array:
        """Return value(w + step) - value(w), without cancelling."""

    @abstractmethod
    def gradient(self, w: Array) -> Array:
        """Return its gradient, and zero at a corner."""

    @abstractmethod
    def least_slope(self, w: Array, slope: Array) -> Array:
        """Return the shortest vector that is `slope` plus a subgradient at w."""

    @abstractmethod
    def proximal_step(self, w: Array, step: Array, curvature: Array) -> Array:
        """Return the s that minimises Σ curvature (s - step)² / 2 + value(w + s). It is exactly -w for a zero."""

    @abstractmethod
    def entry_ratio(self, slope: Array) -> Array:
        """Return the strength that would just hold each coefficient at zero, over the strength that it has."""

    def is_free(self, w: Array) -> Array:
        """Return whether each coefficient is away from the corners, and so moves when the data do."""
        return (w != 0) | (self.strength == 0)

    def project(self, w: Array) -> Array:
        """Return the nearest coefficients that it allows."""
        return w

    @property
    def selects(self) -> bool:
        """Whether it sets coefficients to zero, which projecting cannot do."""
        return True

    @property
    def has_corners(self) -> Array:
        """Whether it bears on each column at all."""
        return self.strength > 0

    @property
    def confines(self) -> Array:
        """Whether it keeps each column's coefficients from growing without end."""
        return self.strength > 0

    @property
    def has_bounds(self) -> bool:
        """Whether it forbids some values of a coefficient. If so, it must answer the next two as well."""
        return False

    def faces_a_bound(self, w: Array) -> Array:
        """Return whether each coefficient would meet a bound if it grew away from zero."""
        return np.False_

    def without_room(self, w: Array) -> Self:
        """Return it with each finite bound moved in to `w`."""
        return self

    def needless_shift(self, w: Array, mean: Array, l2: Array) -> Array:
        """Return as much of w's `mean` over the classes as is sure not to be needed, beside the ridge `l2`."""
        return xp.where(self.has_corners, 0, mean)

    def on_the_intercept(self) -> Self:
        """Return the fields of a column that it leaves alone."""
        return jax.tree.map(lambda _: 0, self)

    def exact_step(self, w: np.ndarray, slope: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """Return the s that minimises slope · s + s · matrix s / 2 + value(w + s), flattened, for one member in NumPy.

        NaN leaves it to proximal steps, which are slow where columns are alike.
        """
        return np.full(w.size, np.nan)

    def response(self, w: Array, curvature: Array, forces: Array) -> Array:
        """Return (diag(curvature) + its Hessian at w)⁻¹ times each of (R, M, K, P) `forces`.

        A penalty that is curved between its corners takes quicker steps if it says so here.
        """
        return forces / curvature

    def with_companions(self, chosen: Array) -> Array:
        """Return flags on the `chosen` columns, (1, 1, P), and on those that enter and leave with them."""
        return chosen

    def on_features(self, columns: np.ndarray) -> Self:
        """Answer `penalty=`, which passes the number of the data's column that each feature is from."""
        return self


@pytree
class Penalty:
    l2: Array
    nonsmooth: Nonsmooth | None = None

    @property
    def is_smooth(self) -> bool:
        return self.nonsmooth is None

    @property
    def selects(self) -> bool:
        """Whether it sets coefficients to zero."""
        return self.nonsmooth is not None and self.nonsmooth.selects

    @property
    def strength(self) -> Array:
        """The strength of the part that is not smooth."""
        return 0 * self.l2 if self.nonsmooth is None else self.nonsmooth.strength

    @property
    def has_corners(self) -> Array:
        return np.False_ if self.nonsmooth is None else self.nonsmooth.has_corners

    @property
    def unconfined(self) -> Array:
        """Whether each feature's coefficients could grow without end, (M, 1, D)."""
        return (self.l2 == 0 if self.nonsmooth is None else (self.l2 == 0) & ~self.nonsmooth.confines)[..., :-1]

    @property
    def has_bounds(self) -> bool:
        return self.nonsmooth is not None and self.nonsmooth.has_bounds

    def faces_a_bound(self, w: Array) -> Array:
        return np.False_ if self.nonsmooth is None else self.nonsmooth.faces_a_bound(w)

    def without_room(self, w: Array) -> "Penalty":
        return self if self.nonsmooth is None else Penalty(self.l2, self.nonsmooth.without_room(w))

    def value(self, w: Array) -> Array:
        ridge = dot(self.l2 * w, w) / 2
        return ridge if self.nonsmooth is None else ridge + self.nonsmooth.value(w)

    def gradient(self, w: Array) -> Array:
        return self.l2 * w + (0 if self.nonsmooth is None else self.nonsmooth.gradient(w))

    def least_slope(self, w: Array, smooth_gradient: Array) -> Array:
        """Return the objective's smallest subgradient, which is zero at the optimum."""
        return smooth_gradient if self.nonsmooth is None else self.nonsmooth.least_slope(w, smooth_gradient)

    def linear_change(self, w: Array, step: Array, smooth_gradient: Array) -> Array:
        """Return the objective's change from w to w + step, with its smooth part taken as linear."""
        linear = dot(smooth_gradient, step)
        return linear if self.nonsmooth is None else linear + self.nonsmooth.change(w, step)

    def is_free(self, w: Array) -> Array:
        return np.ones(w.shape, bool) if self.nonsmooth is None else self.nonsmooth.is_free(w)

    def project(self, w: Array) -> Array:
        return w if self.nonsmooth is None else self.nonsmooth.project(w)

    def needless_shift(self, w: Array) -> Array:
        """Return what can be taken from every class alike, (M, 1, P). It changes no probability, and has a cost."""
        mean = w.mean(-2, keepdims=True)
        return mean if self.nonsmooth is None else self.nonsmooth.needless_shift(w, mean, self.l2)

    def centred(self, w: Array) -> Array:
        """Return w less its `needless_shift`. Under a smooth penalty it then sums to zero over the classes."""
        return w if w.shape[-2] == 1 else self.project(w - self.needless_shift(w))

    def snapped(self, w: Array, eps: float) -> Array:
        """Return w with each coefficient exactly on the edge of what is allowed, if only rounding has kept it off."""
        for side in (-eps, eps) if self.nonsmooth else ():
            nudged = w + side * abs(w)
            w = xp.where(self.project(nudged) == nudged, w, self.project(nudged))
        return w

    def scaled(self, l2_by: Array, strength_by: Array) -> "Penalty":
        """Return it with its strengths multiplied."""
        return Penalty(self.l2 * l2_by, self.nonsmooth).with_strength(self.strength * strength_by)

    def with_strength(self, strength: Array) -> "Penalty":
        return Penalty(self.l2, self.nonsmooth and replace(self.nonsmooth, strength=strength))

    def for_theta(self, n_features: int, fit_intercept: bool) -> "Penalty":
        """Return it with fields of shape (1, 1, P). The intercept goes free, unless it is absent and pinned at 0."""
        if np.ndim(self.l2) == 3:
            return self

        def extended(by_feature: Array, last: float) -> Array:
            by_feature = xp.broadcast_to(by_feature, (1, 1, n_features))
            return xp.concatenate([by_feature, np.full((1, 1, 1), last, by_feature.dtype)], axis=-1)

        nonsmooth = self.nonsmooth and jax.tree.map(extended, self.nonsmooth, self.nonsmooth.on_the_intercept())
        return Penalty(extended(1.0 * self.l2, not fit_intercept), nonsmooth)
