"""The arguments that state an objective, as both `fit` and the pure functions read them."""

from typing import Any

import numpy as np

from jaxlogreg.arrays import Array, is_traced, xp
from jaxlogreg.objective.lasso import Lasso
from jaxlogreg.objective.params import Params
from jaxlogreg.objective.penalty import Nonsmooth, Penalty


def penalty_of(l2: Array, l1: Array, prior_std: Array | None = None, nonsmooth: Nonsmooth | None = None) -> Penalty:
    """Return the keywords as a `Penalty`, which is smooth where the other strengths are known to be zero."""
    l2, l1, prior_std = map(_strength, (l2, l1, prior_std))
    if prior_std is not None:
        if not is_traced(l2) and np.any(l2):
            raise ValueError("l2 and prior_std say the same thing (l2 = 1 / prior_std**2): give only one")
        with np.errstate(all="ignore"):  # a width of 0 is a bad value, and those never raise here
            l2 = l2 + 1 / xp.asarray(1.0 * prior_std) ** 2
    given = [each for each in (Lasso(1.0 * l1), nonsmooth) if each and may_be_nonzero(each.strength)]
    if len(given) > 1:
        raise ValueError("l1 and penalty both set coefficients to zero: give only one")
    return Penalty(l2, *given)


def may_be_nonzero(strength: Array) -> bool:
    """Return False if a strength is known to be zero everywhere. A traced strength is not known."""
    return is_traced(strength) or bool(np.any(np.asarray(strength)))


def nonsmooth_of(penalty: Any, columns: np.ndarray) -> Nonsmooth | None:
    """Return what the keyword `penalty` states. See `Nonsmooth.on_features`."""
    if not (penalty is None or hasattr(penalty, "on_features")) or isinstance(penalty, type):
        raise ValueError(f"penalty must be like GroupLasso(1.0), but is {penalty!r}; l1 and l2 are keywords")
    return penalty and penalty.on_features(columns)


def check_reduction(reduction: str) -> None:
    if reduction not in ("sum", "mean"):
        raise ValueError(f"reduction must be 'sum' or 'mean', but is {reduction!r}. Only a pure loss also takes 'none'")


def check_label_smoothing(label_smoothing: Array) -> None:
    number = np.ndim(label_smoothing) == 0 and not isinstance(label_smoothing, str | None)
    if not (number and (is_traced(label_smoothing) or 0 <= label_smoothing < 1)):
        raise ValueError(f"label_smoothing must be at least 0 and below 1, but is {label_smoothing!r}")


def check_is_matrix(X: Any) -> None:
    if len(X.shape) != 2:
        raise ValueError(
            f"X must have two dimensions (rows, columns), but has shape {X.shape}; for one feature use X[:, None]"
        )


def check_per_row(name: str, array: Array | None, X: Any, class_axis: tuple[int, ...] = ()) -> None:
    """Raise unless `array` has an entry for each row of X. Broadcasting would make an (N, N) loss of (N, 1) labels."""
    rows = tuple(X.shape[:-1])
    if array is not None and array.shape != (*rows, *class_axis):
        count = f"has {' x '.join(map(str, rows))} rows" if rows else "is a single row"
        raise ValueError(f"X {count}, so {name} must have shape {(*rows, *class_axis)}, but it has shape {array.shape}")


def without_a_single_output_axis(params: Params) -> Params:
    """Return a head of one output, (1, D) and (1,), as the binary model: (D,) and a scalar. Others are unchanged."""
    coef, intercept = params
    if coef.ndim == 2 and len(coef) == 1:
        coef = coef[0]
    if coef.ndim == 1 and intercept.shape == (1,):
        intercept = intercept[0]
    return Params(coef, intercept)


def _strength(given: Any) -> Array:
    return np.asarray(given, float) if isinstance(given, list | tuple) else given
