"""The derivatives of the objective in `loss.py`, written by hand. With y = σ(z), or softmax(z), they are

∇L = Σ weight (y - t) x + l2 w + l1 sign(w)
∇²L = Σ weight y (1 - y) x xᵀ + l2 I
"""

import jax
import jax.numpy as jnp

from jaxlogreg.arrays import Array
from jaxlogreg.data.block import Block, rows_last
from jaxlogreg.interface.types import ArrayLike, Features, Numbers, Reduction
from jaxlogreg.matrix.dense import Dense
from jaxlogreg.objective.cross_entropy import cross_entropy
from jaxlogreg.objective.group_lasso import GroupLasso
from jaxlogreg.objective.likelihoods import likelihood_of_outputs, untempered
from jaxlogreg.objective.params import Params
from jaxlogreg.objective.sums import hessian_at_logits
from jaxlogreg.pure.inputs import read_labels, read_penalty
from jaxlogreg.pure.loss import logits_of_each_output, shares_of
from jaxlogreg.pure.products import as_dense, as_matrix, squared_lengths, sum_over_rows


def gradient(
    params: Params,
    X: Features,
    y: ArrayLike | float,
    l2: Numbers = 0.0,
    l1: Numbers = 0.0,
    sample_weight: ArrayLike | float | None = None,
    offset: ArrayLike | None = None,
    *,
    prior_std: Numbers | None = None,
    penalty: GroupLasso | None = None,
    label_smoothing: Numbers = 0.0,
    reduction: Reduction = "sum",
) -> Params:
    """Return the gradient of `loss`, in the shapes of `params`: Σ weight (y - t) x + l2 w + l1 sign(w)."""
    X = as_matrix(X)
    z = logits_of_each_output(params, X, offset)
    t, weight = read_labels(y, sample_weight, z, label_smoothing)
    of_coef, of_intercept = sum_of_row_gradients(shares_of(weight, reduction) * cross_entropy(z, t).residual, X)
    if of_penalty := read_penalty(params, z.dtype, l2, l1, prior_std, penalty):
        of_coef += of_penalty.gradient()
    return shaped_like(params, Params(of_coef, of_intercept))


def hessian(
    params: Params,
    X: Features,
    y: ArrayLike | float,
    l2: Numbers = 0.0,
    l1: Numbers = 0.0,
    sample_weight: ArrayLike | float | None = None,
    offset: ArrayLike | None = None,
    *,
    prior_std: Numbers | None = None,
    reduction: Reduction = "sum",
) -> jax.Array:
    """Return the Hessian of `loss`: Σ weight y (1 - y) x xᵀ + l2 I. A sparse X is made dense for it.

    It is (D + 1, D + 1) with the intercept last. For K classes it is (K (D + 1), K (D + 1)), class by class.
    """
    X = as_dense(as_matrix(X))
    z = logits_of_each_output(params, X, offset)
    t, weight = read_labels(y, sample_weight, z)
    outputs, n_features = z.shape[-1], X.shape[-1]

    def as_in_a_block(by_row: Array) -> Array:
        return rows_last(by_row.reshape(weight.size, by_row.shape[-1]))

    rows = Dense(X.reshape(weight.size, n_features).astype(z.dtype))
    block = Block(rows, as_in_a_block(t), as_in_a_block(shares_of(weight, reduction)), offset=None)
    with jax.numpy_rank_promotion("allow"):
        of_rows = hessian_at_logits(block, untempered(likelihood_of_outputs(outputs)), as_in_a_block(z))[0]
    if of_penalty := read_penalty(params, z.dtype, l2, l1, prior_std):
        return of_rows + jnp.diag(jnp.tile(jnp.append(of_penalty.penalty.l2, 0), outputs))
    return of_rows


def noise_scale(
    params: Params, X: Features, y: ArrayLike, sample_weight: ArrayLike | None = None, offset: ArrayLike | None = None
) -> jax.Array:
    """Return the gradient noise scale tr Cov(g) / ‖mean g‖² of McCandlish et al. (2018), over the rows' gradients g.

    It is about the batch size beyond which larger batches stop saving steps. A row's gradient is (y - t) [x, 1], so its
    squared length is ‖y - t‖² (‖x‖² + 1), and one pass gives the exact value. The covariance is divided by N.
    """
    X = as_matrix(X)
    z = logits_of_each_output(params, X, offset)
    t, weight = read_labels(y, sample_weight, z)
    share, residual = shares_of(weight, "mean"), cross_entropy(z, t).residual
    mean = sum_of_row_gradients(share * residual, X)
    mean_square = jnp.sum(share * residual**2 * (squared_lengths(X.astype(z.dtype)) + 1))
    return mean_square / (jnp.sum(mean.coef**2) + jnp.sum(mean.intercept**2)) - 1


def sum_of_row_gradients(residual: Array, X: Array) -> Params:
    """Return Σ residual · x, (K, D), and Σ residual, (K,), for weighted residuals of shape (..., K)."""
    return Params(sum_over_rows(residual, X.astype(residual.dtype)), residual.sum(tuple(range(X.ndim - 1))))


def shaped_like(params: Params, by_output: Params) -> Params:
    """Return (K, D) and (K,) arrays in the shapes of `params`. The binary model may have an axis of outputs or none."""
    if len(by_output.coef) > 1:
        return by_output
    return Params(*(part.reshape(jnp.asarray(given).shape) for part, given in zip(by_output, params, strict=True)))
