"""The keywords that state a penalty, in our way or in glmnet's."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.data.block import Data
from jaxlogreg.inputs.encoding import Encoding
from jaxlogreg.inputs.numbers import finite_numbers, some_of
from jaxlogreg.inputs.request import Request
from jaxlogreg.members import take_members
from jaxlogreg.objective.arguments import nonsmooth_of, penalty_of
from jaxlogreg.objective.bounds import with_bounds
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.sums import column_moments

_MOST_RECENTRINGS = 2


def read_penalty(request: Request, encoding: Encoding) -> Penalty:
    """Return the penalty that the keywords state, before any standardising."""
    return with_bounds(_of_strengths(request, encoding), request.bounds, encoding.n_features)


def _of_strengths(request: Request, encoding: Encoding) -> Penalty:
    l2, l1 = (_by_feature(getattr(request, name), name, encoding) for name in ("l2", "l1"))
    prior_std = None if request.prior_std is None else _by_feature(request.prior_std, "prior_std", encoding)
    if prior_std is not None and not prior_std.all():
        raise ValueError("prior_std must be positive, but is 0")
    if request.alpha is not None:
        if l1.any() or l2.any() or prior_std is not None:
            raise ValueError("alpha says the same as l1, l2 and prior_std: give one or the others")
        alpha, ratio = (
            _by_feature(request.alpha, "alpha", encoding),
            _by_feature(request.l1_ratio, "l1_ratio", encoding),
        )
        if (ratio > 1).any():
            raise ValueError(f"l1_ratio must be from 0 to 1, but is {ratio.max():g}")
        l1, l2 = alpha * ratio, alpha * (1 - ratio)
    elif np.any(request.l1_ratio != 1):
        raise ValueError("l1_ratio shares out alpha, which is not given: give alpha, or give l1 and l2")

    nonsmooth = None if request.penalty is None else nonsmooth_of(request.penalty, encoding.column_of_each_feature)
    if nonsmooth:
        if request.standardize or request.penalty_factor is not None:
            raise ValueError("standardize and penalty_factor are for l1 and l2: with penalty=, rescale the columns")
        nonsmooth = replace(nonsmooth, strength=_by_feature(nonsmooth.strength, "the penalty's strength", encoding))
    if request.penalty_factor is None:
        return penalty_of(l2, l1, prior_std, nonsmooth)
    factor = _by_feature(request.penalty_factor, "penalty_factor", encoding)
    return penalty_of(penalty_of(l2, 0.0, prior_std).l2 * factor, l1 * factor)


def spread_of(data: Data) -> Array:
    """Return each column's weighted standard deviation, (M, 1, P), or 1 if it is constant. It costs a pass.

    Under `standardize`, l1 is multiplied by this and l2 by its square, and X itself is left alone.
    """
    return _spread_about(data, data.typical_row(), _MOST_RECENTRINGS)


def standardised(penalty: Penalty, spread: np.ndarray) -> Penalty:
    """Return one fit's penalty as if its columns, whose (1, 1, P) `spread` is given, had unit variance."""
    return penalty.scaled(spread[0, 0, :-1] ** 2, spread[0, 0, :-1])


def _spread_about(data: Data, centre: Array, tries: int) -> Array:
    """Squares about a far centre cancel, so a member whose own mean is far from it sums them again."""
    first, second = data.minus(centre).total(column_moments)
    mean, mean_square = first / first[..., -1:], second / first[..., -1:]
    variance, eps = mean_square - mean**2, np.finfo(data.placement.dtype).eps
    rounding = 100 * eps * mean_square + (tries < _MOST_RECENTRINGS) * (eps * np.append(centre, 0)) ** 2
    spread = np.sqrt(np.where(variance > rounding, variance, 1))
    for member in np.flatnonzero((variance < eps**0.5 * mean_square)[..., :-1].any((1, 2))) if tries else ():
        own = take_members(data, [member])
        spread[member] = _spread_about(own, np.asarray(centre + mean[member, 0, :-1], centre.dtype), tries - 1)[0]
    return spread


def _by_feature(value: Any, name: str, encoding: Encoding) -> np.ndarray:
    if encoding.columns and hasattr(value, "keys") and all(isinstance(key, str) for key, _ in value.items()):
        if strangers := sorted(set(encoding.feature_names) ^ set(value.keys())):
            raise ValueError(f"{name} must name each feature and nothing else, but differs in {some_of(strangers)}")
        value = [value[feature] for feature in encoding.feature_names]
    array = finite_numbers(value, name, negative_allowed=False)
    if array.shape not in ((), (encoding.n_features,)):
        raise ValueError(
            f"{name} must be one number, or one for each of {encoding.n_features} features, but has shape {array.shape}"
        )
    return array
