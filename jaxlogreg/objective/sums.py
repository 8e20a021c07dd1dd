"""The objective's sums over a block of rows with log odds z, and their derivatives, written by hand."""

import jax
import numpy as np

from jaxlogreg.arrays import Array, inner, matmul, weighted_gram, xp
from jaxlogreg.data.block import Block
from jaxlogreg.objective.likelihoods import Likelihood


def data_loss(block: Block, likelihood: Likelihood, z: Array) -> Array:
    """Σ weight · loss(z, t)"""
    return inner(block.weight, likelihood.loss(z, block.y))


def loss_and_gradient(block: Block, likelihood: Likelihood, theta: Array) -> tuple[Array, Array]:
    """Σ weight · loss(z, t) and Σ weight (y - t) x: a pass. A fused kernel would replace this function."""
    loss, residual = likelihood.loss_and_residual(block.log_odds(theta), block.y)
    return inner(block.weight, loss), block.transposed_times(block.weight * residual)


def loss_and_autodiff_gradient(block: Block, likelihood: Likelihood, theta: Array) -> tuple[Array, Array]:
    value, gradient = jax.value_and_grad(lambda theta: data_loss(block, likelihood, block.log_odds(theta)))(theta)
    return value, gradient


def data_hessian(block: Block, likelihood: Likelihood, z: Array) -> Array:
    """Σ weight σ(z) σ(-z) x xᵀ, or Σ weight (diag(y) - y yᵀ) ⊗ x xᵀ. It is (P, P), in the order of `theta.ravel()`."""
    own = block.weight * likelihood.own_curvature(z)
    if not likelihood.class_axis:
        return block.gram(own)
    x, precision = block.to_array(), getattr(block.X, "precision", None)
    n_classes, width = len(z), x.shape[1]
    between = weighted_gram(outer_by_row(likelihood.probabilities(z), x), block.weight, precision)
    within = matmul(outer_by_row(own, x).T, x, precision).reshape(n_classes, width, 1, width)
    same_class = np.eye(n_classes, dtype=bool)[:, None, :, None]
    return xp.where(same_class, within, -between.reshape(n_classes, width, n_classes, width)).reshape(between.shape)


def outer_by_row(by_class: Array, x: Array) -> Array:
    """(K, n) and (n, D) -> (n, K D)"""
    return (by_class.T[:, :, None] * x[:, None, :]).reshape(len(x), -1)
