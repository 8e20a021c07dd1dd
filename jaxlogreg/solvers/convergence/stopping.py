"""When a fit stops, and with which status. The test is always on the estimate gᵀH⁻¹g / 2 of the gap L - L*."""

from typing import NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, nonzero, xp
from jaxlogreg.members import any_of, dot, total
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.problem import Point
from jaxlogreg.runtime.control import may_hold
from jaxlogreg.solvers.preconditioners import has_collinear_columns
from jaxlogreg.solvers.state import State, Verdict
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task

PROMISE = 0.05**2 / 2  # a gap that leaves every coefficient within 0.05 standard errors

# These are shares of the null loss, the one scale that does not vanish with L under separation.
NEAR = 1e-7  # a gap under this is small enough for the guards to matter, and for a stuck fit to end
NEGLIGIBLE = 1e-14  # a gap under this is as good as none
ALL_BUT_FITTED = 1e-4  # an objective under this may be on its way to 0, where gap / L never falls
_BLURRED = 1e-10  # if rounding the log odds costs this much, they keep moving as they would under separation

_MOST_IDLE_ROUNDS = 6  # after so many reviews without progress, rounding is coarser than `gap_floor` estimates
_LEAST_CURVATURE = 1e-16  # relative to a column's curvature; columns that agree to eight digits count as identical
_MOSTLY_ROUNDING = 0.1  # rounding excuses a slope only if what it cannot explain is under this share of the promise
FINEST_TOLERANCE = 1e-10  # a smaller tolerance asks a fit only to go as far as its dtype allows
_TOLERANCE_MULTIPLE = 3  # the true gap of a converged fit is at most this many times the tolerance


def objective_noise(task: Task, state: State) -> Array:
    """Return the rounding error of the objective, from its sum over rows and from cancellation in the log odds."""
    eps = task.problem.eps
    size = abs(state.point.value)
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
    stopping = task.stopping
    penalty = task.problem.penalty
    theta = state.point.theta
    size = abs(state.point.value)
    met = state.understatement * state.gap <= margin * xp.minimum(stopping.tol * size, stopping.ceiling)
    if may_hold(met):
        met = met & _collinearity_hides_little(task, state)
    met = met | (state.gap <= gap_floor(task, state))
    if may_hold(stopping.may_separate):
        met = met | (negligible_gap(task, state) & (size / stopping.null_loss < ALL_BUT_FITTED))
    if not penalty.is_smooth and may_hold(met):  # a coefficient that belongs at zero or a bound must be exactly there
        met = met & ~any_of(penalty.is_free(theta) & ~penalty.is_free(penalty.project(theta + state.direction)))
    return met


def _squared_terms(state: State) -> Array:
    """Return Σ h (x θ)² over rows and columns: the size of the terms that are rounded in forming the log odds."""
    return dot(state.preconditioner.diagonal, state.point.theta**2)


def _collinearity_hides_little(task: Task, state: State) -> Array:
    """Return whether the gap would still be small if columns were so collinear that only the penalty told them apart.

    A step that is scaled by a diagonal, as a proximal step may be, cannot detect such columns. For example, the
    difference of two timestamps has a slope, but almost none of the curvature of either column.
    """
    if state.preconditioner.sees_collinear_columns and not task.method.proximal:
        return np.True_
    penalty = task.problem.penalty
    diagonal = state.preconditioner.diagonal
    least_curvature = xp.maximum(penalty.l2 + penalty.strength**2, _LEAST_CURVATURE * diagonal)
    slope = penalty.least_slope(state.point.theta, state.point.gradient)
    beyond_rounding = xp.maximum(slope**2 / 2 - diagonal * gap_floor(task, state), 0)
    worst_gap, beyond = (total((part / nonzero(least_curvature))[..., :-1]) for part in (slope**2 / 2, beyond_rounding))
    promised = promised_gap(task, state.point)
    hide_little = (worst_gap <= promised) | (beyond <= _MOSTLY_ROUNDING * promised)
    if not (state.preconditioner.sees_collinear_columns and may_hold(~hide_little)):
        return hide_little
    return hide_little | ~has_collinear_columns(state.preconditioner)


def promised_gap(task: Task, point: Point) -> Array:
    """Return the most by which the objective of a fit that has converged is above its minimum."""
    return _TOLERANCE_MULTIPLE * xp.maximum(task.stopping.tol, FINEST_TOLERANCE) * abs(point.value)


def gap_if_collinear(penalty: Penalty, point: Point, columns: Array) -> Array:
    """Return the gap in the flagged `columns`, supposing them so collinear that only the penalty tells them apart.

    The estimate makes no allowance for rounding. So if it is large at the end of a fit, rounding may be hiding a true
    slope.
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

    met: Array  # whether the gap is within the tolerance
    fresh: Array  # whether the guards saw all the rows, or a newly drawn sample
    moving: Array  # these five are explained in `guards.py`
    escaping: Array
    stale: Array
    lost_rank: Array
    faded: Array


def next_verdict(task: Task, state: State, found: Findings) -> Verdict:
    """Return each member's verdict after a review. The status is the first of `outcomes` that holds, or RUNNING."""
    stopping = task.stopping
    last = state.verdict
    gap = state.gap
    value = state.point.value
    noise = objective_noise(task, state)
    floor = gap_floor(task, state)
    progressed = (gap < last.least_gap / 2) | (value < last.last_value - noise)
    idle_rounds = xp.where(progressed, 0, last.idle_rounds + 1)
    stuck = idle_rounds >= _MOST_IDLE_ROUNDS

    settled = found.met  # the gap is small
    if may_hold(stuck):
        near_enough = (gap <= PROMISE / 10) & (gap / stopping.null_loss <= NEAR)
        settled = settled | (stuck & near_enough & _collinearity_hides_little(task, state))
    trusted = settled & ~(found.moving | found.stale | found.lost_rank)  # the guards find no fault with the gap
    allowed = xp.where(xp.isinf(stopping.ceiling), xp.maximum(PROMISE, stopping.tol * abs(value)), PROMISE)
    resolved = ~found.faded & (floor <= allowed)  # rounding is too small to hide a larger gap
    penalty = task.problem.penalty
    if penalty.selects and task.problem.dtype == np.float32:  # the floor is too low: see `penalty_curvature`
        most = promised_gap(task, state.point) if task.problem.data.placement.can_widen else allowed
        hides_much = gap_if_collinear(penalty, state.point, penalty.strength > 0) > most
        resolved = resolved & ~(hides_much & has_collinear_columns(state.preconditioner))

    # This ignores the tolerance. Below a negligible gap, rounding could cancel the slope and imitate an optimum.
    runaway = found.escaping & ((settled & stuck) | (gap <= floor) | negligible_gap(task, state))
    blurred = task.problem.eps**2 * _squared_terms(state) / stopping.null_loss > _BLURRED
    separated = stopping.may_separate & found.fresh & ~blurred & (runaway | (settled & found.lost_rank))
    outcomes = {
        Status.INVALID_INPUT: ~xp.isfinite(value),  # see `state_before`
        Status.CONVERGED: trusted & resolved & ~stopping.lacks_a_class,
        Status.SEPARATED: separated | (stopping.lacks_a_class & (settled | stuck)),
        Status.MAX_STEPS: state.steps >= stopping.max_steps,
        Status.STALLED: trusted | stuck,
    }
    status = last.status
    for outcome, holds in reversed(outcomes.items()):
        if may_hold(holds):
            status = xp.where(holds, np.int32(outcome), status)
    return Verdict(status, settled & ~trusted, idle_rounds, xp.fmin(gap, last.least_gap), value)
