"""The objective's sums over a block of rows, and their derivatives, written by hand.

theta is (M, K, P) and the log odds z are (M, K, n), for M members, K outputs, P = D + 1 parameters and n rows.
"""

import numpy as np

from jaxlogreg.arrays import Array, matmul, weighted_gram, xp
from jaxlogreg.data.block import Block
from jaxlogreg.members import dot
from jaxlogreg.objective.likelihoods import Likelihood


def data_loss(block: Block, likelihood: Likelihood, z: Array) -> Array:
    """Return Σ weight · loss(z, t), (M, 1, 1)."""
    return dot(block.weight, likelihood.of_rows(z, block.y))


def loss_and_gradient(block: Block, likelihood: Likelihood, theta: Array) -> tuple[Array, Array]:
    """Return Σ weight · loss(z, t) and Σ weight (y - t) x. This is a pass, and a fused kernel would replace it."""
    loss, residual = likelihood.loss_and_residual(block.log_odds(theta), block.y)
    return dot(block.weight, loss), block.transposed_times(block.weight * residual)


def data_hessian(block: Block, likelihood: Likelihood, theta: Array) -> Array:
    """Return Σ weight y (1 - y) x xᵀ, or for K > 2 classes Σ weight (diag(y) - y yᵀ) ⊗ x xᵀ. It is (M, K P, K P)."""
    return hessian_at_logits(block, likelihood, block.log_odds(theta))


def hessian_at_logits(block: Block, likelihood: Likelihood, z: Array) -> Array:
    """Return `data_hessian` where the block's rows have the log odds z."""
    z = likelihood.tempered(z, block.y)
    own = block.weight * likelihood.curvature(z)
    if likelihood.outputs == 1:
        return block.gram(own)
    x, precision = block.to_array(), getattr(block.X, "precision", None)
    by_class = (-1, likelihood.outputs, x.shape[1])
    between = weighted_gram(outer_by_row(likelihood.probabilities(z), x), block.weight, precision)
    within = matmul(outer_by_row(own, x).mT, x, precision).reshape(*by_class, 1, x.shape[1])
    same_class = np.eye(likelihood.outputs, dtype=bool)[:, None, :, None]
    return xp.where(same_class, within, -between.reshape(*by_class, *by_class[1:])).reshape(between.shape)


def column_moments(block: Block) -> tuple[Array, Array]:
    """Return Σ weight (x, 1) and Σ weight (x², 1), each (M, 1, P), whether or not the model has an intercept."""
    block = Block(block.X, block.y, block.weight, block.offset, constant=1)
    return block.transposed_times(block.weight), block.squared().transposed_times(block.weight)


def outer_by_row(by_class: Array, x: Array) -> Array:
    """Return each row's outer product: (M, K, n) and (n, P) -> (M, n, K P)."""
    return (by_class.mT[..., None] * x[:, None, :]).reshape(len(by_class), len(x), -1)
