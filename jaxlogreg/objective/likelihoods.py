"""The link from log odds z to probabilities y, each row's loss as a function of z, and its derivatives in z.

z is (..., K, n), where K is 1 for two classes. The labels t are (..., 1, n): 0, 1 or a proportion for two classes, and
class indices for more. Soft labels are (..., K, n). Nothing is computed from a rounded probability, so every value is
right at any log odds.
"""

from dataclasses import replace
from typing import TypeAlias

import numpy as np

from jaxlogreg.arrays import Array, is_traced, pytree, static, stop_gradient, xp
from jaxlogreg.data.block import rows_last

# A row that is wrong by more than this, in log odds, keeps the curvature that it has there. Without
# that, a badly fitted row has a slope and no curvature, and Newton's step is infinite.
_WORST_MISFIT = 14.0
_CERTAIN = 40.0  # log odds beyond which ln(1 + exp(z)) is z, to the last digit
_LIKELY = 0.75  # at most one class has a probability above this, and only for that one would 1 - y cancel
SUM_TOLERANCE = 0.01  # on a soft label, which may have been rounded to 16 bits or to a few digits


def _folded(z: Array) -> tuple[Array, Array, Array]:
    """Return (1 where z > 0 and else 0, the other sign than z's, exp(-|z|)).

    `abs` would give autodiff a wrong slope at 0, where fits start, and NumPy's `where` is slower than `exp`.
    """
    step = (z > 0).astype(z.dtype)
    flip = 1 - 2 * step
    return step, flip, xp.exp(flip * z)


def softplus(z: Array) -> Array:
    """Return ln(1 + exp(z))."""
    return xp.where(z > 0, z, 0) + xp.log1p(_folded(z)[2])


def sigmoids(z: Array) -> tuple[Array, Array]:
    """Return σ(z) and σ(-z), each to full relative precision."""
    step, _, small = _folded(z)
    return (step + (1 - step) * small) / (1 + small), (1 - step + step * small) / (1 + small)


def over_classes(array: Array) -> Array:
    """Return the sum over classes, (..., 1, n)."""
    return array if array.shape[-2] == 1 else array.sum(-2, keepdims=True)


def _below_the_largest(z: Array) -> Array:
    return z - stop_gradient(z.max(-2, keepdims=True))


