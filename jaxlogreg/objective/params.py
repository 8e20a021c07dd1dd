"""The parameters of a model, as users hold them and as solvers do."""

from typing import NamedTuple

from jaxlogreg.arrays import Array, xp


class Params(NamedTuple):
    """`coef` (D,) and a scalar `intercept`; for K > 2 classes, (K, D) and (K,)."""

    coef: Array
    intercept: Array


def joined(params: Params) -> Array:
    """Return one array, (..., D + 1), with the intercept last."""
    return xp.concatenate([xp.asarray(params.coef), xp.asarray(params.intercept)[..., None]], axis=-1)


def split(array: Array) -> Params:
    """Undo `joined`."""
    return Params(array[..., :-1], array[..., -1])


def to_theta(params: Params) -> Array:
    """Return one fit's parameters as a solver holds them: (1, K, P), with K = 1 for two classes, and P = D + 1."""
    array = joined(params)
    return array.reshape(1, -1, array.shape[-1])


def from_theta(theta: Array) -> Params:
    """Return the parameters of a (..., K, P) theta as users hold them, with no class axis for two classes."""
    return split(theta[..., 0, :] if theta.shape[-2] == 1 else theta)


def shift_origin(theta: Array, origin: Array) -> Array:
    """Return the same model for the rows x - origin: b becomes b + w · origin."""
    coef = theta[..., :-1]
    return xp.concatenate([coef, theta[..., -1:] + (coef * origin).sum(-1, keepdims=True)], axis=-1)


def shift_gradient(gradient: Array, origin: Array) -> Array:
    """Apply the transpose of `shift_origin`."""
    coef = gradient[..., :-1] + gradient[..., -1:] * origin
    return xp.concatenate([coef, xp.broadcast_to(gradient[..., -1:], (*coef.shape[:-1], 1))], axis=-1)


def sum_to_zero(theta: Array) -> Array:
    """Return theta less its mean over K > 2 classes. Adding one vector to every class changes no probability."""
    return theta if theta.shape[-2] == 1 else theta - theta.sum(-2, keepdims=True) / theta.shape[-2]
