"""The objective as pure functions of arrays, for `jit`, `vmap` and `grad`.

    L(w, b) = Σ weight · [t ln(1 + exp(-z)) + (1 - t) ln(1 + exp(z))] + (l2 / 2) ‖w‖² + l1 ‖w‖₁

with z = w·x + b + offset. The intercept is never penalised. `reduction="mean"` divides the sum over rows by their
total weight. Where `coef` is (K, D), `y` holds class indices or (N, K) soft labels, `offset` is (N, K), and the loss
is the softmax's cross-entropy. Any other label gives NaN.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, inner, is_traced, matmul_transposed, xp
from jaxlogreg.data.block import Block
from jaxlogreg.data.rows import Rows
from jaxlogreg.matrix.dense import Dense
from jaxlogreg.objective.likelihoods import (
    Bernoulli,
    Likelihood,
    Softmax,
    Squared,
    probabilities_of,
    smoothed,
    softplus,
)
from jaxlogreg.objective.params import Params, from_theta, to_theta
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.sparsity import L1, Sparsity
from jaxlogreg.objective.sums import data_hessian, data_loss, loss_and_gradient
from jaxlogreg.placement import Placement, arithmetic_dtype


def loss(
    params: Params,
    X: Array,
    y: Array,
    l2: Array = 0.0,
    l1: Array = 0.0,
    sample_weight: Array | None = None,
    offset: Array | None = None,
    *,
    prior_std: Array | None = None,
    penalty: Any = None,
    label_smoothing: Array = 0.0,
    reduction: str = "sum",
) -> Array:
    """The cross-entropy objective. `y` is 0, 1 or a proportion; `prior_std` is another way to give l2 = 1 / prior_std².

    >>> round(float(loss(Params(jnp.zeros(1), 0.0), [[1.0], [2.0]], [0, 1])), 4)  # 2 ln 2
    1.3863
    """
    block, likelihood, theta = _arrange(params, X, y, sample_weight, offset, reduction, label_smoothing)
    whole = penalty_of(l2, l1, prior_std, sparsity_of(penalty, np.arange(block.X.shape[1])))
    return data_loss(block, likelihood, block.log_odds(theta)) + whole.value(theta[..., :-1])


def margin_loss(
    params: Params,
    X: Array,
    signs: Array,
    l2: Array = 0.0,
    l1: Array = 0.0,
    sample_weight: Array | None = None,
    offset: Array | None = None,
    *,
    prior_std: Array | None = None,
    reduction: str = "sum",
) -> Array:
    """The same objective as Σ weight · ln(1 + exp(-s z)), for labels s = ±1. Any other label gives NaN."""
    signs = jnp.where(jnp.abs(jnp.asarray(signs)) == 1, jnp.asarray(signs), jnp.nan)
    block, _, theta = _arrange(params, X, signs > 0, sample_weight, offset, reduction, two_classes_only=True)
    margin = signs.astype(theta.dtype) * block.log_odds(theta)
    return inner(block.weight, softplus(-margin)) + penalty_of(l2, l1, prior_std).value(theta[:-1])


def squared_loss(
    params: Params,
    X: Array,
    y: Array,
    l2: Array = 0.0,
    l1: Array = 0.0,
    sample_weight: Array | None = None,
    offset: Array | None = None,
    *,
    prior_std: Array | None = None,
    reduction: str = "sum",
) -> Array:
    """Σ weight · (t - σ(z))² and the penalty. It is not convex, and is here for comparison."""
    block, _, theta = _arrange(params, X, y, sample_weight, offset, reduction, two_classes_only=True)
    return data_loss(block, Squared(), block.log_odds(theta)) + penalty_of(l2, l1, prior_std).value(theta[:-1])


def gradient(
    params: Params,
    X: Array,
    y: Array,
    l2: Array = 0.0,
    l1: Array = 0.0,
    sample_weight: Array | None = None,
    offset: Array | None = None,
    *,
    prior_std: Array | None = None,
    penalty: Any = None,
    label_smoothing: Array = 0.0,
    reduction: str = "sum",
) -> Params:
    """The gradient of `loss`, by hand: Σ weight (σ(z) - t) x + l2 w + l1 sign(w)."""
    block, likelihood, theta = _arrange(params, X, y, sample_weight, offset, reduction, label_smoothing)
    coef, intercept = from_theta(loss_and_gradient(block, likelihood, theta)[1])
    whole = penalty_of(l2, l1, prior_std, sparsity_of(penalty, np.arange(block.X.shape[1])))
    return Params(coef + whole.gradient(theta[..., :-1]), intercept)


def hessian(
    params: Params,
    X: Array,
    y: Array,
    l2: Array = 0.0,
    l1: Array = 0.0,
    sample_weight: Array | None = None,
    offset: Array | None = None,
    *,
    prior_std: Array | None = None,
    reduction: str = "sum",
) -> Array:
    """The Hessian of `loss`, by hand: Σ weight σ(z) σ(-z) x xᵀ + l2 I.

    It is (D + 1, D + 1) with the intercept last. For K classes it is (K (D + 1), K (D + 1)), class by class.
    """
    block, likelihood, theta = _arrange(params, X, y, sample_weight, offset, reduction)
    ridge = penalty_of(l2, l1, prior_std).for_theta(block.X.shape[1], True, theta.dtype).l2
    return data_hessian(block, likelihood, block.log_odds(theta)) + jnp.diag(
        jnp.broadcast_to(ridge, theta.shape).ravel()
    )


def logits(params: Params, X: Array, offset: Array | None = None) -> Array:
    """The log odds, (N,), or (N, K) for K > 2 classes, on X's device.

    >>> logits(Params(jnp.ones(1), 0.5), [[1.0], [2.0]]).tolist()
    [1.5, 2.5]
    """
    X, offset, coef, intercept = as_arrays(X, offset, *params)
    dtype = _check_against(coef, X, None, None, offset)
    z = matmul_transposed(X.astype(dtype), jnp.atleast_2d(coef).astype(dtype)).reshape(len(X), *coef.shape[:-1])
    return z + intercept.astype(dtype) + (0 if offset is None else offset.astype(dtype))


def predict_proba(params: Params, X: Array, offset: Array | None = None) -> Array:
    """The probability of each class, (N, K), on X's device.

    >>> predict_proba(Params(jnp.ones(1), 0.0), [[0.0]]).tolist()
    [[0.5, 0.5]]
    """
    return probabilities_of(logits(params, X, offset))


def penalty_of(l2: Array, l1: Array, prior_std: Array | None = None, sparsity: Sparsity | None = None) -> Penalty:
    """The keywords as a `Penalty`, which is smooth where the other strengths are known to be zero."""
    l2, l1, prior_std = map(_strength, (l2, l1, prior_std))
    if prior_std is not None:
        if not is_traced(l2) and np.any(l2):
            raise ValueError("l2 and prior_std say the same thing (l2 = 1 / prior_std**2): give only one")
        with np.errstate(all="ignore"):  # a width of 0 is a bad value, and those never raise here
            l2 = l2 + 1 / xp.asarray(1.0 * prior_std) ** 2
    given = [each for each in (L1(1.0 * l1), sparsity) if each and (is_traced(each.strength) or np.any(each.strength))]
    if len(given) > 1:
        raise ValueError("l1 and penalty both set coefficients to zero: give only one")
    return Penalty(l2, *given)


def sparsity_of(penalty: Any, columns: np.ndarray) -> Sparsity | None:
    """From the keyword `penalty`. See `Sparsity.on_features`."""
    if not (penalty is None or hasattr(penalty, "on_features")) or isinstance(penalty, type):
        raise ValueError(f"penalty must be like GroupLasso(1.0), but is {penalty!r}; l1 and l2 are keywords")
    return penalty and penalty.on_features(columns)


def check_loss_options(reduction: str, label_smoothing: Array) -> None:
    if reduction not in ("sum", "mean"):
        raise ValueError(f"reduction must be 'sum' or 'mean', but is {reduction!r}")
    number = np.ndim(label_smoothing) == 0 and not isinstance(label_smoothing, str | None)
    if not (number and (is_traced(label_smoothing) or 0 <= label_smoothing < 1)):
        raise ValueError(f"label_smoothing must be at least 0 and below 1, but is {label_smoothing!r}")


def as_labels(y: Array) -> Array:
    """Soft labels as floats, and for two classes as the second's proportion."""
    if y.ndim != 2 or y.shape[1] < 2:
        return y
    return jnp.where(Softmax(2).is_label(y), y[:, 1], jnp.nan) if y.shape[1] == 2 else 1.0 * y


