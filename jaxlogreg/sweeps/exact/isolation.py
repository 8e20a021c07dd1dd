"""Keeping a fold's fit independent of the rows that the fold holds out, although the other folds train on those rows.

A fold starts only from fits to its own training rows. Folds that are solved together still share a preconditioner and a
working set, but these leave no trace in a unique optimum. So a fold is solved alone in three cases: the steps towards
its optimum can be seen in the results, its optimum may not be unique, or it has not reached an optimum.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.runtime import costs
from jaxlogreg.runtime.chunks import in_chunks
from jaxlogreg.solvers.convergence.guards import too_flat
from jaxlogreg.solvers.preconditioners import Summary
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal
from jaxlogreg.solvers.results import Results
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task
from jaxlogreg.sweeps.exact.stage import SplitRows, solve_stage
from jaxlogreg.sweeps.settings import Setting
from jaxlogreg.sweeps.shared_data import SharedData


def must_be_apart(shared_data: SharedData, template: Task, settings: Sequence[Setting]) -> bool:
    """Return whether the splits are folds that must be solved one at a time."""
    if not shared_data.splits.are_folds:
        return False
    if settings[0].depends_on_its_start:
        return True
    has_a_ridge = all(np.all(setting.penalty.l2 > 0) for setting in settings)
    return not (has_a_ridge or _optimum_is_unique_without_ridge(shared_data, template, settings[0]))


def with_failures_solved_alone(rows: SplitRows, settings: Sequence[Setting], results: Results) -> Results:
    """Return a stage's results, in which each fold that did not converge beside other folds is solved again alone."""
    failed = np.flatnonzero(results.status != Status.CONVERGED).tolist()
    folds_were_together = rows.shared_data.splits.are_folds and len(rows.splits) > 1
    if not (failed and folds_were_together):
        return results
    results = Results(*map(np.array, results))  # a copy, which is written over
    for member in failed:
        setting_index, split_index = divmod(member, len(rows.splits))
        setting = settings[setting_index]
        alone = rows.only(split_index)
        with alone.data.placement.arithmetic():
            task = alone.task([setting])
            start = alone.own_start(task)
        again = solve_stage(alone, [setting], task, start, np.zeros(1)).finished.results
        again = again._replace(seconds=again.seconds + results.seconds[member])
        for field, new_values in zip(results, again, strict=True):
            field[member] = new_values[0]
    return results


def _optimum_is_unique_without_ridge(shared_data: SharedData, template: Task, setting: Setting) -> bool:
    """Return whether each fold has at most one optimum even with no L2 penalty. That needs independent columns."""
    problem = template.problem
    # Under L1 or bounds, a shift of all the classes' coefficients alike may cost nothing.
    if problem.likelihood.outputs > 1 and not problem.penalty.is_smooth:
        return False
    if template.plan.preconditioner is Diagonal:  # a diagonal cannot show whether the columns are independent
        return False
    if problem.data.shape[0] < math.prod(problem.theta_shape):
        return False
    unpenalised = Setting(Penalty(0.0), replace(setting.options, solver="lbfgs", firth=False))
    folds_at_once = min(shared_data.most_splits, costs.FOLDS_CHECKED_AT_ONCE)
    for splits in in_chunks(range(shared_data.splits.count), folds_at_once):
        task = SplitRows.of(shared_data, problem.data, template.totals, splits).task([unpenalised])
        # A sample is enough, since columns that are independent on some of the rows are independent on all of them.
        size = task.plan.sample_size
        sample = task.problem.data.preview(size) if size else None
        curvature = Summary.of(task.measure(sample, task.cold_start()))
        if curvature.nullity.any() or too_flat(curvature, problem.eps).any():
            return False
    return True
