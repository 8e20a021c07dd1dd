"""The likelihood-ratio test of nested fits."""

import numpy as np
from scipy.special import chdtrc

from jaxlogreg.inputs.numbers import some_of
from jaxlogreg.model.hypotheses import ChiSquared
from jaxlogreg.model.model import Model
from jaxlogreg.model.predictor import MAXIMUM_LIKELIHOOD, free_parameters, posterior_if_any


def lr_test(smaller: Model, larger: Model, *, nested: bool = False) -> ChiSquared:
    """Whether `larger`, of which `smaller` is a special case, fits better than by chance: `.statistic`, `.df`, `.p`.

    Where the chi-squared distribution would not hold, it raises `ValueError` with the reason. One is that
    `larger` lacks a column of `smaller`'s; `nested` says that its other columns span that one.
    """
    for name, model in (("smaller", smaller), ("larger", larger)):
        if reason := _unsuited(model):
            raise ValueError(f"a likelihood-ratio test cannot use the {name} model: {reason}")
    small, large = smaller.statistics, larger.statistics
    assert small.deviance is not None and large.deviance is not None
    if not _same_rows(smaller, larger):
        raise ValueError(
            f"the models were fitted to different rows, labels or weights ({small.rows:,} and {large.rows:,} rows): "
            "fit both to the rows that are complete for the larger, in the same order"
        )
    n_small, n_large = free_parameters(smaller), free_parameters(larger)
    if n_small is None or n_large is None:
        raise ValueError(
            "the degrees of freedom are not known, since a fit of so many parameters does not look for collinear "
            "columns: fit with covariance='laplace', which does, or compare the models on held-out rows"
        )
    statistic, df = small.deviance - large.deviance, n_large - n_small
    if df <= 0:
        raise ValueError(f"the larger model comes second, and these have {n_small} and {n_large} parameters: swap them")
    if statistic < -1e-6 * large.weight:
        raise ValueError("the larger model fits worse, so the smaller is not a special case of it")
    if (error := small.deviance_error + large.deviance_error) > max(0.05, 0.01 * statistic):
        raise ValueError(f"rounding in float32 may have moved the statistic by {error:.2g}: fit both models to float64")
    inputs = [[column.name for column in model._encoding.inputs or ()] for model in (smaller, larger)]
    if inputs[1] and not nested and (lacking := [name for name in inputs[0] if name not in inputs[1]]):
        raise ValueError(
            f"the larger model lacks {some_of(lacking)}: if the smaller is still a special case of it, pass nested=True"
        )
    return ChiSquared(max(statistic, 0.0), df, float(chdtrc(df, max(statistic, 0.0))))


def _unsuited(model: Model) -> str | None:
    posterior = posterior_if_any(model)
    if model.statistics.estimate != MAXIMUM_LIKELIHOOD:
        return f"it needs maximum likelihood, with no penalty, and this is: {model.statistics.estimate}"
    if not model.converged:
        return f"it did not converge ({model.status.name})"
    if model.statistics.sampling_weights:
        return "its weights are not whole numbers, so they give no likelihood; use wald_test"
    if posterior and posterior.kind != "laplace":
        return "its errors are robust, because the likelihood is in doubt; use wald_test"
    return None


def _same_rows(one: Model, other: Model) -> bool:
    first, second = one.statistics, other.statistics
    same = first.rows == second.rows and np.isclose(first.weight, second.weight)
    same &= one.classes.tolist() == other.classes.tolist()
    if first.null_deviance and second.null_deviance and not (first.offset or second.offset):
        same &= first.intercept != second.intercept or np.isclose(first.null_deviance, second.null_deviance)
    if first.fingerprint and second.fingerprint:
        same &= first.fingerprint[:2] == second.fingerprint[:2]
        same &= not (first.dropped and second.dropped) or first.fingerprint == second.fingerprint
    return bool(same)
