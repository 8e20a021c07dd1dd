"""The arguments of the pure functions, with their shapes checked. A bad value never raises, since it may be traced.

Whatever has an entry for each row is returned with a last axis for the outputs, as the logits z have.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, in_dtype
from jaxlogreg.objective.arguments import (
    check_label_smoothing,
    check_per_row,
    may_be_nonzero,
    nonsmooth_of,
    penalty_of,
    without_a_single_output_axis,
)
from jaxlogreg.objective.likelihoods import Softmax, likelihood_of_outputs, smoothed
from jaxlogreg.objective.params import Params
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.pure.products import as_matrix
from jaxlogreg.runtime.placement import arithmetic_dtype


def read_params(params: Params, n_features: int) -> Params:
    """Return `coef` as (K, D) and `intercept` as (K,), where K is 1 for the binary model."""
    coef, intercept = without_a_single_output_axis(Params(*map(jnp.asarray, params)))
    if coef.ndim not in (1, 2) or coef.shape[-1] != n_features:
        raise ValueError(
            f"X has {n_features} columns, so coef must have shape ({n_features},) or (outputs, {n_features}), "
            f"but it has shape {coef.shape}"
        )
    if intercept.shape not in ((), coef.shape[:-1]):
        raise ValueError(f"intercept must have shape {coef.shape[:-1]}, but it has shape {intercept.shape}")
    coef = jnp.atleast_2d(coef)
    return Params(coef, jnp.broadcast_to(intercept, len(coef)))


def read_layer(params: Params, X: Any, offset: Any) -> tuple[Array, Array, Array, Array | None]:
    """Return (coef, intercept, X, offset) in one dtype. `coef` is (K, D), and the other two add to (..., K)."""
    X = as_matrix(X)
    coef, intercept = read_params(params, X.shape[-1])
    dtype, outputs = arithmetic_dtype(jnp.promote_types(X.dtype, coef.dtype)), len(coef)
    if offset is not None:
        offset = jnp.asarray(offset, dtype)
        check_per_row("offset", offset, X, (outputs,) if outputs > 1 else ())
        offset = offset.reshape(*X.shape[:-1], outputs)
    intercept = jnp.expand_dims(intercept, range(X.ndim - 1))  # so that `jax_numpy_rank_promotion` may be "raise"
    return coef.astype(dtype), intercept.astype(dtype), X.astype(dtype), offset


def read_labels(y: Any, sample_weight: Any, z: Array, label_smoothing: Array = 0.0) -> tuple[Array, Array]:
    """Return the targets t, (..., K), and the weights, (..., 1). A row with a bad label gets a weight of NaN."""
    check_label_smoothing(label_smoothing)
    outputs = z.shape[-1]
    weight = read_weight(sample_weight, z, z.dtype)
    labels = labels_of_rows(y, weight, z, outputs)[..., None]  # a likelihood has the rows along a last axis
    likelihood = smoothed(likelihood_of_outputs(outputs), label_smoothing)
    with jax.numpy_rank_promotion("allow"):
        t, valid = likelihood.targets(labels, z.dtype)[..., 0], likelihood.is_label(labels)[..., 0]
    return t, jnp.where(valid, 1 if weight is None else weight[..., None], jnp.nan).astype(z.dtype)


def read_signs(signs: Any, sample_weight: Any, z: Array) -> tuple[Array, Array]:
    """Return labels of ±1 and the weights, both (..., 1). A row with any other label gets a weight of NaN."""
    signs = jnp.asarray(signs)
    check_per_row("signs", signs, z)
    t, weight = read_labels(jnp.where(abs(signs) == 1, signs > 0, jnp.nan), sample_weight, z)
    return 2 * t - 1, weight


def read_weight(sample_weight: Any, rows: Array, dtype: np.dtype) -> Array | None:
    """Return any weights, checked against the leading axes of `rows`."""
    weight = None if sample_weight is None else jnp.asarray(sample_weight, dtype)
    check_per_row("sample_weight", weight, rows)
    return weight


def labels_of_rows(y: Any, weight: Array | None, rows: Array, outputs: int) -> Array:
    """Return the labels for the leading axes of `rows`: (..., K) if they are soft, and otherwise (..., 1).

    Soft labels of two classes become the second's proportion. In a row of weight 0, a bad label becomes a harmless one.
    """
    y = jnp.asarray(y)
    soft = y.ndim == rows.ndim and y.shape[-1] > 1
    check_per_row("y", y, rows, (max(outputs, 2),) if soft else ())
    labels = 1.0 * y if soft else y[..., None]
    if soft and outputs == 1:
        labels = jnp.where(Softmax(2).is_label(labels[..., None])[..., 0], labels[..., 1:], jnp.nan)
    if weight is None:
        return labels
    likelihood = likelihood_of_outputs(outputs)
    padding = (weight[..., None] == 0) & ~likelihood.is_label(labels[..., None])[..., 0]
    return jnp.where(padding, jnp.full_like(labels, 1 / outputs if soft else 0), labels)


def check_two_classes(z: Array) -> Array:
    """Return the logits z, if they are those of the binary model."""
    if z.shape[-1] > 1:
        raise ValueError(f"this loss is for two classes, so coef must have shape (D,), but it has {z.shape[-1]} rows")
    return z


class PenaltyAt(NamedTuple):
    """A penalty, and the coefficients at which it is taken."""

    penalty: Penalty  # each field is (1, 1, D)
    coef: Array  # (1, K, D)

    def value(self) -> Array:
        """Return (l2 / 2) ‖w‖² + l1 ‖w‖₁, or with another penalty in place of the second term."""
        return self.penalty.value(self.coef).squeeze()

    def gradient(self) -> Array:
        """Return l2 w + l1 sign(w), (K, D)."""
        return self.penalty.gradient(self.coef)[0]


def read_penalty(
    params: Params, dtype: np.dtype, l2: Array, l1: Array, prior_std: Array | None, penalty: Any = None
) -> PenaltyAt | None:
    """Return the penalty that the keywords state, or None if it is known to be zero."""
    coef = jnp.atleast_2d(jnp.asarray(params[0], dtype))
    n_features = coef.shape[-1]
    whole = penalty_of(l2, l1, prior_std, nonsmooth_of(penalty, np.arange(n_features)))

    def for_each_feature(field: Array) -> Array:
        if np.shape(field) not in ((), (1,), (n_features,), (1, n_features)):
            raise ValueError(
                f"a strength must be a number, or one for each of {n_features} features, but has shape {field.shape}"
            )
        return jnp.broadcast_to(field, (1, 1, n_features))

    if whole.is_smooth and not may_be_nonzero(whole.l2):
        return None
    return PenaltyAt(in_dtype(jax.tree.map(for_each_feature, whole), dtype), coef[None])
