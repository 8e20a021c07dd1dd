"""Each row's loss as a function of its log odds z, and the derivatives in z.

For two classes z is (n,) and t is 0, 1 or a proportion. For K > 2, z is (K, n) and t holds class indices.
Nothing is computed from a rounded probability, so every value is right at any log odds.
"""

from typing import TypeAlias

import jax
import jax.numpy as jnp

from jaxlogreg.arrays import Array, pytree, static

# A row that is wrong by more than this, in log odds, keeps the curvature that it has there. Without
# that, a badly fitted row has a slope and no curvature, and Newton's step is infinite.
_WORST_MISFIT = 14.0


def _exp_minus_abs(z: Array) -> Array:
    return jnp.exp(jnp.where(z > 0, -z, z))  # abs would give autodiff a wrong slope at 0, where fits start


def softplus(z: Array) -> Array:
    """ln(1 + exp(z))"""
    return jnp.where(z > 0, z, 0) + jnp.log1p(_exp_minus_abs(z))


def sigmoids(z: Array) -> tuple[Array, Array]:
    """σ(z) and σ(-z), each to full relative precision."""
    small = _exp_minus_abs(z)
    return jnp.where(z > 0, 1, small) / (1 + small), jnp.where(z > 0, small, 1) / (1 + small)


@pytree
class Bernoulli:
    """Cross-entropy for two classes."""

    worst_misfit: float = static(default=_WORST_MISFIT)

    n_classes = 2
    class_axis = ()  # the leading shape of z and of the parameters
    curvature_bound = 1 / 4

    def loss(self, z: Array, t: Array) -> Array:
        """t ln(1 + exp(-z)) + (1 - t) ln(1 + exp(z)), with the logarithm that the two share taken once."""
        t = t.astype(z.dtype)
        return jnp.where(z > 0, (1 - t) * z, -t * z) + jnp.log1p(_exp_minus_abs(z))

    def residual(self, z: Array, t: Array) -> Array:
        """y - t"""
        t, (y, not_y) = t.astype(z.dtype), sigmoids(z)
        return (1 - t) * y - t * not_y

    def curvature(self, z: Array) -> Array:
        """σ(z) σ(-z)"""
        y, not_y = sigmoids(z)
        return y * not_y

    def own_curvature(self, z: Array) -> Array:
        """The second derivative in each class's own log odds."""
        return self.curvature(z)

    def spread(self, z: Array, change: Array) -> tuple[Array, Array]:
        """(h, δ), each (..., classes, n), such that Σ h δ² over classes is the curvature along `change`."""
        return self.curvature(z)[None], change[..., None, :]

    def tempered(self, z: Array, t: Array) -> Array:
        """The log odds at which a solver takes the curvature."""
        t = t.astype(z.dtype)
        return jnp.clip(z, jnp.log(t) - self.worst_misfit, self.worst_misfit - jnp.log(1 - t))

    def indicators(self, t: Array) -> Array:
        """(classes, n): the share of each row that is in each class."""
        return jnp.stack([1 - t, t])

    def is_label(self, t: Array) -> Array:
        return (t >= 0) & (t <= 1)


@pytree
class Squared(Bernoulli):
    """(t - y)². It is not convex, so its curvature here is Gauss and Newton's."""

    def loss(self, z: Array, t: Array) -> Array:
        return super().residual(z, t) ** 2

    def residual(self, z: Array, t: Array) -> Array:
        return 2 * super().residual(z, t) * super().curvature(z)

    def curvature(self, z: Array) -> Array:
        return 2 * super().curvature(z) ** 2


@pytree
class Softmax:
    """Cross-entropy for K > 2 classes. The methods are those of `Bernoulli`."""

    n_classes: int = static()
    worst_misfit: float = static(default=_WORST_MISFIT)

    curvature_bound = 1 / 2

    @property
    def class_axis(self) -> tuple[int, ...]:
        return (self.n_classes,)

    def loss(self, z: Array, t: Array) -> Array:
        """ln Σ exp(z) - z_t"""
        own, below = self.indicators(t), z - jax.lax.stop_gradient(z.max(0))
        return jnp.log1p((jnp.exp(below) - own).sum(0)) - jnp.where(own, below, 0).sum(0)

    def residual(self, z: Array, t: Array) -> Array:
        own = self.indicators(t)
        others = jnp.where(own, 0, jax.nn.softmax(z, axis=0))
        return jnp.where(own, -others.sum(0), others)

    def curvature(self, z: Array) -> Array:
        """diag(y) - y yᵀ, (K, K, n)"""
        y = jax.nn.softmax(z, axis=0)
        return jnp.where(jnp.eye(self.n_classes, dtype=bool)[..., None], self.own_curvature(z), -y[:, None] * y)

    def own_curvature(self, z: Array) -> Array:
        y = jax.nn.softmax(z, axis=0)
        likely = y > 0.75  # at most one class, for which 1 - y would cancel
        return y * jnp.where(likely, jnp.where(likely, 0, y).sum(0), 1 - y)

    def spread(self, z: Array, change: Array) -> tuple[Array, Array]:
        y = jax.nn.softmax(z, axis=0)
        change = change - jnp.where(y > 0.75, change, 0).sum(-2, keepdims=True)  # or the next line would cancel
        return y, change - (y * change).sum(-2, keepdims=True)

    def tempered(self, z: Array, t: Array) -> Array:
        return jnp.where(self.indicators(t), jnp.maximum(z, z.max(0) - self.worst_misfit), z)

    def indicators(self, t: Array) -> Array:
        return jnp.arange(self.n_classes)[:, None] == t

    def is_label(self, t: Array) -> Array:
        return (t >= 0) & (t < self.n_classes) & (t % 1 == 0)


Likelihood: TypeAlias = Bernoulli | Softmax


def cross_entropy(n_classes: int) -> Likelihood:
    return Bernoulli() if n_classes == 2 else Softmax(n_classes)
