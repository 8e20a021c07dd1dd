"""When to stop, and what to call it. The test is always on the estimated gap L - L* = gᵀH⁻¹g / 2."""

from typing import NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, nonzero, xp
from jaxlogreg.members import any_of, dot, total
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.problem import Point
from jaxlogreg.runtime.control import may_hold
from jaxlogreg.solvers.preconditioners import has_alike_columns
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal
from jaxlogreg.solvers.state import State, Verdict
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task

PROMISE = 0.05**2 / 2  # a gap that leaves every coefficient within 0.05 standard errors

# These are shares of the null loss, the one scale that does not vanish with L under separation.
NEAR = 1e-7  # a gap under this is small enough for the guards to matter, and for a fit that is stuck to end on
NEGLIGIBLE = 1e-14  # a gap under this is as good as none
ALL_BUT_FITTED = 1e-4  # an objective under this may be on its way to 0, where gap / L never falls
_BLURRED = 1e-10  # a rounding error in the log odds that costs this much keeps them moving, as separation would

_MOST_IDLE_ROUNDS = 6  # after so many reviews without progress, rounding is coarser than was foreseen
_LEAST_CURVATURE = 1e-16  # of a column's own: columns that agree to eight digits are one
FINEST_TOLERANCE = 1e-10  # a smaller one asks a fit only to go as far as its own dtype allows
_PROMISED = 3  # times the tolerance: the true gap of a fit that has converged


def objective_noise(task: Task, state: State) -> Array:
    """Return the rounding error of the objective: that of its sum, and that of log odds whose terms cancel."""
    eps, size = task.problem.eps, abs(state.point.value)
    return 100 * eps * size + xp.minimum(10 * eps * xp.sqrt(_squared_terms(state)), 1e-9 * size)


def gap_floor(task: Task, state: State) -> Array:
    """Return the gap that is left by rounding the parameters, the log odds and the gradient."""
    of_gradient = task.stopping.typical_weight * state.preconditioner.inflation
    return 4 * task.problem.eps**2 * (_squared_terms(state) + abs(state.point.value) + of_gradient)


def negligible_gap(task: Task, state: State) -> Array:
    """Return whether a fit that may have no optimum has nothing left to gain."""
    return task.stopping.may_separate & (state.gap / task.stopping.null_loss <= NEGLIGIBLE)


def tolerance_met(task: Task, state: State, margin: float = 1.0) -> Array:
    """Return whether the gap is within `margin` times what was asked for, or is as small as it can get."""
    stopping, penalty, theta, size = task.stopping, task.problem.penalty, state.point.theta, abs(state.point.value)
    met = state.understatement * state.gap <= margin * xp.minimum(stopping.tol * size, stopping.ceiling)
    if may_hold(met):
        met = met & _alike_columns_hide_little(task, state)
    met = met | (state.gap <= gap_floor(task, state))
    if may_hold(stopping.may_separate):
        met = met | (negligible_gap(task, state) & (size / stopping.null_loss < ALL_BUT_FITTED))
    if not penalty.is_smooth and may_hold(met):  # a coefficient that belongs on a corner must be there exactly
        met = met & ~any_of(penalty.is_free(theta) & ~penalty.is_free(penalty.project(theta + state.direction)))
    return met


def _squared_terms(state: State) -> Array:
    """Return Σ h (x θ)² over rows and columns: the size of the terms that are rounded in forming the log odds."""
    return dot(state.preconditioner.diagonal, state.point.theta**2)


def _alike_columns_hide_little(task: Task, state: State) -> Array:
    """Return whether the fit would be close even if columns were so alike that only the penalty told them apart.

    Steps that are scaled by a diagonal, as proximal ones may be, cannot see that: the difference of two timestamps
    has a slope, and next to none of their curvature.
    """
    if not (task.method.proximal or isinstance(state.preconditioner, Diagonal)):
        return np.True_
    penalty, diagonal = task.problem.penalty, state.preconditioner.diagonal
    least_curvature = xp.maximum(penalty.l2 + penalty.strength**2, _LEAST_CURVATURE * diagonal)
    slope = penalty.least_slope(state.point.theta, state.point.gradient)
    beyond_rounding = xp.maximum(slope**2 / 2 - diagonal * gap_floor(task, state), 0)
    worst_gap = total((beyond_rounding / nonzero(least_curvature))[..., :-1])
    hide_little = worst_gap <= promised_gap(task, state.point)
    if isinstance(state.preconditioner, Diagonal) or not may_hold(~hide_little):
        return hide_little
    return hide_little | ~has_alike_columns(state.preconditioner)  # which any other preconditioner can see


