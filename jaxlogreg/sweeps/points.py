"""The points of a grid. A path of strengths that is given as "auto" is worked out from the rows."""

import functools
import itertools
from dataclasses import replace

import numpy as np

from jaxlogreg.inputs.encoding import Encoding
from jaxlogreg.inputs.request import Request
from jaxlogreg.inputs.strengths import read_penalty, spread_of
from jaxlogreg.objective.likelihoods import likelihood_for
from jaxlogreg.objective.problem import Totals
from jaxlogreg.solvers.dispatch import fit_null_model
from jaxlogreg.sweeps import grid
from jaxlogreg.sweeps.grid import Grid, Point, with_keywords
from jaxlogreg.sweeps.settings import Setting
from jaxlogreg.sweeps.shared_data import SharedData

_PATH_DECADES = 3
_LEAST_L1_RATIO = 0.001  # a path of ridge penalties starts as if it had this, as glmnet's does
_WIDEST_PRIOR = 30  # in log odds: the spread that the weakest ridge of a path allows the rows, before they are seen


def points_of(grids: list[Grid], request: Request, shared_data: SharedData, encoding: Encoding) -> list[Point]:
    """Return every combination of each grid's values, with the last key changing fastest."""

    @functools.cache
    def path(name: str) -> list[float]:
        if name == "l2":
            return _ridge_path(request, shared_data)
        at_strength_one = with_keywords(replace(request, l1_ratio=1.0), {name: 1.0})
        strongest = _strength_of_the_first_entry(at_strength_one, shared_data, encoding)
        return (strongest * np.logspace(0, -_PATH_DECADES, grid.PATH_LENGTH)).tolist()

    points = []
    for axes in grids:
        for values in itertools.product(*(path(name) if given == "auto" else given for name, given in axes.items())):
            point = dict(zip(axes, values, strict=True))
            if axes.get("alpha") == "auto":
                point["alpha"] /= max(point.get("l1_ratio", request.l1_ratio), _LEAST_L1_RATIO)
            points.append(point)
    return points


def _ridge_path(request: Request, shared_data: SharedData) -> list[float]:
    """Return strengths from ten times all the rows' curvature, which leaves next to nothing, down to a vague prior."""
    rows = shared_data.rows
    totals = shared_data.totals or Totals.of(rows, likelihood_for(shared_data.n_classes))
    variances = np.ones(rows.shape[1]) if request.standardize else spread_of(rows)[0, 0, :-1] ** 2
    strongest = 10 * totals.curvature.item() / shared_data.n_classes * variances.sum()
    typical_total = min(variances.sum(), len(variances) * np.median(variances))  # whatever a few columns' units
    weakest = (totals.squared_weights / totals.weight).item() * typical_total / _WIDEST_PRIOR**2
    divisor = totals.weight.item() if request.reduction == "mean" else 1.0
    return (np.geomspace(strongest, weakest, grid.PATH_LENGTH) / divisor).tolist()


def _strength_of_the_first_entry(at_strength_one: Request, shared_data: SharedData, encoding: Encoding) -> float:
    """Return the strength at which the first penalised coefficient enters the fit of the unpenalised ones."""
    options = Request("lbfgs", reduction=at_strength_one.reduction, label_smoothing=at_strength_one.label_smoothing)
    problem = shared_data.task(Setting(read_penalty(at_strength_one, encoding), options)).problem
    penalty = problem.penalty.nonsmooth
    if penalty is None or not (penalty.strength > 0).any():
        raise ValueError('"auto" is a path of penalties, and no feature is penalised')
    is_penalised = penalty.strength[0, 0] > 0
    ratio = penalty.entry_ratio(fit_null_model(problem, ~is_penalised[:-1]).gradient)
    return float(ratio[..., is_penalised].max() * (1 + np.sqrt(problem.eps)))
