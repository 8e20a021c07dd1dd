"""With more columns than rows, a ridge's optimum lies in the span of the rows. So solve there, on N columns.

At the optimum l2 w = -Σ weight (y - t) x, and with an intercept Σ weight (y - t) = 0, so the rows may be centred.
In an orthonormal basis V of their span, w = c V has the penalty of c, and the rows X Vᵀ give the same log odds.
A strength for each column becomes one for all in other units, and columns with bounds are left as they are.
So small a problem is solved in NumPy and in float64, whatever X is in.
"""

import math
from dataclasses import replace

import jax
import numpy as np
import scipy.linalg

from jaxlogreg.arrays import Array, matmul, matmul_transposed, put
from jaxlogreg.data.rows import Rows, as_rows
from jaxlogreg.matrix.base import Matrix
from jaxlogreg.matrix.dense import Dense
from jaxlogreg.members import count_members
from jaxlogreg.objective.params import shift_origin, sum_to_zero
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.problem import Point, Problem
from jaxlogreg.placement import Placement
from jaxlogreg.programs import fetch
from jaxlogreg.solvers.methods.newton_cg import NewtonCG
from jaxlogreg.solvers.options import Options
from jaxlogreg.solvers.planning import make_plan
from jaxlogreg.solvers.preconditioners import Summary
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal
from jaxlogreg.solvers.runners.host import Host
from jaxlogreg.solvers.state import Ending, Observer, Span, WarmStart
from jaxlogreg.solvers.task import Plan, Task

_FEW_ROWS = 1024  # whose basis costs about as much as a fit of two classes does without it
_MOST_ROWS = 2048  # however many classes and members share that cost
_MOST_CELLS = 1 << 25  # of X, which is copied in float64
_MOST_TO_LEAVE_A_DEVICE = 3e7  # multiplications in a pass in the span; with more, an accelerator is the quicker
_MOST_BOUNDED = 256  # columns; each is a direction of its own, and costs guesses at which bounds hold
_PADDING = 512  # rows of no weight that may follow a few real ones on a device
_CHEAP_FACTOR = 64  # parameters; up to here an exact Newton step costs less than conjugate gradients
_ROUNDING = 1e-12  # strengths that differ by less are taken to be the same
_LEAST_EIGENVALUE = 1e-9  # of the largest, at which a Gram matrix still gives a basis that is right to seven digits


def suits_the_span(task: Task) -> bool:
    """Return whether the task has a ridge and more columns than rows, and is the quicker to solve in their span."""
    problem, rows, penalty = task.problem, task.problem.data, task.problem.penalty
    if not (type(problem) is Problem and isinstance(rows, Rows) and rows.is_dense and rows.choice is None):
        return False
    most_rows = rows.shape[1] + (0 if rows.placement.on_host else _PADDING)
    if rows.shape[0] > most_rows or math.prod(rows.shape) > _MOST_CELLS or rows.placement.traced:
        return False
    l2 = penalty.l2[..., :-1]
    if penalty.selects or not (l2.size and ((l2 > 0) & (l2 < np.inf)).all()):
        return False
    if len(l2) > 1 and not _agree(l2 / l2[..., :1], l2[0] / l2[0, 0, 0]):  # the members share one basis
        return False
    if not task.plan.in_batch and task.stopping.may_separate.any():  # its warning needs each column's curvature
        return False
    return _is_narrow_enough(task, n_bounded=0)


def minimise_in_the_span(task: Task, start: WarmStart, observe: Observer | None) -> Ending | None:
    """Return the ending, whose point is on all the columns; or None if many bounds are met, or X is not finite.

    A column's bounds are ignored until a solution breaks them, unless an observer is to be shown the way there.
    """
    penalty, span = task.problem.penalty, start.span
    theta, steps = penalty.project(start.theta), start.steps
    bounded = _features(penalty.has_corners & (~penalty.is_free(theta) | (observe is not None)))
    while not (n_bounded := int(np.count_nonzero(bounded))) or _is_narrow_enough(task, n_bounded):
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


def _is_narrow_enough(task: Task, n_bounded: int) -> bool:
    rows = as_rows(task.problem.data)
    n_rows, outputs = np.count_nonzero(_counted(rows)), rows.outputs * count_members(rows.variant, task.problem.penalty)
    width = n_rows + n_bounded
    if rows.placement.accelerated and outputs * n_rows * width > _MOST_TO_LEAVE_A_DEVICE:
        return False
    few_bounded = n_bounded <= _MOST_BOUNDED
    return bool(n_rows > 1 and few_bounded and width < min(rows.shape[1], _FEW_ROWS * outputs ** (1 / 3), _MOST_ROWS))


def _units(penalty: Penalty, bounded: np.ndarray) -> np.ndarray:
    """Return the divisors of the columns under which all those that are not `bounded` have the first one's l2."""
    l2 = penalty.l2[0, 0, :-1].astype(float)
    return np.where(bounded, 1, np.sqrt(l2 / l2[0]))


def _agree(a: np.ndarray, b: np.ndarray) -> bool:
    return bool((abs(a - b) <= _ROUNDING * b).all())


