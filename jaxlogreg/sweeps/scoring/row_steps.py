"""The Newton step that leaves one row out, for each row of a block.

When a row is left out, its log odds move by q (I - W q)⁻¹ g. Here g and W are the first two derivatives of the row's
loss in its log odds, and q = x H⁻¹ xᵀ, where H is the Hessian of the free coefficients. W q is the row's leverage.

H⁻¹ is given as Σ variance · d dᵀ over R directions d. M fits share the directions, and each fit has its own variances.
With K > 2 classes only the differences between classes matter, so g, W and q have C = K - 1 contrasts. For two classes
C is 1.
"""

from itertools import combinations_with_replacement

import jax
import numpy as np

from jaxlogreg.arrays import Array, in_jax, matmul, matmul_transposed, xp
from jaxlogreg.data.block import Block
from jaxlogreg.objective.likelihoods import Likelihood
from jaxlogreg.objective.params import sum_to_zero
from jaxlogreg.runtime import costs


def contrasts(basis: np.ndarray) -> np.ndarray:
    """Return the directions with each class measured from the last: (R, K, P) -> (1, C, R, P)."""
    differences = basis if basis.shape[1] == 1 else basis[:, :-1] - basis[:, -1:]
    return np.ascontiguousarray(differences.swapaxes(0, 1))[None]


def curvatures_along(block: Block, likelihood: Likelihood, theta: Array, directions: Array) -> Array:
    """Return the curvature of each fit's loss along each direction, (1, M, R).

    It is Σ uᵀ W u over the rows, where u = x · direction. theta is (1, M, K, P).
    """
    W = _row_hessians(block, likelihood, block.log_odds(theta)[0])
    u = block.times(directions)[0]
    curvatures: Array = 0
    for a, b in combinations_with_replacement(range(len(u)), 2):
        copies = 1 if a == b else 2  # W is symmetric
        curvatures = curvatures + matmul_transposed(copies * W[:, a, b], u[a] * u[b])
    return xp.asarray(curvatures)[None]


def left_out(block: Block, likelihood: Likelihood, theta: Array, directions: Array, variances: Array) -> Array:
    """Return each row's log odds, their shift when the row is left out, and its leverage, joined as (1, M, 2 K + 1, n).

    The variances are (M, R). For K > 2 the leverage is √tr (W q)², which is at least the largest eigenvalue of W q.
    """
    z = block.log_odds(theta)[0]
    g = block.weight * likelihood.loss_and_residual(z, block.y)[1]
    W = _row_hessians(block, likelihood, z)
    if likelihood.outputs == 1:
        q = _row_variances(block, directions, variances)[:, 0]
        leverage = W[:, 0] * q
        shift = q * g / xp.maximum(1 - leverage, np.finfo(z.dtype).eps)
        return xp.concatenate([z, shift, leverage], axis=1)[None]
    if likelihood.outputs <= costs.FEW_CLASSES:
        q = _row_variances(block, directions, variances)
        Wq = (W[:, :, :, None] * q[:, None]).sum(2)
        shift = (_downdated(q, likelihood.probabilities(z), block.weight) * g[:, None, :-1]).sum(2)
    else:
        Wq, shift = _row_by_row(block, directions, W, g[:, :-1])
    shift = sum_to_zero(xp.concatenate([shift, xp.zeros_like(shift[:, :1])], axis=1))
    leverage = xp.sqrt(abs((Wq * Wq.swapaxes(1, 2)).sum((1, 2))))[:, None]
    return xp.concatenate([z, shift, leverage], axis=1)[None]


def _row_hessians(block: Block, likelihood: Likelihood, z: Array) -> Array:
    """Return the Hessian of each row's loss in its log odds z: (M, K, n) -> (M, C, C, n).

    It is W = weight · (diag(y) - y yᵀ), where y holds the predicted probabilities.
    """
    diagonal = block.weight * likelihood.curvature(z)
    if likelihood.outputs == 1:
        return diagonal[:, None]
    y = likelihood.probabilities(z)[:, :-1]
    same_class = np.eye(likelihood.outputs - 1, dtype=bool)[..., None]
    return xp.where(same_class, diagonal[:, None, :-1], -block.weight * y[:, None] * y[:, :, None])


def _row_variances(block: Block, directions: Array, variances: Array) -> Array:
    """Return q = Σ variance · u uᵀ over the directions, (M, C, C, n), where u = x · direction."""
    u = block.times(directions)[0]
    indices = range(len(u))
    upper = {(a, b): matmul(variances, u[a] * u[b]) for a, b in combinations_with_replacement(indices, 2)}
    rows_of_q = [xp.stack([upper[min(a, b), max(a, b)] for b in indices], axis=1) for a in indices]
    return xp.stack(rows_of_q, axis=1)


def _downdated(q: Array, y: Array, weight: Array) -> Array:
    """Return q (I - W q)⁻¹, which is (q⁻¹ - W)⁻¹, by Sherman and Morrison's formula.

    W is the sum over classes k of weight · y_k a aᵀ, with a = e_k - y, and the terms are taken away one at a time.
    """
    for k, unit in enumerate(np.eye(y.shape[1], dtype=y.dtype)):
        a = xp.sqrt(weight * y[:, k, None]) * (unit[:, None] - y)[:, :-1]
        qa = (q * a[:, None]).sum(2)
        rest = xp.maximum(1 - (a * qa).sum(1, keepdims=True), np.finfo(y.dtype).eps)
        q = q + qa[:, None] * (qa / rest)[:, :, None]
    return q


def _row_by_row(block: Block, directions: Array, W: Array, g: Array) -> tuple[Array, Array]:
    """Return (W q, q (I - W q)⁻¹ g) for a single fit, whose variances are all 1."""
    _, n_contrasts, n_directions, width = directions.shape
    x = block.to_array()
    u = matmul_transposed(x, directions.reshape(-1, width)).reshape(len(x), n_contrasts, n_directions)
    q = matmul(u, u.mT)
    identity = np.eye(n_contrasts, dtype=g.dtype)
    Wq = matmul(W[0].T.copy(), q)
    solve = (jax.numpy if in_jax(Wq) else np).linalg.solve
    shift = matmul(q, solve((1 + np.finfo(g.dtype).eps) * identity - Wq, g.T))
    return xp.moveaxis(Wq, 0, -1)[None], shift.T
