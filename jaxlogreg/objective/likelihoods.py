"""The link from log odds z to probabilities, each row's loss as a function of z, and the derivatives in z.

For two classes z is (n,) and t is 0, 1 or a proportion. For K > 2, z is (K, n), and t holds class indices
or is (n, K) soft labels. Nothing is computed from a rounded probability, so every value is right at any log odds.
"""

from dataclasses import replace
from typing import TypeAlias

import numpy as np

from jaxlogreg.arrays import Array, constant, is_traced, log1p, pytree, static, xp

# A row that is wrong by more than this, in log odds, keeps the curvature that it has there. Without
# that, a badly fitted row has a slope and no curvature, and Newton's step is infinite.
_WORST_MISFIT = 14.0
SUM_TOLERANCE = 0.01  # on a soft label, which may have been rounded to 16 bits or to a few digits


def _folded(z: Array) -> tuple[Array, Array, Array]:
    """(1 where z > 0 and else 0, the other sign than z's, exp(-|z|))

    `abs` would give autodiff a wrong slope at 0, where fits start, and NumPy's `where` is slower than `exp`.
    """
    step = (z > 0).astype(z.dtype)
    flip = 1 - 2 * step
    return step, flip, xp.exp(flip * z)


def softplus(z: Array) -> Array:
    """ln(1 + exp(z))"""
    return xp.where(z > 0, z, 0) + log1p(_folded(z)[2])


def sigmoids(z: Array) -> tuple[Array, Array]:
    """σ(z) and σ(-z), each to full relative precision."""
    step, _, small = _folded(z)
    return (step + (1 - step) * small) / (1 + small), (1 - step + step * small) / (1 + small)


def softmax(z: Array) -> Array:
    odds = xp.exp(z - constant(z.max(0)))
    return odds / odds.sum(0)


class _Pointwise:
    def loss_and_residual(self, z: Array, t: Array) -> tuple[Array, Array]:
        raise NotImplementedError

    def loss(self, z: Array, t: Array) -> Array:
        return self.loss_and_residual(z, t)[0]

    def residual(self, z: Array, t: Array) -> Array:
        """The derivative of the loss in z."""
        return self.loss_and_residual(z, t)[1]


@pytree
class Bernoulli(_Pointwise):
    """Cross-entropy for two classes."""

    worst_misfit: float = static(default=_WORST_MISFIT)
    smoothing: Array | None = None  # this share of each label is spread evenly over the classes

    n_classes = 2
    class_axis = ()  # the leading shape of z and of the parameters
    curvature_bound = 1 / 4

    def probabilities(self, z: Array) -> Array:
        """(classes, n)"""
        return xp.stack(sigmoids(z)[::-1])

    def log_probabilities(self, z: Array) -> Array:
        return -softplus(xp.stack([z, -z]))

    def likeliest(self, z: Array) -> Array:
        """The index of each row's likeliest class."""
        return (z > 0).astype(np.int32)

    def loss_and_residual(self, z: Array, t: Array) -> tuple[Array, Array]:
        """t ln(1 + exp(-z)) + (1 - t) ln(1 + exp(z)), and y - t."""
        step, flip, small = _folded(z)
        missed = step - self._target(t.astype(z.dtype))
        return missed * z + log1p(small), missed + flip * small / (1 + small)

    def error(self, z: Array, t: Array) -> Array:
        """y - t, quickly and only to absolute precision."""
        return 1 / (1 + xp.exp(-z)) - t

    def curvature(self, z: Array) -> Array:
        """σ(z) σ(-z), which is even and so has no slope at 0 for `abs` to spoil."""
        small = xp.exp(-abs(z))
        return small / (1 + small) ** 2

    def own_curvature(self, z: Array) -> Array:
        """The second derivative in each class's own log odds."""
        return self.curvature(z)

    def spread(self, z: Array, change: Array) -> tuple[Array, Array]:
        """(h, δ), each (..., classes, n), such that Σ h δ² over classes is the curvature along `change`."""
        return self.curvature(z)[None], change[..., None, :]

    def tempered(self, z: Array, t: Array) -> Array:
        """The log odds at which a solver takes the curvature."""
        if t.dtype.kind != "f" and self.smoothing is None:
            sign = 2 * t.astype(z.dtype) - 1
            return sign * xp.maximum(sign * z, -self.worst_misfit)
        t = self._target(t.astype(z.dtype))
        return xp.clip(z, xp.log(t) - self.worst_misfit, self.worst_misfit - xp.log(1 - t))

    def indicators(self, t: Array) -> Array:
        """(classes, n): the share of each row that is in each class."""
        return xp.stack([1 - t, t])

    def is_label(self, t: Array) -> Array:
        return (t >= 0) & (t <= 1)

    def _target(self, t: Array) -> Array:
        return t if self.smoothing is None else t + xp.asarray(self.smoothing, dtype=t.dtype) * (0.5 - t)


