"""Working sets, for penalties such as L1 under which most coefficients stay at zero.

The solver fits a few likely columns, checks the gradient of the others, and repeats until no other column should enter.
The likely columns are those of the sequential strong rule (Tibshirani et al. 2012). The members that are solved
together share one set.
"""

import math
from dataclasses import replace
from typing import TypeGuard

import jax
import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.data.rows import Rows
from jaxlogreg.objective.penalty import Nonsmooth
from jaxlogreg.objective.problem import Point, Problem
from jaxlogreg.runtime import costs
from jaxlogreg.solvers.options import Options
from jaxlogreg.solvers.planning import make_plan
from jaxlogreg.solvers.preconditioners.hessian import Hessian
from jaxlogreg.solvers.state import Ending, Observer, WarmStart, WorkingSet
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task


def suits_working_sets(task: Task) -> TypeGuard[Task[Rows]]:
    """Return whether the penalty selects columns, the rows are in memory, and working sets would save time."""
    data = task.problem.data
    if not (task.problem.penalty.selects and isinstance(data, Rows)) or data.placement.traced:
        return False
    tall = data.is_dense and data.shape[0] >= costs.TALL_ROWS_PER_PARAMETER * math.prod(task.problem.theta_shape)
    compiled_hessian = task.plan.runner.compiles and task.plan.preconditioner is Hessian  # each new set would compile
    return data.shape[1] > costs.COLUMNS_WORTH_A_WORKING_SET and not (tall or task.plan.pilot or compiled_hessian)


def minimise_in_working_sets(task: Task[Rows], start: WarmStart, observe: Observer | None) -> Ending:
    """Solve the task on growing working sets.

    The ending's point is on all the columns, but its curvature covers only the last working set.
    """
    problem = task.problem
    penalty = problem.penalty.nonsmooth
    assert penalty is not None
    point = start.point or problem.evaluate(start.theta)
    ratio = penalty.entry_ratio(point.gradient)  # above 1 where a coefficient at zero should leave zero
    required = _flagged_columns(penalty, (point.theta != 0) | (penalty.strength == 0))
    while True:
        chosen = _choose(problem.data, required, ratio, point.theta, start.working_set)
        sample = start.sample if chosen is start.working_set else None
        start = start._replace(sample=sample, working_set=chosen)
        if chosen is None:
            return task.plan.runner.minimise(task, start._replace(theta=point.theta, point=point), observe)
        ending = _minimise_on(chosen, task, start._replace(point=point), observe)

        theta = _widened(ending.point.theta, problem, chosen.indices)
        point = problem.evaluate(theta)
        ratio = penalty.entry_ratio(point.gradient)
        in_set = np.zeros_like(required)
        in_set[chosen.indices] = True
        solved = (ending.status == Status.CONVERGED) | (ending.status == Status.STALLED)
        missing = _flagged_columns(penalty, ~in_set[None, None]) & ((ratio > 1) | (theta != 0))
        if not (solved & missing).any():
            valid = np.isfinite(point.gradient).all((1, 2), keepdims=True)
            status = np.where(valid, ending.status, Status.INVALID_INPUT)
            return ending._replace(point=point, status=status, working_set=chosen)
        required = _flagged_columns(penalty, in_set[None, None])
        start = start._replace(steps=ending.steps)


def _minimise_on(chosen: WorkingSet, task: Task, start: WarmStart, observe: Observer | None) -> Ending:
    """Solve the task on one working set, from `start.point` on all the columns. The ending is on the set's columns."""
    assert start.point is not None
    indices = chosen.indices
    point = Point(start.point.theta[..., indices], start.point.value, start.point.gradient[..., indices])
    pair = start.pair and (start.pair[0][..., indices], start.pair[1][..., indices])
    if observe is not None:
        observe = _on_all_columns(observe, task.problem, indices)
    narrow = restricted(task, chosen)
    return narrow.plan.runner.minimise(narrow, start._replace(theta=point.theta, point=point, pair=pair), observe)


