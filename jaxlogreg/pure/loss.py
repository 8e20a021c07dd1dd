"""The model and its objective, as pure functions.

    z = w · x + b + offset
    L(w, b) = Σ weight · [t ln(1 + exp(-z)) + (1 - t) ln(1 + exp(z))] + (l2 / 2) ‖w‖² + l1 ‖w‖₁

The sum is over the rows x of X, which is (..., D) with any leading axes or none, dense or BCOO. The intercept b is
never penalised. Where `coef` is (K, D) with K > 1, z has an entry for each class, and the term in brackets is
ln Σ exp(z) - Σ t z.
"""

import jax
import jax.numpy as jnp

from jaxlogreg.arrays import Array
from jaxlogreg.interface.types import ArrayLike, Features, LossReduction, Numbers
from jaxlogreg.objective.arguments import check_reduction
from jaxlogreg.objective.cross_entropy import cross_entropy, probabilities, softplus
from jaxlogreg.objective.group_lasso import GroupLasso
from jaxlogreg.objective.params import Params
from jaxlogreg.pure.inputs import PenaltyAt, check_two_classes, read_labels, read_layer, read_penalty, read_signs
from jaxlogreg.pure.products import times_transposed


def logits(params: Params, X: Features, offset: ArrayLike | None = None) -> jax.Array:
    """Return z = w · x + b + offset for each row. For K classes it is (..., K), and for the binary model (...).

    >>> logits(Params(jnp.ones(1), 0.5), [[1.0], [2.0]]).tolist()
    [1.5, 2.5]
    """
    z = logits_of_each_output(params, X, offset)
    return z[..., 0] if z.shape[-1] == 1 else z


def logits_of_each_output(params: Params, X: Features, offset: ArrayLike | None) -> jax.Array:
    """Return z as (..., K), where K is 1 for the binary model."""
    coef, intercept, X, offset = read_layer(params, X, offset)
    z = times_transposed(X, coef) + intercept
    return z if offset is None else z + offset


def predict_proba(params: Params, X: Features, offset: ArrayLike | None = None) -> jax.Array:
    """Return the probability of each class for each row, (..., classes).

    >>> predict_proba(Params(jnp.ones(1), 0.0), [[0.0]]).tolist()
    [[0.5, 0.5]]
    """
    return jnp.asarray(probabilities(logits_of_each_output(params, X, offset)))


def loss(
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
    reduction: LossReduction = "sum",
) -> jax.Array:
    """Return the objective L: the weighted cross-entropy of the rows, plus the penalty.

    For two classes `y` is 0, 1 or a proportion. For more it holds class indices, or (..., K) soft labels. Any other
    label gives NaN, unless its row has a weight of 0. `prior_std` is another way to give l2 = 1 / prior_std².

    `reduction="mean"` divides the sum over rows by their total weight. `reduction="none"` returns each row's weighted
    loss, and takes no penalty.

    >>> round(float(loss(Params(jnp.zeros(1), 0.0), [[1.0], [2.0]], [0, 1])), 4)  # 2 ln 2
    1.3863
    """
    z = logits_of_each_output(params, X, offset)
    t, weight = read_labels(y, sample_weight, z, label_smoothing)
    losses = cross_entropy(z, t).loss
    return _objective(losses, weight, reduction, read_penalty(params, z.dtype, l2, l1, prior_std, penalty))


def margin_loss(
    params: Params,
    X: Features,
    signs: ArrayLike | float,
    l2: Numbers = 0.0,
    l1: Numbers = 0.0,
    sample_weight: ArrayLike | float | None = None,
    offset: ArrayLike | None = None,
    *,
    prior_std: Numbers | None = None,
    reduction: LossReduction = "sum",
) -> jax.Array:
    """Return the same objective as Σ weight · ln(1 + exp(-s z)), for labels s = ±1. Any other label gives NaN."""
    z = check_two_classes(logits_of_each_output(params, X, offset))
    s, weight = read_signs(signs, sample_weight, z)
    losses = softplus(-s * z)
    return _objective(losses, weight, reduction, read_penalty(params, z.dtype, l2, l1, prior_std))


def squared_loss(
    params: Params,
    X: Features,
    y: ArrayLike | float,
    l2: Numbers = 0.0,
    l1: Numbers = 0.0,
    sample_weight: ArrayLike | float | None = None,
    offset: ArrayLike | None = None,
    *,
    prior_std: Numbers | None = None,
    reduction: LossReduction = "sum",
) -> jax.Array:
    """Return Σ weight · (σ(z) - t)², plus the penalty. It is not convex, and is here for comparison."""
    z = check_two_classes(logits_of_each_output(params, X, offset))
    t, weight = read_labels(y, sample_weight, z)
    losses = cross_entropy(z, t).residual ** 2
    return _objective(losses, weight, reduction, read_penalty(params, z.dtype, l2, l1, prior_std))


def _objective(losses: Array, weight: Array, reduction: str, penalty: PenaltyAt | None) -> jax.Array:
    """Return the weighted sum or mean of the rows' losses, plus any penalty; or else each row's weighted loss."""
    if reduction == "none":
        if penalty is not None:
            raise ValueError("reduction='none' gives each row's loss, and a penalty belongs to no row: leave it out")
        return jnp.squeeze(weight * losses, -1)
    total = jnp.sum(shares_of(weight, reduction) * losses)
    return total if penalty is None else total + penalty.value()


def shares_of(weight: Array, reduction: str) -> Array:
    """Return what each row's loss is multiplied by: its weight, or for a mean its share of the total weight."""
    check_reduction(reduction)
    return weight / weight.sum() if reduction == "mean" else weight