@pytree
class Bernoulli:
    """The cross-entropy of two classes, with y = σ(z)."""

    worst_misfit: float | None = static(default=_WORST_MISFIT)
    smoothing: Array | None = None  # this share of each label is spread evenly over the classes

    n_classes = 2
    outputs = 1  # K
    curvature_bound = 1 / 4

    def probabilities(self, z: Array) -> Array:
        """Return each class's probability, (..., classes, n)."""
        return xp.concatenate(list(sigmoids(z)[::-1]), axis=-2)

    def log_probabilities(self, z: Array) -> Array:
        return -softplus(xp.concatenate([z, -z], axis=-2))

    def likeliest(self, z: Array) -> Array:
        """Return the index of each row's likeliest class, (..., 1, n)."""
        return (z > 0).astype(np.int32)

    def of_rows(self, z: Array, t: Array) -> Array:
        """Return the loss in its plainest form, ln(1 + exp(z)) - t z, for autodiff. It has only absolute precision."""
        return xp.logaddexp(z, 0) - self._target(t.astype(z.dtype)) * z

    def loss_and_residual(self, z: Array, t: Array) -> tuple[Array, Array]:
        """Return the loss t ln(1 + exp(-z)) + (1 - t) ln(1 + exp(z)), and its derivative y - t."""
        if t.dtype.kind != "f" and self.smoothing is None:  # the margin form takes half the work
            sign = 1 - 2 * t.astype(z.dtype)
            misfit = sign * z
            odds = xp.exp(capped := xp.minimum(misfit, _CERTAIN))
            return xp.log1p(odds) + (misfit - capped), sign * odds / (1 + odds)
        step, flip, small = _folded(z)
        missed = step - self._target(t.astype(z.dtype))
        return missed * z + xp.log1p(small), missed + flip * small / (1 + small)

    def error(self, z: Array, t: Array) -> Array:
        """Return y - t, quickly and only to absolute precision."""
        return 1 / (1 + xp.exp(-z)) - t

    def curvature(self, z: Array) -> Array:
        """Return the second derivative in each class's own log odds, y (1 - y).

        It is even in z, and so has no slope at 0 for `abs` to spoil.
        """
        small = xp.exp(-abs(z))
        return small / (1 + small) ** 2

    def curvature_along(self, z: Array, change: Array) -> tuple[Array, Array]:
        """Return (h, δ) such that Σ h δ², over classes, is the second derivative along a `change` in z."""
        return self.curvature(z), change

    def tempered(self, z: Array, t: Array) -> Array:
        """Return the log odds at which a solver takes the curvature. See `_WORST_MISFIT`."""
        if self.worst_misfit is None:
            return z
        if t.dtype.kind != "f" and self.smoothing is None:
            sign = 2 * t.astype(z.dtype) - 1
            return sign * xp.maximum(sign * z, -self.worst_misfit)
        t = self._target(t.astype(z.dtype))
        return xp.clip(z, xp.log(t) - self.worst_misfit, self.worst_misfit - xp.log(1 - t))

    def indicators(self, t: Array) -> Array:
        """Return the share of each row that is in each class, (..., classes, n)."""
        return xp.concatenate([1 - t, t], axis=-2)

    def is_label(self, t: Array) -> Array:
        return (t >= 0) & (t <= 1)

    def _target(self, t: Array) -> Array:
        return t if self.smoothing is None else t + xp.asarray(self.smoothing, dtype=t.dtype) * (0.5 - t)


@pytree
class Squared(Bernoulli):
    """The loss (t - y)². It is not convex, so its curvature here is Gauss and Newton's."""

    def of_rows(self, z: Array, t: Array) -> Array:
        return self.loss_and_residual(z, t)[0]

    def loss_and_residual(self, z: Array, t: Array) -> tuple[Array, Array]:
        _, error = super().loss_and_residual(z, t)
        return error**2, 2 * error * super().curvature(z)

    def curvature(self, z: Array) -> Array:
        return 2 * super().curvature(z) ** 2