def _strength(given: Any) -> Array:
    return np.asarray(given, float) if isinstance(given, list | tuple) else given


def check_shapes(X: Any, y: Array, weight: Array | None, offset: Array | None, class_axis: tuple[int, ...]) -> None:
    """Broadcasting would turn (N, 1) labels into an (N, N) loss, in silence."""
    if len(X.shape) != 2:
        raise ValueError(
            f"X must have two dimensions (rows, columns), but has shape {X.shape}; for one feature use X[:, None]"
        )
    n_rows = X.shape[0]
    for name, array, shape in (
        ("y", y, (n_rows, *class_axis) if np.ndim(y) == 2 else (n_rows,)),
        ("sample_weight", weight, (n_rows,)),
        ("offset", offset, (n_rows, *class_axis)),
    ):
        if array is not None and array.shape != shape:
            raise ValueError(f"X has {n_rows} rows, so {name} must have shape {shape}, but it has shape {array.shape}")


def as_arrays(*arrays: Any) -> list[Array]:
    return [None if array is None else jnp.asarray(array) for array in arrays]


def _arrange(
    params: Params,
    X: Array,
    y: Array,
    weight: Array | None,
    offset: Array | None,
    reduction: str,
    smoothing: Array = 0.0,
    two_classes_only: bool = False,
) -> tuple[Block, Likelihood, Array]:
    check_loss_options(reduction, smoothing)
    X, y, weight, offset, coef, intercept = as_arrays(X, y, weight, offset, *params)
    y = y if coef.ndim == 2 and y.shape[1:] == (2,) else as_labels(y)
    if coef.ndim == 2 and two_classes_only:
        raise ValueError(f"this loss is for two classes, so coef must have shape (D,), but it has shape {coef.shape}")
    dtype = _check_against(coef, X, y, weight, offset)
    theta = to_theta(Params(coef, jnp.broadcast_to(intercept, coef.shape[:-1]))).astype(dtype)
    likelihood = smoothed(Softmax(len(coef)) if coef.ndim == 2 else Bernoulli(), smoothing)
    weight = jnp.where(likelihood.is_label(y), 1 if weight is None else weight, jnp.nan).astype(dtype)
    weight = weight / weight.sum() if reduction == "mean" else weight
    return Rows(Dense(X), y, weight, offset, Placement(dtype)).whole(), likelihood, theta


def _check_against(coef: Array, X: Array, y: Array | None, weight: Array | None, offset: Array | None) -> np.dtype:
    """Returns the dtype of the arithmetic."""
    check_shapes(X, y, weight, offset, coef.shape[:-1])
    if coef.ndim not in (1, 2) or coef.shape[-1] != X.shape[1]:
        raise ValueError(f"X has {X.shape[1]} columns, but coef has shape {coef.shape}")
    return arithmetic_dtype(jnp.promote_types(X.dtype, coef.dtype))
