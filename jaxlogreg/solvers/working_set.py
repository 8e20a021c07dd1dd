"""Under L1 most coefficients stay at zero. So solve on a few likely columns, check the rest, and repeat.

The likely ones are those of the sequential strong rule (Tibshirani et al. 2012). A batch shares one set.
"""

import math
from dataclasses import replace

import jax
import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.data.rows import Rows, as_rows
from jaxlogreg.objective.penalty import Nonsmooth
from jaxlogreg.objective.problem import Point, Problem
from jaxlogreg.runtime import costs
from jaxlogreg.solvers.options import Options
from jaxlogreg.solvers.planning import make_plan
from jaxlogreg.solvers.preconditioners.hessian import Hessian
from jaxlogreg.solvers.state import Ending, Observer, WarmStart, WorkingSet
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task


def suits_working_sets(task: Task) -> bool:
    data = task.problem.data
    tall = data.is_dense and data.shape[0] >= costs.TALL_ROWS_PER_PARAMETER * math.prod(task.problem.theta_shape)
    all_at_once = task.plan.runner.compiles and task.plan.preconditioner is Hessian  # and each new set would compile
    wide = data.shape[1] > costs.COLUMNS_WORTH_A_WORKING_SET and not (tall or task.plan.pilot or all_at_once)
    return task.problem.penalty.selects and wide and isinstance(data, Rows) and not data.placement.traced


def minimise_in_working_sets(task: Task, start: WarmStart, observe: Observer | None) -> Ending:
    """Return the ending, whose point is on all the columns, and whose curvature is on the last set."""
    problem, penalty = task.problem, task.problem.penalty.nonsmooth
    assert penalty is not None
    point = start.point or problem.evaluate(start.theta)
    ratio, held = penalty.entry_ratio(point.gradient), _columns(penalty, (point.theta != 0) | (penalty.strength == 0))
    while True:
        chosen = _choose(as_rows(problem.data), held, ratio, point.theta, start.working_set)
        start = start._replace(sample=start.sample if chosen is start.working_set else None, working_set=chosen)
        if chosen is None:
            return task.plan.runner.minimise(task, start._replace(theta=point.theta, point=point), observe)
        places = chosen.places
        known = Point(point.theta[..., places], point.value, point.gradient[..., places])
        pair = start.pair and (start.pair[0][..., places], start.pair[1][..., places])
        narrow, start_there = restricted(task, chosen), start._replace(theta=known.theta, point=known, pair=pair)
        ending = narrow.plan.runner.minimise(narrow, start_there, observe and _on_all_columns(observe, problem, places))

        theta, held = _widened(ending.point.theta, problem, places), np.zeros_like(held)
        held[places] = True
        point, status = problem.evaluate(theta), ending.status
        ratio, solved = penalty.entry_ratio(point.gradient), (status == Status.CONVERGED) | (status == Status.STALLED)
        if not (solved & _columns(penalty, ~held[None, None]) & ((ratio > 1) | (theta != 0))).any():
            status = np.where(np.isfinite(point.gradient).all((1, 2), keepdims=True), status, Status.INVALID_INPUT)
            return ending._replace(point=point, status=status, working_set=chosen)
        held, start = _columns(penalty, held[None, None]), start._replace(steps=ending.steps)


def restricted(task: Task, chosen: WorkingSet) -> Task:
    """Return the task with every other coefficient held at zero."""
    (places, rows), whole = chosen, as_rows(task.problem.data)
    rows = rows if rows.variant is whole.variant else replace(rows, variant=whole.variant)
    penalty = jax.tree.map(lambda by_column: by_column[..., places], task.problem.penalty)
    problem = Problem(rows, task.problem.likelihood, penalty)
    plan, method = make_plan(problem, Options(task.plan.asked), task.plan.in_sweep)
    return replace(task, problem=problem, method=method, centre=task.centre[places[:-1]], plan=plan)


def _widened(narrow: np.ndarray, problem: Problem, places: np.ndarray) -> np.ndarray:
    """Return theta on all the columns, from its values at `places`."""
    theta = np.zeros((len(narrow), *problem.theta_shape))
    theta[..., places] = narrow
    return theta


def _on_all_columns(observe: Observer, problem: Problem, places: np.ndarray) -> Observer:
    return lambda members, point, steps: observe(
        members, point._replace(theta=_widened(point.theta, problem, places)), steps
    )


def _columns(penalty: Nonsmooth, flags: np.ndarray) -> np.ndarray:
    """Return (P,) flags on the columns that any member or class flags, and on their companions."""
    return penalty.with_companions(flags.any((0, 1), keepdims=True))[0, 0]


def _choose(rows: Rows, held: np.ndarray, ratio: Array, theta: Array, last: WorkingSet | None) -> WorkingSet | None:
    """Return the columns held, the likely ones and some to spare; or None if that would save nothing, or not fit."""
    (n_rows, n_columns), count = rows.shape, int(np.count_nonzero(held))
    ratio = np.fmax.reduce(ratio.reshape(-1, n_columns + 1))
    of_nonzero = ratio[theta.any((0, 1))]
    eased = of_nonzero[np.isfinite(of_nonzero)].max(initial=1)  # the last strength over this one
    likely = held | (ratio > 2 - eased)
    n_likely = int(np.count_nonzero(likely))
    if last is not None and np.count_nonzero(likely[last.places]) == n_likely:
        return last
    most = max(costs.LEAST_WORKING_SET_GROWTH, count, min(n_columns // 50, n_rows // 2))
    spare = (
        costs.LEAST_WORKING_SET_GROWTH // 4
        if rows.work.seconds() < 1e-3
        else costs.LEAST_WORKING_SET_GROWTH + count // 2
    )  # a new set is then dear
    size = count + min(n_likely - count + spare, most)
    if not rows.placement.on_host:  # each size compiles
        size = max(64, 1 << (size - 1).bit_length())
    if size > n_columns / 2 or rows.is_dense * n_rows * size * rows.dtype.itemsize > rows.placement.budget / 2:
        return None
    places = np.sort(np.argpartition(np.where(held, -np.inf, -ratio), size)[:size]).astype(np.int32)
    return WorkingSet(places, rows.take_columns(places[:-1]))
