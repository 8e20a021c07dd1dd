"""What the solvers and the training step ask of a loss: its targets, its value, its residual and its curvature.

z is (..., K, n), where K is 1 for two classes. The labels t are (..., 1, n): 0, 1 or a proportion for two classes, and
class indices for more. Soft labels are (..., K, n). The loss itself is in `cross_entropy.py`.
"""

from dataclasses import replace
from typing import TypeAlias

import numpy as np

from jaxlogreg.arrays import Array, is_traced, nonzero, pytree, static, xp
from jaxlogreg.data.block import rows_last
from jaxlogreg.objective.cross_entropy import (
    RowTerms,
    binary_cross_entropy,
    log_probabilities,
    probabilities,
    softmax_cross_entropy,
)

# A row that is wrong by more than this, in log odds, keeps the curvature that it has there. Without
# that, a badly fitted row has a slope and no curvature, and Newton's step is infinite.
_WORST_MISFIT = 14.0
_LIKELY = 0.75  # at most one class has a probability above this, and only for that one would 1 - y cancel
SUM_TOLERANCE = 0.01  # on a soft label, which may have been rounded to 16 bits or to a few digits


def over_classes(array: Array) -> Array:
    """Return the sum over classes, (..., 1, n)."""
    return array if array.shape[-2] == 1 else array.sum(-2, keepdims=True)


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
        return probabilities(z, axis=-2)

    def likeliest(self, z: Array) -> Array:
        """Return the index of each row's likeliest class, (..., 1, n)."""
        return (z > 0).astype(np.int32)

    def of_rows(self, z: Array, t: Array) -> Array:
        """Return each row's loss, (..., 1, n)."""
        return self.loss_and_residual(z, t).loss

    def loss_and_residual(self, z: Array, t: Array) -> RowTerms:
        """Return each row's loss, and its derivative in z."""
        return binary_cross_entropy(z, self.targets(t, z.dtype))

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
        t = self.targets(t, z.dtype)
        return xp.clip(z, xp.log(t) - self.worst_misfit, self.worst_misfit - xp.log(1 - t))

    def indicators(self, t: Array) -> Array:
        """Return the share of each row that is in each class, (..., classes, n)."""
        return xp.concatenate([1 - t, t], axis=-2)

    def is_label(self, t: Array) -> Array:
        return (t >= 0) & (t <= 1)

    def targets(self, t: Array, dtype: np.dtype) -> Array:
        """Return the probabilities that the labels ask for, after any smoothing, in the shape of z."""
        t = t.astype(dtype)
        return t if self.smoothing is None else t + xp.asarray(self.smoothing, dtype=dtype) * (0.5 - t)


@pytree
class Squared(Bernoulli):
    """The loss (t - y)². It is not convex, so its curvature here is Gauss and Newton's."""

    def loss_and_residual(self, z: Array, t: Array) -> RowTerms:
        error = super().loss_and_residual(z, t).residual
        return RowTerms(error**2, 2 * error * super().curvature(z))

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
        return probabilities(z, axis=-2)

    def likeliest(self, z: Array) -> Array:
        """Of classes that tie it is the first. On a CPU, `argmax` across rows takes several times as long as this."""
        classes = np.arange(self.n_classes, dtype=np.float32)[:, None]
        candidates = xp.where(z == z.max(-2, keepdims=True), classes, classes[-1])
        return candidates.min(-2, keepdims=True).astype(np.int32)

    def of_rows(self, z: Array, t: Array) -> Array:
        return self.loss_and_residual(z, t).loss

    def loss_and_residual(self, z: Array, t: Array) -> RowTerms:
        return softmax_cross_entropy(z, self.targets(t, z.dtype), axis=-2)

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
        return xp.maximum(z, least + xp.log(self.targets(t, z.dtype)))

    def indicators(self, t: Array) -> Array:
        if t.shape[-2] > 1:
            return t
        return t == np.arange(self.n_classes, dtype=np.int8 if self.n_classes < 128 else np.int32)[:, None]

    def is_label(self, t: Array) -> Array:
        if t.shape[-2] > 1:
            return (t.min(-2, keepdims=True) >= 0) & (abs(over_classes(t) - 1) <= SUM_TOLERANCE)
        return (t >= 0) & (t < self.n_classes) & (t % 1 == 0)

    def targets(self, t: Array, dtype: np.dtype) -> Array:
        """Class indices become booleans, unless they are smoothed. Soft labels are scaled to sum to 1."""
        shares = self.indicators(t)
        if t.shape[-2] > 1:
            shares = shares.astype(dtype)
            shares = shares / nonzero(over_classes(shares))  # a row of padding is all zeros
        if self.smoothing is None:
            return shares
        shares = shares.astype(dtype)
        return shares + xp.asarray(self.smoothing, dtype=dtype) * (1 / self.n_classes - shares)


Likelihood: TypeAlias = Bernoulli | Softmax


def likelihood_for(n_classes: int) -> Likelihood:
    """Return the cross-entropy of so many classes."""
    return Bernoulli() if n_classes == 2 else Softmax(n_classes)


def count_outputs(n_classes: int) -> int:
    """Return K, the number of logits for each row. Two classes need only one."""
    return n_classes if n_classes > 2 else 1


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
    return likelihood_of_outputs(z.shape[-2])


def likelihood_of_outputs(outputs: int) -> Likelihood:
    """Return the cross-entropy of a model with so many logits for each row."""
    return Bernoulli() if outputs == 1 else Softmax(outputs)


def probabilities_of(logits: Array) -> Array:
    """Return (N, classes) probabilities, from log odds as users hold them: (N,), or (N, K)."""
    return probabilities(rows_last(logits), axis=-2)[0].T


def log_probabilities_of(logits: Array) -> Array:
    return log_probabilities(rows_last(logits), axis=-2)[0].T


def likeliest_of(logits: Array) -> Array:
    return likelihood_of(z := rows_last(logits)).likeliest(z)[0, 0]