def promised_gap(task: Task, point: Point) -> Array:
    """Return the most by which the objective of a fit that has converged is above its minimum."""
    return _PROMISED * xp.maximum(task.stopping.tol, FINEST_TOLERANCE) * abs(point.value)


def gap_if_alike(penalty: Penalty, point: Point, columns: Array) -> Array:
    """Return the gap in some penalised `columns`, were they so alike that only the penalty told them apart.

    It makes no allowance for rounding. So where it is large at the end of a fit, rounding may be hiding a true slope.
    """
    slope = penalty.least_slope(point.theta, point.gradient)
    return total((columns * slope**2 / 2 / nonzero(penalty.l2 + penalty.strength**2))[..., :-1])


def is_valid_start(task: Task, point: Point) -> Array:
    """Return whether each member's objective and penalty make sense at its first point."""
    penalty = task.problem.penalty
    sound = xp.isfinite(point.gradient) & (xp.minimum(penalty.l2, penalty.strength) >= 0)
    return xp.isfinite(point.value) & ~any_of(~sound) & (task.stopping.null_loss > 0)


class Findings(NamedTuple):
    """What a review has found."""

    met: Array  # the tolerance
    fresh: Array  # the rows that the guards saw were all of them, or a sample drawn just now
    moving: Array  # these five are explained in `guards.py`
    escaping: Array
    stale: Array
    lost_rank: Array
    faded: Array


def next_verdict(task: Task, state: State, found: Findings) -> Verdict:
    """Return the first of the outcomes that holds, or RUNNING."""
    stopping, last, gap, value = task.stopping, state.verdict, state.gap, state.point.value
    noise, floor = objective_noise(task, state), gap_floor(task, state)
    progressed = (gap < last.least_gap / 2) | (value < last.last_value - noise)
    idle_rounds = xp.where(progressed, 0, last.idle_rounds + 1)
    stuck = idle_rounds >= _MOST_IDLE_ROUNDS

    settled = found.met  # the gap is small,
    if may_hold(stuck):
        near_enough = (gap <= PROMISE / 10) & (gap / stopping.null_loss <= NEAR)
        settled = settled | (stuck & near_enough & _alike_columns_hide_little(task, state))
    believed = settled & ~(found.moving | found.stale | found.lost_rank)  # and the guards find no fault with it
    allowed = xp.where(xp.isinf(stopping.ceiling), xp.maximum(PROMISE, stopping.tol * abs(value)), PROMISE)
    resolved = ~found.faded & (floor <= allowed)  # rounding leaves room to tell
    penalty = task.problem.penalty
    if penalty.selects and task.problem.dtype == np.float32:  # the floor is too low: see `penalty_curvature`
        most = promised_gap(task, state.point) if task.problem.data.placement.can_widen else allowed
        hides_much = gap_if_alike(penalty, state.point, penalty.strength > 0) > most
        resolved = resolved & ~(hides_much & has_alike_columns(state.preconditioner))

    # Whatever the tolerance: beyond a negligible gap, rounding could balance the slope and pass for an optimum.
    runaway = found.escaping & ((settled & stuck) | (gap <= floor) | negligible_gap(task, state))
    blurred = task.problem.eps**2 * _squared_terms(state) / stopping.null_loss > _BLURRED
    separated = stopping.may_separate & found.fresh & ~blurred & (runaway | (settled & found.lost_rank))
    outcomes = {
        Status.INVALID_INPUT: ~xp.isfinite(value),  # see `state_before`
        Status.CONVERGED: believed & resolved & ~stopping.lacks_a_class,
        Status.SEPARATED: separated | (stopping.lacks_a_class & (settled | stuck)),
        Status.MAX_STEPS: state.steps >= stopping.max_steps,
        Status.STALLED: believed | stuck,
    }
    status = last.status
    for outcome, holds in reversed(outcomes.items()):
        status = xp.where(holds, np.int32(outcome), status) if may_hold(holds) else status
    return Verdict(status, settled & ~believed, idle_rounds, xp.fmin(gap, last.least_gap), value)
