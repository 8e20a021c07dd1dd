"""The parameters of a model."""

from typing import NamedTuple

from jaxlogreg.arrays import Array, xp


class Params(NamedTuple):
    """`coef` (D,) and a scalar `intercept`; for K > 2 classes, (K, D) and (K,)."""

    coef: Array
    intercept: Array


def to_theta(params: Params) -> Array:
    """One array, (..., D + 1), with the intercept last: the solvers' view of the parameters."""
    return xp.concatenate([xp.asarray(params.coef), xp.asarray(params.intercept)[..., None]], axis=-1)


def from_theta(theta: Array) -> Params:
    return Params(theta[..., :-1], theta[..., -1])


def shift_origin(theta: Array, origin: Array) -> Array:
    """The same model, for the rows x - origin."""
    coef, intercept = from_theta(theta)
    return to_theta(Params(coef, intercept + (coef * origin).sum(-1)))
