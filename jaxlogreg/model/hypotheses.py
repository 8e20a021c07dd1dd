"""Wald tests of a fit's terms, and its profile intervals."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from scipy.special import chdtrc

from jaxlogreg.arrays import nonzero
from jaxlogreg.data.observations import ModelSpec, Observations
from jaxlogreg.inference.posterior import check_level
from jaxlogreg.inference.profile import profile_ends
from jaxlogreg.inputs.numbers import are_whole, finite_numbers
from jaxlogreg.interface.text import unknown
from jaxlogreg.matrix.host import work_of
from jaxlogreg.model.predictor import FIRTH, MAXIMUM_LIKELIHOOD, Predictor, posterior_if_any
from jaxlogreg.model.summary import INTERCEPT
from jaxlogreg.objective.likelihoods import likelihood_for
from jaxlogreg.objective.params import Params, joined, shift_origin, split, to_theta
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.problem import Problem
from jaxlogreg.runtime.placement import Placement
from jaxlogreg.solvers.firth import FirthProblem
from jaxlogreg.solvers.planning import check_hessian_fits

_NO_SPREAD = 1e-13  # a singular value of the contrasts' root, in units of their standard errors


class ChiSquared(NamedTuple):
    """The result of a test."""

    statistic: float
    df: int
    p: float


def wald_test(model: Predictor, hypothesis: Any) -> ChiSquared:
    """Test that Lθ = 0 by (Lθ)ᵀ (L C Lᵀ)⁻¹ Lθ. Each row of L is a feature of a term, or a contrast."""
    places = {name: place for place, name in enumerate(model.feature_names + [INTERCEPT] * model.statistics.intercept)}
    terms, rows = {name: [place] for name, place in places.items()} | _terms(model), []
    for part in [hypothesis] if isinstance(hypothesis, str | Mapping) or not np.iterable(hypothesis) else hypothesis:
        if not isinstance(part, Mapping):
            rows += _of_term(model, _look_up("term", part, terms))
            continue
        rows.append(np.zeros(len(model.feature_names) + 1))
        for name, factor in part.items():
            rows[-1][_look_up("feature", name, places)] += finite_numbers(factor, f"the contrast's {name!r}")
        if rows[-1][model.posterior.aliased].any():
            raise ValueError(f"the contrast {dict(part)} has an aliased column, whose coefficient is not estimated")
    if not np.any(rows):
        raise ValueError(f"there is nothing to test in {hypothesis!r}: it is empty, zero or aliased")
    if np.isnan((test := _wald(model, np.array(rows))).statistic):
        raise ValueError(
            f"the covariance is singular in the test's {test.df} restrictions, "
            "as it is when the clusters are too few: test fewer at once"
        )
    return test


def term_tests(model: Predictor) -> dict[str, np.ndarray]:
    rows = {name: _of_term(model, places) for name, places in _terms(model).items()}
    tests = [_wald(model, np.array(own)) if own else ChiSquared(np.nan, 0, np.nan) for own in rows.values()]
    columns = {name: np.array([getattr(test, name) for test in tests]) for name in ChiSquared._fields}
    return {"term": np.array(list(rows), str)} | columns


def _terms(model: Predictor) -> dict[str, Any]:
    """Return each term's name -> the places of its features. Outside a formula, a term is a column."""
    encoding = model._encoding
    names = [column.name for column in encoding.columns] if encoding.columns else encoding.feature_names
    if encoding.formula:
        from jaxlogreg.inputs.formula import term_names

        names = term_names(encoding.formula)
    terms = encoding.column_of_each_feature
    return {names[term]: np.flatnonzero(terms == term) for term in np.unique(terms)}


def _look_up(what: str, name: Any, known: dict[str, Any]) -> Any:
    """A formula's terms are respelled, so spaces count only if they must."""
    near = [each for each in known if "".join(each.split()) == "".join(str(name).split())]
    if str(name) not in known and len(near) != 1:
        raise ValueError(unknown(what, name, list(known)))
    return known[str(name) if str(name) in known else near[0]]


def _of_term(model: Predictor, places: Any) -> list[np.ndarray]:
    aliased = model.posterior.aliased
    return [np.eye(1, len(aliased), place)[0] for place in places if not aliased[place]]


def _wald(model: Predictor, rows: np.ndarray) -> ChiSquared:
    """Return the test, which is NaN if its covariance is singular.

    For K > 2 classes each row is tested in all of them at once, as K - 1 differences.
    """
    theta, used = np.atleast_2d(joined(model.params)), rows.any(0)
    rows = rows[rows.any(1)][:, used]
    rows = rows / abs(rows).max(1, keepdims=True)
    independent = scipy.linalg.qr(rows.T, mode="r", pivoting=True)[1][: np.linalg.matrix_rank(rows)]
    L = np.kron(np.diff(np.eye(len(theta)), axis=0) if len(theta) > 1 else 1, rows[independent])
    used, df = np.tile(used, len(theta)), len(L)
    # From the root, since the covariance itself rounds away what tells apart such columns as a year's powers.
    root = L @ model.posterior._root[used]
    units = nonzero(np.linalg.norm(root, axis=1))
    vectors, spreads, _ = np.linalg.svd(root / units[:, None], full_matrices=False)
    if np.count_nonzero(spreads > _NO_SPREAD) < df:
        return ChiSquared(np.nan, df, np.nan)
    statistic = float(((L @ theta.ravel()[used] / units @ vectors / spreads) ** 2).sum())
    return ChiSquared(statistic, df, float(chdtrc(df, statistic)))


def profile_interval(model: Predictor, rows: Observations, level: float) -> tuple[Params, Params]:
    check_level(level)
    stats, posterior, width = model.statistics, posterior_if_any(model), len(model.feature_names)
    if len(model.classes) > 2 or stats.estimate not in (MAXIMUM_LIKELIHOOD, FIRTH):
        raise ValueError(
            "a profile interval needs two classes, and maximum likelihood or Firth's estimate; "
            f"this has {len(model.classes)}, and is: {stats.estimate}. Use table(), or bootstrap."
        )
    check_hessian_fits(width + 1, "a profile interval", "use bootstrap")
    if (posterior and posterior.kind != "laplace") or not are_whole(rows.weight):
        raise ValueError(
            "a profile interval trusts the likelihood, which robust errors and weights that are not whole numbers "
            "put in doubt: use table() with covariance='sandwich', or bootstrap"
        )
    fixed = np.append(posterior.aliased[:-1] if posterior else np.zeros(width, bool), not stats.intercept)
    placement = Placement.choose(rows.X, work_of(rows.X)._replace(members=2 * width)).widest()
    with placement.arithmetic():
        data, theta = rows.place(ModelSpec(placement, 2, stats.intercept)), to_theta(model.params)
        kind, centre = FirthProblem if stats.estimate == FIRTH else Problem, data.typical_row() * stats.intercept
        problem = kind(data.centred(0 * centre), likelihood_for(2), Penalty(0.0).for_theta(width, stats.intercept))
        here = replace(problem, data=data.minus(centre)).evaluate(shift_origin(theta, centre)).value
        same = np.isclose(here, model.objective * stats.weight / (stats.objective_weight or stats.weight), 1e-4, 1e-4)
        if not (same and np.isclose(rows.weights().sum(), stats.weight)):
            raise ValueError("these are not the rows of the fit: give its X and y, and any weights, trials and offsets")
        ends = profile_ends(problem, theta, fixed, level)
    ends[:, -1] = ends[:, -1] if stats.intercept else 0
    return split(ends[0]), split(ends[1])
