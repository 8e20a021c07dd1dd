"""The objective as pure functions of arrays, for `jit`, `vmap` and `grad`.

    L(w, b) = Σ weight · [t ln(1 + exp(-z)) + (1 - t) ln(1 + exp(z))] + (l2 / 2) ‖w‖² + l1 ‖w‖₁

with z = w·x + b + offset. The intercept is never penalised. `reduction="mean"` divides the sum over rows by their
total weight. Where `coef` is (K, D), `y` holds class indices or (N, K) soft labels, `offset` is (N, K), and the loss
is the softmax's cross-entropy. Any other label gives NaN.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, as_diagonal, in_dtype, is_traced, matmul_transposed, xp
from jaxlogreg.data.block import Block, rows_last
from jaxlogreg.data.rows import Rows
from jaxlogreg.matrix.dense import Dense
from jaxlogreg.members import dot, flat
from jaxlogreg.objective.group_lasso import GroupLasso
from jaxlogreg.objective.lasso import Lasso
from jaxlogreg.objective.likelihoods import (
    Bernoulli,
    Likelihood,
    Softmax,
    Squared,
    probabilities_of,
    smoothed,
    softplus,
    untempered,
)
from jaxlogreg.objective.params import Params, from_theta, to_theta
from jaxlogreg.objective.penalty import Nonsmooth, Penalty
from jaxlogreg.objective.sums import data_hessian, data_loss, loss_and_gradient
from jaxlogreg.placement import Placement, arithmetic_dtype
from jaxlogreg.types import ArrayLike, Numbers, Reduction

_CHECK_TOLERANCE = 1e-9  # float64 sums agree far more closely, and a wrong formula far less


def loss(
    params: Params,
    X: ArrayLike,
    y: ArrayLike,
    l2: Numbers = 0.0,
    l1: Numbers = 0.0,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    *,
    prior_std: Numbers | None = None,
    penalty: GroupLasso | None = None,
    label_smoothing: Numbers = 0.0,
    reduction: Reduction = "sum",
) -> jax.Array:
    """Return the objective L. `y` is 0, 1 or a proportion, and `prior_std` is another way to give l2 = 1 / prior_std².

    >>> round(float(loss(Params(jnp.zeros(1), 0.0), [[1.0], [2.0]], [0, 1])), 4)  # 2 ln 2
    1.3863
    """
    block, likelihood, theta = _arrange(params, X, y, sample_weight, offset, reduction, label_smoothing)
    whole = _penalty_on(theta, l2, l1, prior_std, penalty)
    return jnp.squeeze(data_loss(block, likelihood, block.log_odds(theta)) + whole.value(theta))


def margin_loss(
    params: Params,
    X: ArrayLike,
    signs: ArrayLike,
    l2: Numbers = 0.0,
    l1: Numbers = 0.0,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    *,
    prior_std: Numbers | None = None,
    reduction: Reduction = "sum",
) -> jax.Array:
    """Return the same objective as Σ weight · ln(1 + exp(-s z)), for labels s = ±1. Any other label gives NaN."""
    signs = jnp.where(jnp.abs(jnp.asarray(signs)) == 1, jnp.asarray(signs), jnp.nan)
    block, _, theta = _arrange(params, X, signs > 0, sample_weight, offset, reduction, two_classes_only=True)
    margin = signs.astype(theta.dtype) * block.log_odds(theta)
    return jnp.squeeze(dot(block.weight, softplus(-margin)) + _penalty_on(theta, l2, l1, prior_std).value(theta))


def squared_loss(
    params: Params,
    X: ArrayLike,
    y: ArrayLike,
    l2: Numbers = 0.0,
    l1: Numbers = 0.0,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    *,
    prior_std: Numbers | None = None,
    reduction: Reduction = "sum",
) -> jax.Array:
    """Return Σ weight · (t - σ(z))² and the penalty. It is not convex, and is here for comparison."""
    block, _, theta = _arrange(params, X, y, sample_weight, offset, reduction, two_classes_only=True)
    whole = _penalty_on(theta, l2, l1, prior_std)
    return jnp.squeeze(data_loss(block, Squared(), block.log_odds(theta)) + whole.value(theta))


def gradient(
    params: Params,
    X: ArrayLike,
    y: ArrayLike,
    l2: Numbers = 0.0,
    l1: Numbers = 0.0,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    *,
    prior_std: Numbers | None = None,
    penalty: GroupLasso | None = None,
    label_smoothing: Numbers = 0.0,
    reduction: Reduction = "sum",
) -> Params:
    """Return the gradient of `loss`, by hand: Σ weight (σ(z) - t) x + l2 w + l1 sign(w)."""
    block, likelihood, theta = _arrange(params, X, y, sample_weight, offset, reduction, label_smoothing)
    whole = _penalty_on(theta, l2, l1, prior_std, penalty)
    return from_theta((loss_and_gradient(block, likelihood, theta)[1] + whole.gradient(theta))[0])


def noise_scale(
    params: Params, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None, offset: ArrayLike | None = None
) -> jax.Array:
    """Return the gradient noise scale tr Cov(g) / ‖mean g‖² of McCandlish et al. (2018), over the rows' gradients g.

    It is about the batch size beyond which larger batches stop saving steps. A row's gradient is (σ(z) - t) [x, 1],
    so its squared length is a product of two others, and one pass gives the exact value. The divisor is N.
    """
    block, likelihood, theta = _arrange(params, X, y, sample_weight, offset, "mean")
    residual = likelihood.loss_and_residual(block.log_odds(theta), block.y)[1]
    mean = block.transposed_times(block.weight * residual)
    mean_square = dot(block.weight * residual**2, block.squared().times(jnp.ones_like(theta[:, :1])))
    return jnp.squeeze(mean_square / dot(mean, mean) - 1)


def hessian(
    params: Params,
    X: ArrayLike,
    y: ArrayLike,
    l2: Numbers = 0.0,
    l1: Numbers = 0.0,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    *,
    prior_std: Numbers | None = None,
    reduction: Reduction = "sum",
) -> jax.Array:
    """Return the Hessian of `loss`, by hand: Σ weight σ(z) σ(-z) x xᵀ + l2 I.

    It is (D + 1, D + 1) with the intercept last. For K classes it is (K (D + 1), K (D + 1)), class by class.
    """
    block, likelihood, theta = _arrange(params, X, y, sample_weight, offset, reduction)
    ridge = jnp.broadcast_to(_penalty_on(theta, l2, l1, prior_std).l2, theta.shape)
    return (data_hessian(block, untempered(likelihood), theta) + as_diagonal(flat(ridge)))[0]


def logits(params: Params, X: ArrayLike, offset: ArrayLike | None = None) -> jax.Array:
    """Return the log odds, (N,), or (N, K) for K > 2 classes, on X's device.

    >>> logits(Params(jnp.ones(1), 0.5), [[1.0], [2.0]]).tolist()
    [1.5, 2.5]
    """
    X, offset, coef, intercept = as_arrays(X, offset, *params)
    dtype = _check_against(coef, X, None, None, offset)
    z = matmul_transposed(X.astype(dtype), jnp.atleast_2d(coef).astype(dtype)).reshape(len(X), *coef.shape[:-1])
    return z + intercept.astype(dtype) + (0 if offset is None else offset.astype(dtype))


def predict_proba(params: Params, X: ArrayLike, offset: ArrayLike | None = None) -> jax.Array:
    """Return the probability of each class, (N, K), on X's device.

    >>> predict_proba(Params(jnp.ones(1), 0.0), [[0.0]]).tolist()
    [[0.5, 0.5]]
    """
    return jnp.asarray(probabilities_of(logits(params, X, offset)))


def check_gradient(
    params: Params,
    X: ArrayLike,
    y: ArrayLike,
    *,
    gradient_fn: Callable[..., Params] = gradient,
    loss_fn: Callable[..., jax.Array] = loss,
    **keywords: Any,
) -> None:
    """Assert with chex, in float64, that `gradient_fn` agrees with `jax.grad(loss_fn)`.

    Both are called as `f(params, X, y, **keywords)`, so the keywords are those of `loss`.
    A mismatch raises `AssertionError`.

    >>> check_gradient(Params(np.ones(1), 0.0), [[1.0], [2.0]], [0, 1], l2=1.0)
    """
    import chex  # slow to load

    with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):  # a TPU has no float64
        X, y = jnp.asarray(np.asarray(X, float)), jnp.asarray(np.asarray(y))
        params = Params(*(jnp.asarray(np.asarray(part, float)) for part in params))
        autodiff = jax.grad(loss_fn)(params, X, y, **keywords)
        by_hand = Params(*gradient_fn(params, X, y, **keywords))
        chex.assert_tree_all_finite(autodiff)
        chex.assert_trees_all_equal_shapes(by_hand, autodiff)
        # Near the optimum the terms cancel, so each entry is judged against the size of its terms.
        weight = keywords.get("sample_weight")
        weight = np.ones(len(X)) if weight is None else np.asarray(weight, float)
        weight = weight / weight.sum() if keywords.get("reduction") == "mean" else weight
        sizes = Params(weight @ np.abs(X), weight.sum())
        scaled = [
            jax.tree.map(lambda g, size: np.asarray(g) / np.where(size, size, 1), tree, sizes)
            for tree in (by_hand, autodiff)
        ]
        chex.assert_trees_all_close(*scaled, rtol=_CHECK_TOLERANCE, atol=_CHECK_TOLERANCE / 1000)


def penalty_of(l2: Array, l1: Array, prior_std: Array | None = None, nonsmooth: Nonsmooth | None = None) -> Penalty:
    """Return the keywords as a `Penalty`, which is smooth where the other strengths are known to be zero."""
    l2, l1, prior_std = map(_strength, (l2, l1, prior_std))
    if prior_std is not None:
        if not is_traced(l2) and np.any(l2):
            raise ValueError("l2 and prior_std say the same thing (l2 = 1 / prior_std**2): give only one")
        with np.errstate(all="ignore"):  # a width of 0 is a bad value, and those never raise here
            l2 = l2 + 1 / xp.asarray(1.0 * prior_std) ** 2
    given = [
        each for each in (Lasso(1.0 * l1), nonsmooth) if each and (is_traced(each.strength) or np.any(each.strength))
    ]
    if len(given) > 1:
        raise ValueError("l1 and penalty both set coefficients to zero: give only one")
    return Penalty(l2, *given)


def nonsmooth_of(penalty: Any, columns: np.ndarray) -> Nonsmooth | None:
    """Return what the keyword `penalty` states. See `Nonsmooth.on_features`."""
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
    """Return soft labels as floats, and for two classes as the second's proportion."""
    if y.ndim != 2 or y.shape[1] < 2:
        return y
    return jnp.where(Softmax(2).is_label(rows_last(y))[0, 0], y[:, 1], jnp.nan) if y.shape[1] == 2 else 1.0 * y


def _penalty_on(theta: Array, l2: Array, l1: Array, prior_std: Array | None, penalty: Any = None) -> Penalty:
    n_features = theta.shape[-1] - 1
    whole = penalty_of(l2, l1, prior_std, nonsmooth_of(penalty, np.arange(n_features)))
    return in_dtype(whole.for_theta(n_features, fit_intercept=True), theta.dtype)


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
    weight = jnp.where(likelihood.is_label(rows_last(y))[0, 0], 1 if weight is None else weight, jnp.nan).astype(dtype)
    weight = weight / weight.sum() if reduction == "mean" else weight
    return Rows(Dense(X), y, weight, offset, Placement(dtype)).whole(), likelihood, theta


def _check_against(coef: Array, X: Array, y: Array | None, weight: Array | None, offset: Array | None) -> np.dtype:
    """Check the shapes, and return the dtype of the arithmetic."""
    check_shapes(X, y, weight, offset, coef.shape[:-1])
    if coef.ndim not in (1, 2) or coef.shape[-1] != X.shape[1]:
        raise ValueError(f"X has {X.shape[1]} columns, but coef has shape {coef.shape}")
    return arithmetic_dtype(jnp.promote_types(X.dtype, coef.dtype))
