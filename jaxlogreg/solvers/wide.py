"""Fits with more columns than rows, which are solved in the span of the rows. See `span.py`.

A loop in Python solves so small a problem in NumPy and in float64, whatever X is in. A fit that is compiled whole
solves it on the device, in the dtype of X.
"""

import math
from dataclasses import replace

import jax
import numpy as np

from jaxlogreg.arrays import Array, is_traced, put, xp
from jaxlogreg.data.rows import Rows, as_rows
from jaxlogreg.matrix.base import Matrix
from jaxlogreg.matrix.dense import Dense
from jaxlogreg.members import count_members
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.problem import Point, Problem
from jaxlogreg.runtime import costs
from jaxlogreg.runtime.placement import Placement
from jaxlogreg.runtime.programs import fetch
from jaxlogreg.solvers.methods.newton_cg import NewtonCG
from jaxlogreg.solvers.options import Options
from jaxlogreg.solvers.planning import make_plan
from jaxlogreg.solvers.preconditioners import Summary
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal
from jaxlogreg.solvers.runners.host import Host
from jaxlogreg.solvers.span import Span, basis_of_rows
from jaxlogreg.solvers.state import Ending, Observer, WarmStart
from jaxlogreg.solvers.task import Method, Plan, Task

_PADDING = 512  # rows of no weight that may follow a few real ones on a device
_ROUNDING = 1e-12  # strengths that differ by less are taken to be the same


def suits_the_span(task: Task) -> bool:
    """Return whether the task has a ridge and more columns than rows, and NumPy will solve it quicker in their span."""
    problem, rows, penalty = task.problem, task.problem.data, task.problem.penalty
    if not (type(problem) is Problem and isinstance(rows, Rows) and rows.is_dense and rows.choice is None):
        return False
    most_rows = rows.shape[1] + (0 if rows.placement.on_host else _PADDING)
    if rows.shape[0] > most_rows or math.prod(rows.shape) > costs.MOST_SPAN_CELLS:
        return False
    l2 = penalty.l2[..., :-1]
    if penalty.selects or not _is_a_ridge(l2):
        return False
    if len(l2) > 1 and not _agree(l2 / l2[..., :1], l2[0] / l2[0, 0, 0]):  # the members share one basis
        return False
    if not task.plan.in_sweep and task.stopping.may_separate.any():  # its warning needs each column's curvature
        return False
    return _is_quicker_in_numpy(task, n_bounded=0)


def suits_a_traced_span(rows: Rows, penalty: Penalty) -> bool:
    """Return whether a fit that is compiled whole should be solved in the span. `penalty` is as its user stated it.

    Traced strengths for each column will not do, since some may be zero, and the span has no place for such a column.
    """
    has_a_ridge = np.ndim(penalty.l2) == 0 if is_traced(penalty.l2) else _is_a_ridge(np.asarray(penalty.l2))
    if not (penalty.is_smooth and has_a_ridge):
        return False
    # A traced basis takes QR, and so costs more. But under a traced strength a `vmap` or a derivative shares that cost.
    n_rows, few_rows = (
        rows.shape[0],
        costs.SPAN_ROWS_FOR_ONE_OUTPUT if is_traced(penalty.l2) else costs.SPAN_ROWS_FOR_ONE_OUTPUT // 2,
    )
    return math.prod(rows.shape) <= costs.MOST_SPAN_CELLS and 1 < n_rows < _most_directions(
        rows, rows.outputs, few_rows
    )


def in_a_traced_span(task: Task, l2: Array) -> tuple[Task, Span]:
    """Return the task on the rows' coordinates, and their span. `l2` is one number, or has an entry for each column.

    With one number the span does not depend on it, and so a `vmap` over strengths finds the basis only once.
    The rows stay centred on their median: in float32, an outlier in their mean would cost the others their digits.
    """
    rows = as_rows(task.problem.data)
    X, units = rows.whole().X.to_array(), xp.sqrt(l2) if np.ndim(l2) else np.ones(1, rows.dtype)
    if rows.weight is not None:  # a row of padding may hold any finite number
        X = X * (rows.weight[:, None] != 0)
    span = Span(*basis_of_rows(X / units, rank=len(X)), units, bounded=np.zeros(units.shape, bool))
    return _restricted(task, span, replace(rows, X=Dense(span.coordinates), centre=None)), span


