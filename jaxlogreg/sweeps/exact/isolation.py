"""Keeping a fold free of the rows that it holds out, which the other folds train on.

A fold starts only from fits to its own rows. Folds that are solved together still share a preconditioner and a working
set, which leave no trace at a unique optimum. So a fold is solved alone if its way there can be seen, if its optimum
may not be unique, or if it has not reached one.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.solvers.convergence.guards import too_flat
from jaxlogreg.solvers.preconditioners import Summary
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal
from jaxlogreg.solvers.results import Results
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task
from jaxlogreg.sweeps.exact.stage import SplitRows, solve_stage
from jaxlogreg.sweeps.settings import Setting
from jaxlogreg.sweeps.shared_data import SharedData, in_chunks

_FOLDS_CHECKED_AT_ONCE = 8  # each has a Gram matrix


def must_be_apart(shared_data: SharedData, template: Task, settings: Sequence[Setting]) -> bool:
    """Return whether the splits are folds that must be solved one at a time."""
    if not shared_data.splits.are_folds:
        return False
    if settings[0].depends_on_its_start:
        return True
    has_a_ridge = all(np.all(setting.penalty.l2 > 0) for setting in settings)
    return not (has_a_ridge or _the_rows_decide_the_optimum(shared_data, template, settings[0]))


def with_failures_solved_alone(rows: SplitRows, settings: Sequence[Setting], results: Results) -> Results:
    """Return a stage's results, with each fold that shared the stage and did not converge solved again by itself."""
    failed = np.flatnonzero(results.status != Status.CONVERGED).tolist()
    if not (failed and rows.shared_data.splits.are_folds and len(rows.splits) > 1):
        return results
    results = Results(*map(np.array, results))
    for member in failed:
        setting, place = divmod(member, len(rows.splits))
        alone = rows.only(place)
        with alone.data.placement.arithmetic():
            task = alone.task([settings[setting]])
            start = alone.own_start(task)
        found = solve_stage(alone, [settings[setting]], task, start, np.zeros(1)).finished.results
        found = found._replace(seconds=found.seconds + results.seconds[member])
        for field, own in zip(results, found, strict=True):
            field[member] = own[0]
    return results


def _the_rows_decide_the_optimum(shared_data: SharedData, template: Task, setting: Setting) -> bool:
    """Return whether no fold can have two optima, even with no ridge. For that its columns must be independent."""
    problem = template.problem
    # Under L1 or bounds, a shift of all the classes' coefficients alike may cost nothing.
    if (problem.likelihood.outputs > 1 and not problem.penalty.is_smooth) or template.plan.preconditioner is Diagonal:
        return False
    if problem.data.shape[0] < math.prod(problem.theta_shape):
        return False
    unpenalised = Setting(Penalty(0.0), replace(setting.options, solver="lbfgs", firth=False))
    for splits in in_chunks(range(shared_data.splits.count), min(shared_data.most_splits, _FOLDS_CHECKED_AT_ONCE)):
        task = SplitRows.of(shared_data, problem.data, template.totals, splits).task([unpenalised])
        size = task.plan.sample_size  # columns that are independent on some of the rows are so on all
        curvature = Summary.of(task.measure(task.problem.data.preview(size) if size else None, task.cold_start()))
        if curvature.nullity.any() or too_flat(curvature, problem.eps).any():
            return False
    return True
