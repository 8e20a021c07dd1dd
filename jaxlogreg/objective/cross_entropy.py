"""The cross-entropy of each row, and the probabilities y, as functions of the logits z.

The pure loss, the training step and the exact solvers all call these functions, in NumPy or in JAX. Nothing is computed
from a rounded probability. So the values, and their first and second derivatives by autodiff, keep their digits however
well or badly a row is fitted.
"""

import functools
from typing import NamedTuple

import jax

from jaxlogreg.arrays import Array, is_traced, xp


class RowTerms(NamedTuple):
    loss: Array  # its class axis has length 1
    residual: Array  # the derivative of the loss in z, written by hand. For the cross-entropy it is y - t


def cross_entropy(z: Array, t: Array, axis: int = -1) -> RowTerms:
    """Return each row's cross-entropy against the targets t, and its residual.

    z and t have an entry for each class along `axis`. A single entry stands for the second of two classes.
    """
    return binary_cross_entropy(z, t) if z.shape[axis] == 1 else softmax_cross_entropy(z, t, axis)


def binary_cross_entropy(z: Array, t: Array) -> RowTerms:
    """Return t ln(1 + exp(-z)) + (1 - t) ln(1 + exp(z)), and σ(z) - t.

    Let p be the predicted class, 0 or 1. Then the loss equals (p - t) z + ln(1 + exp(-|z|)), which takes one
    exponential, and whose first term is exactly zero for a row that is predicted correctly.
    """
    predicted, sign, odds = _odds_against_the_prediction(z)
    mistake = predicted - t
    return RowTerms(mistake * z + xp.log1p(odds), mistake + sign * odds / (1 + odds))


def softmax_cross_entropy(z: Array, t: Array, axis: int) -> RowTerms:
    """Return ln Σ exp(z) - Σ t z, and softmax(z) - t. The targets sum to 1, or are booleans that mark one class.

    With the largest logit moved to zero, Σ exp(z) is 1 + Σ (exp(z) - t). For a row that is predicted correctly, the
    1 of its own class cancels exactly in the second sum, and so cannot round the other classes away.
    """
    z = _relative_to_the_largest(z, axis)
    surplus = xp.exp(z) - t
    total_surplus = surplus.sum(axis, keepdims=True)
    target_logits = xp.where(t, z, 0) if t.dtype == bool else t * z  # `where` allows another logit to be -inf
    loss = xp.log1p(total_surplus) - target_logits.sum(axis, keepdims=True)
    return RowTerms(loss, (surplus - t * total_surplus) / (1 + total_surplus))


def probabilities(z: Array, axis: int = -1) -> Array:
    """Return the probability of each class along `axis`: σ(-z) and σ(z) for a single logit, or else softmax(z)."""
    if z.shape[axis] == 1:
        second, first = sigmoids(z)
        return xp.concatenate([first, second], axis=axis)
    odds = xp.exp(_relative_to_the_largest(z, axis))
    return odds / odds.sum(axis, keepdims=True)


def log_probabilities(z: Array, axis: int = -1) -> Array:
    """Return the logarithm of `probabilities`."""
    if z.shape[axis] == 1:
        return -softplus(xp.concatenate([z, -z], axis=axis))
    z = _relative_to_the_largest(z, axis)
    return z - xp.log(xp.exp(z).sum(axis, keepdims=True))


def softplus(z: Array) -> Array:
    """Return ln(1 + exp(z))."""
    _, _, odds = _odds_against_the_prediction(z)
    return xp.where(z > 0, z, 0) + xp.log1p(odds)


def sigmoids(z: Array) -> tuple[Array, Array]:
    """Return σ(z) and σ(-z)."""
    predicted, _, odds = _odds_against_the_prediction(z)
    return (predicted + (1 - predicted) * odds) / (1 + odds), (1 - predicted + predicted * odds) / (1 + odds)


def _odds_against_the_prediction(z: Array) -> tuple[Array, Array, Array]:
    """Return the predicted class, the sign s for which s z = -|z|, and exp(-|z|).

    `abs` would give autodiff a wrong slope at 0, where fits start, and NumPy's `where` is slower than `exp`.
    """
    predicted = (z > 0).astype(z.dtype)
    sign = 1 - 2 * predicted
    return predicted, sign, xp.exp(sign * z)


def _relative_to_the_largest(z: Array, axis: int) -> Array:
    """Return z - max z, which has the same softmax and cannot overflow."""
    return _shifted_in_jax(z, axis) if is_traced(z) else z - z.max(axis, keepdims=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=[1])
def _shifted_in_jax(z: Array, axis: int) -> Array:
    return z - z.max(axis, keepdims=True)


@_shifted_in_jax.defjvp
def _(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Differentiate only the shift, which moves with the largest logit. Autodiff does the rest of the loss.

    It then finds the largest logit's slope as minus the sum of the other slopes, and not as y - 1, which rounds to 0.
    Ties do no harm, since no shift that all the logits share changes a softmax.
    """
    shifted, (change,) = _shifted_in_jax(*primals, axis), tangents
    return shifted, change - xp.where(shifted == 0, change, 0).sum(axis, keepdims=True)