@pytree
class Squared(Bernoulli):
    """(t - y)². It is not convex, so its curvature here is Gauss and Newton's."""

    def loss_and_residual(self, z: Array, t: Array) -> tuple[Array, Array]:
        _, error = super().loss_and_residual(z, t)
        return error**2, 2 * error * super().curvature(z)

    def curvature(self, z: Array) -> Array:
        return 2 * super().curvature(z) ** 2


@pytree
class Softmax(_Pointwise):
    """Cross-entropy for K > 2 classes. The methods are those of `Bernoulli`."""

    n_classes: int = static()
    worst_misfit: float = static(default=_WORST_MISFIT)
    smoothing: Array | None = None  # this share of each label is spread evenly over the classes

    curvature_bound = 1 / 2

    @property
    def class_axis(self) -> tuple[int, ...]:
        return (self.n_classes,)

    def probabilities(self, z: Array) -> Array:
        return softmax(z)

    def log_probabilities(self, z: Array) -> Array:
        below = z - z.max(0)
        return below - xp.log(xp.exp(below).sum(0))

    def likeliest(self, z: Array) -> Array:
        return z.argmax(0)

    def loss_and_residual(self, z: Array, t: Array) -> tuple[Array, Array]:
        """ln Σ exp(z) - Σ t z, and y - t. A soft label is taken as its likeliest class, and a correction."""
        own, below = self.indicators(t if t.ndim == 1 else t.argmax(1)), z - constant(z.max(0))
        z_own, others = xp.where(own, below, 0).sum(0), xp.where(own, 0, xp.exp(below))
        rest = others.sum(0)
        loss, residual = log1p(rest + xp.expm1(z_own)) - z_own, xp.where(own, -rest, others) / (rest + xp.exp(z_own))
        if t.ndim == 1 and self.smoothing is None:
            return loss, residual
        elsewhere = xp.where(own, 0, self._targets(t, z.dtype))
        return loss + (elsewhere * (z_own - below)).sum(0), residual + xp.where(own, elsewhere.sum(0), -elsewhere)

    def error(self, z: Array, t: Array) -> Array:
        return softmax(z) - self.indicators(t)

    def own_curvature(self, z: Array) -> Array:
        y = softmax(z)
        likely = y > 0.75  # at most one class, for which 1 - y would cancel
        return y * xp.where(likely, xp.where(likely, 0, y).sum(0), 1 - y)

    def spread(self, z: Array, change: Array) -> tuple[Array, Array]:
        y = softmax(z)
        change = change - xp.where(y > 0.75, change, 0).sum(-2, keepdims=True)  # or the next line would cancel
        return y, change - (y * change).sum(-2, keepdims=True)

    def tempered(self, z: Array, t: Array) -> Array:
        if t.ndim == 1 and self.smoothing is None:
            return xp.where(self.indicators(t), xp.maximum(z, z.max(0) - self.worst_misfit), z)
        return xp.maximum(z, z.max(0) + xp.log(self._targets(t, z.dtype)) - self.worst_misfit)

    def indicators(self, t: Array) -> Array:
        if t.ndim == 2:
            return t.T
        return t == np.arange(self.n_classes, dtype=np.int8 if self.n_classes < 128 else np.int32)[:, None]

    def is_label(self, t: Array) -> Array:
        if t.ndim == 2:
            return (t.min(1) >= 0) & (abs(t.sum(1) - 1) <= SUM_TOLERANCE)
        return (t >= 0) & (t < self.n_classes) & (t % 1 == 0)

    def _targets(self, t: Array, dtype: np.dtype) -> Array:
        shares = self.indicators(t).astype(dtype)
        return (
            shares
            if self.smoothing is None
            else shares + xp.asarray(self.smoothing, dtype=dtype) * (1 / self.n_classes - shares)
        )


Likelihood: TypeAlias = Bernoulli | Softmax


def cross_entropy(n_classes: int) -> Likelihood:
    return Bernoulli() if n_classes == 2 else Softmax(n_classes)


def smoothed(likelihood: Likelihood, smoothing: Array) -> Likelihood:
    if is_traced(smoothing):
        return replace(likelihood, smoothing=smoothing)
    return replace(likelihood, smoothing=np.float64(smoothing)) if smoothing else likelihood


def likelihood_of(logits: Array) -> Likelihood:
    """For log odds as users hold them: (N,), or (N, K)."""
    return Bernoulli() if logits.ndim == 1 else Softmax(logits.shape[1])


def probabilities_of(logits: Array) -> Array:
    """(N, K)"""
    return likelihood_of(logits).probabilities(logits.T).T


def log_probabilities_of(logits: Array) -> Array:
    return likelihood_of(logits).log_probabilities(logits.T).T


def likeliest_of(logits: Array) -> Array:
    return likelihood_of(logits).likeliest(logits.T)
