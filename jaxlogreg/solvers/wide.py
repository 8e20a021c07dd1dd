"""Fits with more columns than rows, which are solved in the span of the rows. `span.py` explains why that is exact.

The problem in the span is small. A loop in Python solves it in NumPy and in float64, whatever the dtype and the device
of X. A fit that is compiled whole solves it on the device, in the dtype of X.
"""

import math
from dataclasses import replace
from typing import TypeGuard

import jax
import numpy as np

from jaxlogreg.arrays import Array, is_traced, put, xp
from jaxlogreg.data.rows import Rows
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

_PADDING = 512  # on a device, up to this many rows of zero weight may follow the real rows
_ROUNDING = 1e-12  # strengths that differ by less are taken to be the same


def suits_the_span(task: Task) -> TypeGuard[Task[Rows]]:
    """Return whether the task has a ridge and more columns than rows, and NumPy will solve it quicker in their span."""
    rows = task.problem.data
    penalty = task.problem.penalty
    if not (type(task.problem) is Problem and isinstance(rows, Rows) and rows.is_dense and rows.choice is None):
        return False
    most_rows = rows.shape[1] + (0 if rows.placement.on_host else _PADDING)
    if rows.shape[0] > most_rows or math.prod(rows.shape) > costs.MOST_SPAN_CELLS:
        return False
    l2 = penalty.l2[..., :-1]
    if penalty.selects or not _is_a_ridge(l2):
        return False
    if len(l2) > 1 and not _agree(l2 / l2[..., :1], l2[0] / l2[0, 0, 0]):  # the members share one basis
        return False
    if not task.plan.in_sweep and task.stopping.may_separate.any():  # the warning needs each column's curvature
        return False
    return _is_quicker_in_numpy(rows, penalty, n_bounded=0)


def suits_a_traced_span(rows: Rows, penalty: Penalty) -> bool:
    """Return whether a fit that is compiled whole should be solved in the span. `penalty` is as the user stated it.

    A traced strength for each column rules the span out. Some strengths may be zero, and the span cannot represent an
    unpenalised column.
    """
    has_a_ridge = np.ndim(penalty.l2) == 0 if is_traced(penalty.l2) else _is_a_ridge(np.asarray(penalty.l2))
    if not (penalty.is_smooth and has_a_ridge):
        return False
    if math.prod(rows.shape) > costs.MOST_SPAN_CELLS:
        return False
    # A traced basis needs QR, which costs more. With a traced strength, a `vmap` or a derivative shares that cost.
    for_one_output = costs.SPAN_ROWS_FOR_ONE_OUTPUT if is_traced(penalty.l2) else costs.SPAN_ROWS_FOR_ONE_OUTPUT // 2
    return 1 < rows.shape[0] < _most_directions(rows, rows.outputs, for_one_output)


def in_a_traced_span(task: Task[Rows], l2: Array) -> tuple[Task[Rows], Span]:
    """Return (the task on the rows' coordinates in their span, the span). `l2` is a number, or one for each column.

    If `l2` is one number the span does not depend on it, so a `vmap` over strengths finds the basis only once. The rows
    stay centred on their median. In float32, an outlier that moved their mean would cost the other rows their digits.
    """
    rows = task.problem.data
    X = rows.whole().X.to_array()
    units = xp.sqrt(l2) if np.ndim(l2) else np.ones(1, rows.dtype)
    if rows.weight is not None:  # a row of padding may hold any finite number
        X = X * (rows.weight[:, None] != 0)
    span = Span(*basis_of_rows(X / units, rank=len(X)), units, bounded=np.zeros(units.shape, bool))
    return _restricted(task, span, replace(rows, X=Dense(span.coordinates), centre=None)), span


def minimise_in_the_span(task: Task[Rows], start: WarmStart, observe: Observer | None) -> Ending | None:
    """Solve the task in the span of its rows, and return an ending whose point is on all the columns.

    A column's bounds are ignored until a solution violates them. With an observer, who sees every step, all the bounds
    hold from the start. The result is None if too many columns need their bounds, or if X is not finite.
    """
    rows = task.problem.data
    penalty = task.problem.penalty
    span = start.span
    theta = penalty.project(start.theta)
    steps = start.steps
    bounded = _flagged_features(penalty.has_corners & (~penalty.is_free(theta) | (observe is not None)))
    while True:
        n_bounded = int(np.count_nonzero(bounded))
        if n_bounded and not _is_quicker_in_numpy(rows, penalty, n_bounded):
            return None
        if span is None or (bounded & ~span.bounded).any() or not _agree(span.units, _units(penalty, span.bounded)):
            span = _span_of(rows, bounded, _units(penalty, bounded))
        if span is None:
            return None
        ending = _minimise_in(span, task, WarmStart(theta, steps=steps), observe)
        if penalty.is_smooth:
            return ending
        theta = penalty.project(ending.point.theta)
        violated = _flagged_features(abs(theta - ending.point.theta) > 0) & ~span.bounded
        if not violated.any():
            return ending
        bounded = span.bounded | violated
        steps = ending.steps


def _is_a_ridge(l2: np.ndarray) -> bool:
    """Return whether every strength is positive and finite."""
    return bool(l2.size and ((l2 > 0) & (l2 < np.inf)).all())


def _is_quicker_in_numpy(rows: Rows, penalty: Penalty, n_bounded: int) -> bool:
    """Return whether NumPy in the span, with `n_bounded` columns added to it, beats a fit on all the columns."""
    n_rows = int(_rows_with_weight(rows).sum())
    outputs = rows.outputs * count_members(rows.variant, penalty)
    width = n_rows + n_bounded
    if rows.placement.accelerated and outputs * n_rows * width > costs.MOST_SPAN_MULTIPLICATIONS_ON_THE_HOST:
        return False
    return bool(
        n_rows > 1
        and n_bounded <= costs.MOST_BOUNDED_SPAN_COLUMNS
        and width < _most_directions(rows, outputs, costs.SPAN_ROWS_FOR_ONE_OUTPUT)
    )