def restricted(task: Task, chosen: WorkingSet) -> Task:
    """Return the task on the chosen columns alone, which holds every other coefficient at zero."""
    indices, rows = chosen
    variant = task.problem.data.variant
    if rows.variant is not variant:
        rows = replace(rows, variant=variant)
    penalty = jax.tree.map(lambda by_column: by_column[..., indices], task.problem.penalty)
    problem = Problem(rows, task.problem.likelihood, penalty)
    plan, method = make_plan(problem, Options(task.plan.requested_solver), task.plan.in_sweep)
    return replace(task, problem=problem, method=method, centre=task.centre[indices[:-1]], plan=plan)


def _widened(narrow: np.ndarray, problem: Problem, indices: np.ndarray) -> np.ndarray:
    """Return theta on all the columns, from its values at `indices`."""
    theta = np.zeros((len(narrow), *problem.theta_shape))
    theta[..., indices] = narrow
    return theta


def _on_all_columns(observe: Observer, problem: Problem, indices: np.ndarray) -> Observer:
    """Return an observer of a working set's fit, which shows `observe` each theta on all the columns."""

    def observe_widened(members: np.ndarray, point: Point, steps: np.ndarray) -> np.ndarray:
        return observe(members, point._replace(theta=_widened(point.theta, problem, indices)), steps)

    return observe_widened


def _flagged_columns(penalty: Nonsmooth, flags: np.ndarray) -> np.ndarray:
    """Return (P,) flags on the columns that any member or class flags, and on the other columns of their groups."""
    return penalty.with_companions(flags.any((0, 1), keepdims=True))[0, 0]


def _choose(rows: Rows, required: np.ndarray, ratio: Array, theta: Array, last: WorkingSet | None) -> WorkingSet | None:
    """Return a working set of the `required` columns, the likely ones, and a few more.

    The `last` set is kept if it has all the likely columns. The result is None if a set would save no time, or would
    not fit in memory.
    """
    n_rows, n_columns = rows.shape
    ratio = np.fmax.reduce(ratio.reshape(-1, n_columns + 1))
    of_nonzero = ratio[theta.any((0, 1))]
    strength_ratio = of_nonzero[np.isfinite(of_nonzero)].max(initial=1)  # the last strength over the present one
    likely = required | (ratio > 2 - strength_ratio)
    n_likely = int(np.count_nonzero(likely))
    if last is not None and np.count_nonzero(likely[last.indices]) == n_likely:
        return last
    size = _set_size(rows, int(np.count_nonzero(required)), n_likely)
    too_large_to_copy = rows.is_dense and n_rows * size * rows.dtype.itemsize > rows.budget() / 2
    if size > n_columns / 2 or too_large_to_copy:
        return None
    best_first = np.argpartition(np.where(required, -np.inf, -ratio), size)
    indices = np.sort(best_first[:size]).astype(np.int32)
    return WorkingSet(indices, rows.take_columns(indices[:-1]))


def _set_size(rows: Rows, n_required: int, n_likely: int) -> int:
    """Return the number of columns in the next working set. The likely columns include the required ones."""
    n_rows, n_columns = rows.shape
    if rows.work.seconds() < costs.SECONDS_OF_A_CHEAP_WORKING_SET:
        n_extra = costs.LEAST_WORKING_SET_GROWTH // 4
    else:
        n_extra = costs.LEAST_WORKING_SET_GROWTH + n_required // 2
    growth_if_wide = min(n_columns // costs.COLUMNS_FOR_EACH_ADDED_COLUMN, n_rows // 2)
    most_growth = max(costs.LEAST_WORKING_SET_GROWTH, n_required, growth_if_wide)
    size = n_required + min(n_likely - n_required + n_extra, most_growth)
    if rows.placement.on_host:
        return size
    return max(costs.LEAST_COMPILED_WORKING_SET, 1 << (size - 1).bit_length())
