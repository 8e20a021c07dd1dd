"""The objective's sums over a block of rows with log odds z, and their derivatives, written by hand."""

from typing import Any

import jax

from jaxlogreg.arrays import Array, inner, matmul
from jaxlogreg.data.block import Block
from jaxlogreg.objective.likelihoods import Likelihood


def data_loss(block: Block, likelihood: Likelihood, z: Array) -> Array:
    """Σ weight · loss(z, t)"""
    return inner(block.weight, likelihood.loss(z, block.y))  # in a batch, `matmul` is far slower


def data_gradient(block: Block, likelihood: Likelihood, z: Array) -> Array:
    """Σ weight (y - t) x"""
    return block.transposed_times(block.weight * likelihood.residual(z, block.y))


def data_hessian(block: Block, likelihood: Likelihood, z: Array) -> Array:
    """Σ weight σ(z) σ(-z) x xᵀ, (P, P), in the order of `theta.ravel()`."""
    x, h = block.to_array(), block.weight * likelihood.curvature(z)
    precision = getattr(block.X, "precision", None)
    if not likelihood.class_axis:
        return weighted_gram(x, h, precision)
    by_class_pair = jax.lax.map(jax.vmap(lambda h: weighted_gram(x, h, precision)), h)
    size = len(h) * x.shape[1]
    return by_class_pair.transpose(0, 2, 1, 3).reshape(size, size)


def loss_and_gradient(block: Block, likelihood: Likelihood, theta: Array) -> tuple[Array, Array]:
    z = block.log_odds(theta)
    return data_loss(block, likelihood, z), data_gradient(block, likelihood, z)


def loss_and_autodiff_gradient(block: Block, likelihood: Likelihood, theta: Array) -> tuple[Array, Array]:
    value, gradient = jax.value_and_grad(lambda theta: data_loss(block, likelihood, block.log_odds(theta)))(theta)
    return value, gradient


def weighted_gram(x: Array, h: Array, precision: Any = None) -> Array:
    """Σ h x xᵀ"""
    n_rows, width = x.shape
    if width <= 12:  # a batch of fits then shares the outer products, and is one matrix product
        return matmul(h, (x[:, :, None] * x[:, None, :]).reshape(n_rows, -1), precision).reshape(width, width)
    return matmul(x.T * h, x, precision)