def _most_directions(rows: Rows, outputs: int, for_one_output: int) -> float:
    """Return the limit on the size of a basis. The limit rises slowly with the outputs, which share its cost."""
    return float(min(rows.shape[1], for_one_output * outputs ** (1 / 3), costs.MOST_SPAN_ROWS))


def _units(penalty: Penalty, bounded: np.ndarray) -> np.ndarray:
    """Return (D,) divisors that give every column that is not `bounded` the same l2 as the first column."""
    l2 = penalty.l2[0, 0, :-1].astype(float)
    return np.where(bounded, 1, np.sqrt(l2 / l2[0]))


def _agree(a: np.ndarray, b: np.ndarray) -> bool:
    """Return whether two arrays of positive numbers are equal but for rounding."""
    return bool((abs(a - b) <= _ROUNDING * b).all())


def _minimise_in(span: Span, task: Task[Rows], start: WarmStart, observe: Observer | None) -> Ending:
    """Solve the task in one given span, in NumPy. The start and the ending are on all the columns."""
    whole = task.problem.data
    y, weight, offset, variant = fetch((whole.y, whole.weight, whole.offset, whole.variant))
    in_numpy = Placement(np.dtype(float))
    rows = Rows(Dense(span.coordinates), y, weight, offset, in_numpy, whole.intercept, whole.outputs, variant=variant)
    narrow = _restricted(task, span, rows)
    theta = narrow.problem.penalty.centred(span.narrowed(np.asarray(start.theta, float)))
    observe_widened = observe and (lambda members, point, steps: observe(members, _widened(point, span), steps))
    if isinstance(narrow.method, NewtonCG):  # this method measures a diagonal itself, so a placeholder is enough
        start = start._replace(preconditioner=Diagonal.of_centred_columns(np.ones_like(theta)))
    ending = narrow.plan.runner.minimise(narrow, start._replace(theta=theta), observe_widened)
    curvature = Summary.of_a_ridge()
    return ending._replace(point=_widened(ending.point, span), curvature=curvature, sample=None, span=span)


def _rows_with_weight(rows: Rows) -> np.ndarray:
    """Return (N,) flags on the rows that have weight for any member."""
    variant = rows.variant
    weight = rows.weight if variant is None or variant.counts is None else variant.counts
    has_weight = np.ones(rows.shape[0], bool) if weight is None else fetch(weight).reshape(-1, rows.shape[0]).any(0)
    if variant is not None and variant.folds is not None:
        folds, held_out = fetch((variant.folds, variant.index))
        has_weight = has_weight & (folds != held_out[:, 0]).any(0)
    return np.asarray(has_weight)


def _flagged_features(flags: np.ndarray) -> np.ndarray:
    """Return (D,) flags on the features that any member or class flags."""
    return np.asarray(flags.any((0, 1)))[:-1]


def _span_of(rows: Rows, bounded: np.ndarray, units: np.ndarray) -> Span | None:
    """Return the span of the rows that have weight, in NumPy. The result is None if X is not finite."""
    has_weight = _rows_with_weight(rows)
    X = jax.device_get(rows.compute(_entries, rows.X))
    X = np.array(X if has_weight.all() else X[has_weight], float)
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
    if not has_weight.all():
        coordinates = put(np.zeros((len(has_weight), len(basis))), has_weight, coordinates)
    return Span(basis, coordinates, units, bounded, mean if rows.centre is None else mean - rows.centre)


def _entries(X: Matrix) -> Array:
    return X.block(0, X.shape[0]).to_array()


def _restricted(task: Task[Rows], span: Span, coordinates: Rows) -> Task[Rows]:
    """Return the task on the rows' coordinates in the span."""
    problem = Problem(coordinates, task.problem.likelihood, _penalty_in(span, task.problem.penalty))
    solver = task.plan.requested_solver
    in_sweep = task.plan.in_sweep
    method: Method
    if solver == "auto" and (math.prod(problem.theta_shape) > costs.CHEAP_FACTOR_PARAMETERS or count_members(task) > 1):
        plan = Plan(solver, Host(), Diagonal, in_sweep=in_sweep)
        method = NewtonCG()
    else:
        plan, method = make_plan(problem, Options(solver), in_sweep)
    plan = replace(plan, confined=task.plan.confined)
    centre = np.zeros(len(span.basis), problem.dtype)
    return replace(task, problem=problem, plan=plan, method=method, centre=centre)


def _penalty_in(span: Span, penalty: Penalty) -> Penalty:
    """Return the penalty in the span: one ridge for the directions of the rows, and each bounded column's penalty."""
    l2 = span.ridge(penalty.l2)
    if not span.bounded.any():
        return Penalty(l2)
    kept = np.flatnonzero(np.concatenate([span.bounded, [True]]))  # with the intercept
    l2[..., -len(kept) :] = penalty.l2[..., kept]
    # The directions of the rows copy the intercept's entry, at index -1, because the intercept has no bounds.
    columns = np.concatenate([np.full(len(span.basis) + 1 - len(kept), -1), kept])
    return Penalty(l2, jax.tree.map(lambda by_column: by_column[..., columns].astype(float), penalty.nonsmooth))


def _widened(point: Point, span: Span) -> Point:
    """Return a point in the span as one on all the columns."""
    return Point(span.widened(point.theta), point.value, span.widened_gradient(point.gradient))