@pytree
class Softmax:
    """The cross-entropy of K > 2 classes, with y = exp(z) / Σ exp(z). The methods are those of `Bernoulli`."""

    n_classes: int = static()
    worst_misfit: float | None = static(default=_WORST_MISFIT)
    smoothing: Array | None = None

    curvature_bound = 1 / 2

    @property
    def outputs(self) -> int:
        return self.n_classes

    def probabilities(self, z: Array) -> Array:
        odds = xp.exp(_below_the_largest(z))
        return odds / over_classes(odds)

    def log_probabilities(self, z: Array) -> Array:
        below = _below_the_largest(z)
        return below - xp.log(over_classes(xp.exp(below)))

    def likeliest(self, z: Array) -> Array:
        """Of classes that tie it is the first. On a CPU, `argmax` across rows takes several times as long as this."""
        classes = np.arange(self.n_classes, dtype=np.float32)[:, None]
        candidates = xp.where(z == z.max(-2, keepdims=True), classes, classes[-1])
        return candidates.min(-2, keepdims=True).astype(np.int32)

    def of_rows(self, z: Array, t: Array) -> Array:
        below = _below_the_largest(z)
        return xp.log(over_classes(xp.exp(below))) - over_classes(self._targets(t, z.dtype) * below)

    def loss_and_residual(self, z: Array, t: Array) -> tuple[Array, Array]:
        """Return ln Σ exp(z) - Σ t z, and y - t. A soft label is taken as its likeliest class, and a correction."""
        soft, below = t.shape[-2] > 1, _below_the_largest(z)
        own = self.indicators(self.likeliest(t) if soft else t)
        z_own, others = over_classes(xp.where(own, below, 0)), xp.where(own, 0, xp.exp(below))
        rest = over_classes(others)
        loss, residual = xp.log1p(rest + xp.expm1(z_own)) - z_own, xp.where(own, -rest, others) / (rest + xp.exp(z_own))
        if not soft and self.smoothing is None:
            return loss, residual
        elsewhere = xp.where(own, 0, self._targets(t, z.dtype))
        loss = loss + over_classes(elsewhere * (z_own - below))
        return loss, residual + xp.where(own, over_classes(elsewhere), -elsewhere)

    def error(self, z: Array, t: Array) -> Array:
        return self.probabilities(z) - self.indicators(t)

    def curvature(self, z: Array) -> Array:
        y = self.probabilities(z)
        return y * xp.where(y > _LIKELY, over_classes(xp.where(y > _LIKELY, 0, y)), 1 - y)

    def curvature_along(self, z: Array, change: Array) -> tuple[Array, Array]:
        y = self.probabilities(z)
        change = change - over_classes(xp.where(y > _LIKELY, change, 0))  # or the next line would cancel
        return y, change - over_classes(y * change)

    def tempered(self, z: Array, t: Array) -> Array:
        if self.worst_misfit is None:
            return z
        least = z.max(-2, keepdims=True) - self.worst_misfit
        if t.shape[-2] == 1 and self.smoothing is None:
            return xp.where(self.indicators(t), xp.maximum(z, least), z)
        return xp.maximum(z, least + xp.log(self._targets(t, z.dtype)))

    def indicators(self, t: Array) -> Array:
        if t.shape[-2] > 1:
            return t
        return t == np.arange(self.n_classes, dtype=np.int8 if self.n_classes < 128 else np.int32)[:, None]

    def is_label(self, t: Array) -> Array:
        if t.shape[-2] > 1:
            return (t.min(-2, keepdims=True) >= 0) & (abs(over_classes(t) - 1) <= SUM_TOLERANCE)
        return (t >= 0) & (t < self.n_classes) & (t % 1 == 0)

    def _targets(self, t: Array, dtype: np.dtype) -> Array:
        shares = self.indicators(t).astype(dtype)
        if self.smoothing is None:
            return shares
        return shares + xp.asarray(self.smoothing, dtype=dtype) * (1 / self.n_classes - shares)


Likelihood: TypeAlias = Bernoulli | Softmax


def cross_entropy(n_classes: int) -> Likelihood:
    return Bernoulli() if n_classes == 2 else Softmax(n_classes)


def smoothed(likelihood: Likelihood, smoothing: Array) -> Likelihood:
    """Return the likelihood with label smoothing, unless that is known to be zero."""
    if is_traced(smoothing):
        return replace(likelihood, smoothing=smoothing)
    return replace(likelihood, smoothing=np.float64(smoothing)) if smoothing else likelihood


def untempered(likelihood: Likelihood) -> Likelihood:
    """Return the likelihood whose curvature is the true one, however badly a row is fitted."""
    return replace(likelihood, worst_misfit=None)


def likelihood_of(z: Array) -> Likelihood:
    """Return the cross-entropy that suits log odds of shape (..., K, n)."""
    return Bernoulli() if z.shape[-2] == 1 else Softmax(z.shape[-2])


def probabilities_of(logits: Array) -> Array:
    """Return (N, classes) probabilities, from log odds as users hold them: (N,), or (N, K)."""
    return likelihood_of(z := rows_last(logits)).probabilities(z)[0].T


def log_probabilities_of(logits: Array) -> Array:
    return likelihood_of(z := rows_last(logits)).log_probabilities(z)[0].T


def likeliest_of(logits: Array) -> Array:
    return likelihood_of(z := rows_last(logits)).likeliest(z)[0, 0]