def minimise_in_the_span(task: Task, start: WarmStart, observe: Observer | None) -> Ending | None:
    """Return the ending, whose point is on all the columns; or None if many bounds are met, or X is not finite.

    A column's bounds are ignored until a solution breaks them, unless an observer is to be shown the way there.
    """
    penalty, span = task.problem.penalty, start.span
    theta, steps = penalty.project(start.theta), start.steps
    bounded = _features(penalty.has_corners & (~penalty.is_free(theta) | (observe is not None)))
    while not (n_bounded := int(np.count_nonzero(bounded))) or _is_quicker_in_numpy(task, n_bounded):
        if span is None or (bounded & ~span.bounded).any() or not _agree(span.units, _units(penalty, span.bounded)):
            span = _span_of(as_rows(task.problem.data), bounded, _units(penalty, bounded))
        if span is None:
            break
        ending = _minimise_in(span, task, WarmStart(theta, steps=steps), observe)
        theta, steps = penalty.project(ending.point.theta), ending.steps
        if penalty.is_smooth or not (broken := _features(abs(theta - ending.point.theta) > 0) & ~span.bounded).any():
            return ending
        bounded = span.bounded | broken
    return None


def _is_a_ridge(l2: np.ndarray) -> bool:
    return bool(l2.size and ((l2 > 0) & (l2 < np.inf)).all())


def _is_quicker_in_numpy(task: Task, n_bounded: int) -> bool:
    rows = as_rows(task.problem.data)
    n_rows, outputs = int(_counted(rows).sum()), rows.outputs * count_members(rows.variant, task.problem.penalty)
    width = n_rows + n_bounded
    if rows.placement.accelerated and outputs * n_rows * width > costs.MOST_SPAN_MULTIPLICATIONS_ON_THE_HOST:
        return False
    return bool(
        n_rows > 1
        and n_bounded <= costs.MOST_BOUNDED_SPAN_COLUMNS
        and width < _most_directions(rows, outputs, costs.SPAN_ROWS_FOR_ONE_OUTPUT)
    )


def _most_directions(rows: Rows, outputs: int, for_one_output: int) -> float:
    """Return the limit on the size of a basis. It rises slowly with the outputs, which share the cost of finding it."""
    return float(min(rows.shape[1], for_one_output * outputs ** (1 / 3), costs.MOST_SPAN_ROWS))


def _units(penalty: Penalty, bounded: np.ndarray) -> np.ndarray:
    """Return the divisors of the columns under which all those that are not `bounded` have the first one's l2."""
    l2 = penalty.l2[0, 0, :-1].astype(float)
    return np.where(bounded, 1, np.sqrt(l2 / l2[0]))


def _agree(a: np.ndarray, b: np.ndarray) -> bool:
    return bool((abs(a - b) <= _ROUNDING * b).all())


def _minimise_in(span: Span, task: Task, start: WarmStart, observe: Observer | None) -> Ending:
    whole = as_rows(task.problem.data)
    y, weight, offset, variant = fetch((whole.y, whole.weight, whole.offset, whole.variant))
    in_numpy = Placement(np.dtype(float))
    rows = Rows(Dense(span.coordinates), y, weight, offset, in_numpy, whole.intercept, whole.outputs, variant=variant)
    narrow, theta = _restricted(task, span, rows), span.narrowed(np.asarray(start.theta, float))
    theta = narrow.problem.penalty.centred(theta)
    shown = observe and (lambda members, point, steps: observe(members, _widened(point, span), steps))
    if isinstance(narrow.method, NewtonCG):  # which measures its own
        start = start._replace(preconditioner=Diagonal.of_centred_columns(np.ones_like(theta)))
    ending = narrow.plan.runner.minimise(narrow, start._replace(theta=theta), shown)
    curvature = Summary.of_a_ridge()
    return ending._replace(point=_widened(ending.point, span), curvature=curvature, sample=None, span=span)