def _minimise_in(span: Span, task: Task, start: WarmStart, observe: Observer | None) -> Ending:
    narrow = _restricted(task, span)
    theta = shift_origin(np.asarray(start.theta, float), span.mean)
    theta = np.concatenate([matmul_transposed(theta[..., :-1] * span.units, span.basis), theta[..., -1:]], axis=-1)
    theta = np.where(narrow.problem.penalty.has_corners, theta, sum_to_zero(theta))
    shown = observe and (lambda members, point, steps: observe(members, _widened(point, span), steps))
    if isinstance(narrow.method, NewtonCG):  # which measures its own
        start = start._replace(preconditioner=Diagonal.of_centred_columns(np.ones_like(theta)))
    ending = narrow.plan.runner.minimise(narrow, start._replace(theta=theta), shown)
    curvature = Summary.of_a_ridge()
    return ending._replace(point=_widened(ending.point, span), curvature=curvature, sample=None, span=span)


def _counted(rows: Rows) -> np.ndarray:
    """Return whether each row has weight for any member."""
    weight = rows.weight if rows.variant is None or rows.variant.counts is None else rows.variant.counts
    if weight is None:
        return np.ones(rows.shape[0], bool)
    return np.asarray(fetch(weight).reshape(-1, rows.shape[0]).any(0))


def _features(flags: np.ndarray) -> np.ndarray:
    """Return (D,) flags on the features that any member or class flags."""
    return np.asarray(flags.any((0, 1)))[:-1]


def _span_of(rows: Rows, bounded: np.ndarray, units: np.ndarray) -> Span | None:
    counted = _counted(rows)
    X = jax.device_get(rows.compute(_entries, rows.X))
    X = np.array(X if counted.all() else X[counted], float)
    mean = X.mean(0) if rows.intercept else np.zeros(X.shape[1])
    X -= mean
    X /= units
    found = _orthonormal_basis(X[:, ~bounded] if bounded.any() else X, rank=len(X) - rows.intercept)
    if found is None:
        return None
    basis, coordinates = found
    if bounded.any():
        of_the_rest, basis = basis, np.zeros((len(basis), X.shape[1]))
        basis[:, ~bounded] = of_the_rest
        basis = np.r_[basis, np.flatnonzero(bounded)[:, None] == np.arange(X.shape[1])]
        coordinates = np.c_[coordinates, X[:, bounded]]
    if not counted.all():
        coordinates = put(np.zeros((len(counted), len(basis))), counted, coordinates)
    return Span(basis, mean if rows.centre is None else mean - rows.centre, coordinates, bounded, units)


def _entries(X: Matrix) -> Array:
    return X.block(0, X.shape[0]).to_array()


def _orthonormal_basis(X: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Return (V, X Vᵀ) for rows of at most this rank. The columns of X Vᵀ are orthogonal too, or nearly so."""
    gram = X @ X.T
    if not np.isfinite(gram).all():
        return None
    values, vectors = np.linalg.eigh(gram)
    values, vectors = values[-rank:], vectors[:, -rank:]
    if values[0] > _LEAST_EIGENVALUE * values[-1]:
        return (vectors / np.sqrt(values)).T @ X, vectors * np.sqrt(values)
    # Rows repeat, or a few columns dwarf the rest. With those first, pivoted QR keeps every column's digits.
    order, basis = np.argsort(-abs(X).max(0)), np.empty(X.shape)
    basis[:, order] = scipy.linalg.qr(X[:, order].T, mode="economic", pivoting=True, overwrite_a=True)[0].T
    return basis, X @ basis.T


def _restricted(task: Task, span: Span) -> Task:
    """Return the task on the rows' coordinates."""
    whole = as_rows(task.problem.data)
    y, weight, offset, variant = fetch((whole.y, whole.weight, whole.offset, whole.variant))
    in_numpy = Placement(np.dtype(float))
    rows = Rows(Dense(span.coordinates), y, weight, offset, in_numpy, whole.intercept, whole.outputs, variant=variant)
    problem = Problem(rows, task.problem.likelihood, _penalty_in(span, task.problem.penalty))
    asked, in_batch = task.plan.asked, task.plan.in_batch
    if asked == "auto" and (math.prod(problem.theta_shape) > _CHEAP_FACTOR or count_members(task) > 1):
        task = replace(task, plan=Plan(asked, Host(), Diagonal, in_batch=in_batch), method=NewtonCG())
    else:
        plan, method = make_plan(problem, Options(asked), in_batch)
        task = replace(task, plan=plan, method=method)
    return replace(task, problem=problem, centre=np.zeros(len(span.basis)))


def _penalty_in(span: Span, penalty: Penalty) -> Penalty:
    """Return the first column's ridge on each direction of the rows, and the bounded columns' own penalty."""
    own = np.flatnonzero(np.concatenate([span.bounded, [True]]))  # with the intercept
    first = np.zeros(len(span.basis) + 1 - len(own), int)
    l2 = penalty.l2[..., np.concatenate([first, own])].astype(float)
    if not span.bounded.any():
        return Penalty(l2)
    columns = np.concatenate([np.full_like(first, -1), own])  # the intercept's has no bounds
    return Penalty(l2, jax.tree.map(lambda by_column: by_column[..., columns].astype(float), penalty.nonsmooth))


def _widened(point: Point, span: Span) -> Point:
    """Return a point in the span as one on all the columns."""
    theta, value, gradient = point
    theta = np.concatenate([matmul(theta[..., :-1], span.basis) / span.units, theta[..., -1:]], axis=-1)
    of_coef = matmul(gradient[..., :-1], span.basis) * span.units + gradient[..., -1:] * span.mean
    return Point(shift_origin(theta, -span.mean), value, np.concatenate([of_coef, gradient[..., -1:]], axis=-1))