def _counted(rows: Rows) -> np.ndarray:
    """Return whether each row has weight for any member."""
    variant = fetch(rows.variant)
    weight = rows.weight if variant is None or variant.counts is None else variant.counts
    counted = np.ones(rows.shape[0], bool) if weight is None else fetch(weight).reshape(-1, rows.shape[0]).any(0)
    if variant is not None and variant.folds is not None:
        counted = counted & (variant.folds != variant.index[:, 0]).any(0)
    return np.asarray(counted)


def _features(flags: np.ndarray) -> np.ndarray:
    """Return (D,) flags on the features that any member or class flags."""
    return np.asarray(flags.any((0, 1)))[:-1]


def _span_of(rows: Rows, bounded: np.ndarray, units: np.ndarray) -> Span | None:
    """Return the span in NumPy, from only the rows that count; or None if X is not finite."""
    counted = _counted(rows)
    X = jax.device_get(rows.compute(_entries, rows.X))
    X = np.array(X if counted.all() else X[counted], float)
    mean = X.mean(0) if rows.intercept else np.zeros(X.shape[1])
    X -= mean
    X /= units
    basis, coordinates = basis_of_rows(X[:, ~bounded] if bounded.any() else X, rank=len(X) - rows.intercept)
    if bounded.any():
        basis = put(np.zeros((len(basis), X.shape[1])), np.s_[:, ~bounded], basis)
        basis = np.r_[basis, np.flatnonzero(bounded)[:, None] == np.arange(X.shape[1])]
        coordinates = np.c_[coordinates, X[:, bounded]]
    if not np.isfinite(coordinates).all():
        return None
    if not counted.all():
        coordinates = put(np.zeros((len(counted), len(basis))), counted, coordinates)
    return Span(basis, coordinates, units, bounded, mean if rows.centre is None else mean - rows.centre)


def _entries(X: Matrix) -> Array:
    return X.block(0, X.shape[0]).to_array()


def _restricted(task: Task, span: Span, coordinates: Rows) -> Task:
    """Return the task on the rows' coordinates in the span."""
    problem = Problem(coordinates, task.problem.likelihood, _penalty_in(span, task.problem.penalty))
    asked, in_sweep = task.plan.asked, task.plan.in_sweep
    method: Method
    if asked == "auto" and (math.prod(problem.theta_shape) > costs.CHEAP_FACTOR_PARAMETERS or count_members(task) > 1):
        plan, method = Plan(asked, Host(), Diagonal, in_sweep=in_sweep), NewtonCG()
    else:
        plan, method = make_plan(problem, Options(asked), in_sweep)
    plan, centre = replace(plan, confined=task.plan.confined), np.zeros(len(span.basis), problem.dtype)
    return replace(task, problem=problem, plan=plan, method=method, centre=centre)


def _penalty_in(span: Span, penalty: Penalty) -> Penalty:
    """Return one ridge on each direction of the rows, and the bounded columns' own penalty."""
    l2 = span.ridge(penalty.l2)
    if not span.bounded.any():
        return Penalty(l2)
    own = np.flatnonzero(np.concatenate([span.bounded, [True]]))  # with the intercept
    l2[..., -len(own) :] = penalty.l2[..., own]
    columns = np.concatenate([np.full(len(span.basis) + 1 - len(own), -1), own])  # the intercept's has no bounds
    return Penalty(l2, jax.tree.map(lambda by_column: by_column[..., columns].astype(float), penalty.nonsmooth))


def _widened(point: Point, span: Span) -> Point:
    """Return a point in the span as one on all the columns."""
    return Point(span.widened(point.theta), point.value, span.widened_gradient(point.gradient))
