"""When to stop, and what to call it. The test is always on the estimated gap L - L* = gᵀH⁻¹g / 2."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, in_numpy, pytree, static, xp
from jaxlogreg.control import select
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.solvers.preconditioners.base import Preconditioner
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal
from jaxlogreg.solvers.problem import Point, Totals
from jaxlogreg.solvers.state import Search, Watch
from jaxlogreg.solvers.status import RUNNING, Status

PROMISE = 0.05**2 / 2  # a gap that leaves every coefficient within 0.05 standard errors
_MOST_IDLE_ROUNDS = 6
_LEAST_CURVATURE = 1e-16  # of a column's own: columns that agree to eight digits are one
_WORST_OVER_ASKED = 1e4  # the worst gap is seldom near the truth


@pytree
class StoppingRule:
    tol: Array  # on gap / L; negative to run every step
    ceiling: Array  # on the gap itself
    max_steps: Array
    null_loss: Array  # at zero
    typical_weight: Array
    always_finite: Array  # the optimum, whatever the data: under Firth's penalty, or label smoothing
    may_separate: Array  # nothing rules it out that there is no optimum
    lacks_a_class: Array  # so there is certainly none, as in a fold or a resample that misses a rare one
    eps: float = static()

    def noise(self, point: Point, preconditioner: Preconditioner) -> Array:
        """The rounding error of an objective: of its sum, and of log odds whose terms cancel."""
        cancelling = 10 * self.eps * xp.sqrt(_squared_terms(point, preconditioner))
        return 100 * self.eps * abs(point.value) + xp.minimum(cancelling, 1e-9 * abs(point.value))

    def floor(self, point: Point, preconditioner: Preconditioner) -> Array:
        """The gap that rounding the parameters, the log odds and the gradient leaves."""
        rounded = (
            _squared_terms(point, preconditioner) + abs(point.value) + self.typical_weight * preconditioner.inflation
        )
        return 4 * self.eps**2 * rounded

    def blurred(self, point: Point, preconditioner: Preconditioner) -> Array:
        """Whether log odds are differences of terms so large, as for a row at 1e8, that rounding keeps them moving."""
        return self.eps**2 * _squared_terms(point, preconditioner) > 1e-10 * self.null_loss

    def vanished(self, point: Point, preconditioner: Preconditioner) -> Array:
        """A gap as good as none. Under separation L itself may go to 0, and gap / L never falls."""
        return xp.maximum(self.floor(point, preconditioner), 1e-14 * self.null_loss * self.may_separate)

    def hides_little(self, search: Search, preconditioner: Preconditioner, penalty: Penalty) -> Array:
        """Whether the fit would be close even if columns were so alike that only the penalty told them apart.

        Steps that are scaled by a diagonal, as all are under L1, cannot see that: the difference of two timestamps
        has a slope, and next to none of their curvature.
        """
        if penalty.is_smooth and not isinstance(preconditioner, Diagonal):
            return np.True_
        least = xp.maximum(penalty.l2 + penalty.kinks**2, _LEAST_CURVATURE * preconditioner.diagonal)
        beyond_rounding = xp.maximum(
            search.slope**2 / 2 - preconditioner.diagonal * self.floor(search.point, preconditioner), 0
        )
        worst_gap = (beyond_rounding / xp.where(least > 0, least, 1))[..., :-1].sum()
        return worst_gap <= xp.maximum(PROMISE, _WORST_OVER_ASKED * self.tol * abs(search.point.value))

    def reached(self, search: Search, preconditioner: Preconditioner, penalty: Penalty, margin: float = 1.0) -> Array:
        point = search.point
        asked = margin * xp.minimum(self.tol * abs(point.value), self.ceiling)
        floor, tiny = self.floor(point, preconditioner), abs(point.value) < 1e-4 * self.null_loss
        close = search.understatement * search.gap <= asked
        close = close if close is np.False_ else close & self.hides_little(search, preconditioner, penalty)
        close |= (search.gap <= floor) | (tiny & (search.gap <= 1e-14 * self.null_loss * self.may_separate))
        if not (penalty.is_smooth or close is np.False_):  # a coefficient that belongs at zero must be there exactly
            close &= ~((point.theta != 0) & (point.theta + search.direction == 0) & (penalty.kinks > 0)).any()
        return close & (self.tol >= 0)


def _squared_terms(point: Point, preconditioner: Preconditioner) -> Array:
    """Σ h (x θ)² over rows and columns: the size of the terms that are rounded in forming the log odds."""
    return (preconditioner.diagonal * point.theta**2).sum()


def fitted_to(stopping: StoppingRule, totals: Totals, penalty: Penalty, has_intercept: Array) -> StoppingRule:
    """`stopping`, with what depends on the data filled in."""
    total = totals.class_weights.sum()
    lacks_a_class = (totals.class_weights == 0).any() & has_intercept
    return replace(
        stopping,
        null_loss=total * np.log(len(totals.class_weights)).item(),
        typical_weight=totals.squared_weights / total,
        may_separate=~stopping.always_finite & (penalty.spares[:-1].any() | lacks_a_class),
        lacks_a_class=~stopping.always_finite & lacks_a_class,
    )


def start_watch(point: Point, stopping: StoppingRule, penalty: Penalty) -> Watch:
    valid = xp.isfinite(point.value) & xp.isfinite(point.gradient).all() & (stopping.null_loss > 0)
    valid &= (xp.minimum(penalty.l2, penalty.kinks) >= 0).all()
    status = select(valid, np.int32(RUNNING), np.int32(Status.INVALID_INPUT))
    return Watch(status, np.False_, np.int32(0), np.inf + 0 * point.value, point.value, point.value)


def headway(watch: Watch, stopping: StoppingRule, search: Search) -> Watch | None:
    """The next watch, if Python can see that the fit is falling fast and has far to go. That spares a `verdict`."""
    value, gap = search.point.value, search.gap
    if in_numpy(value, gap, watch.last_value, stopping.null_loss, stopping.tol, stopping.max_steps):
        far = max(1e-7 * stopping.null_loss, stopping.tol * abs(value))
        if search.steps < stopping.max_steps and gap > far and watch.last_value - value > 1e-5 * stopping.null_loss:
            return Watch(watch.status, np.False_, np.int32(0), min(gap, watch.least_gap), value, watch.first_value)
    return None


class Findings(NamedTuple):
    reached: Array
    hides_little: Array
    moving: Array  # see `guards.still_moving`
    lost_rank: Array  # the Hessian is flat in a direction in which X is not: those rows' curvature has underflowed
    faded: Array  # see `guards.curvature_faded`
    fresh: Array  # the rows looked at were all of them, or a sample drawn just now


def verdict(
    watch: Watch,
    stopping: StoppingRule,
    search: Search,
    preconditioner: Preconditioner,
    found: Findings,
    first_order: Array,
) -> Watch:
    """The first of the outcomes that holds, or RUNNING."""
    point, gap, noise = search.point, search.gap, stopping.noise(search.point, preconditioner)
    progress = (gap < watch.least_gap / 2) | (point.value < watch.last_value - noise)
    idle_rounds = xp.where(progress, 0, watch.idle_rounds + 1)
    spent = idle_rounds >= _MOST_IDLE_ROUNDS  # rounding is coarser than `floor` foresaw
    near_enough = (gap <= xp.minimum(PROMISE / 10, 1e-7 * stopping.null_loss)) & found.hides_little
    settled = found.reached | (spent & ~first_order & near_enough)  # the gap is small,
    believed = settled & ~found.moving & ~found.lost_rank  # and the guards find no fault with it

    allowed = xp.where(xp.isinf(stopping.ceiling), xp.maximum(PROMISE, stopping.tol * abs(point.value)), PROMISE)
    # Whatever the tolerance: beyond a gap that has vanished, rounding could balance the slope and pass for an optimum.
    runaway = found.moving & ((settled & spent) | (gap <= stopping.vanished(point, preconditioner)))
    can_tell = stopping.may_separate & found.fresh & ~stopping.blurred(point, preconditioner)
    separated = (can_tell & (runaway | (settled & found.lost_rank))) | (stopping.lacks_a_class & (settled | spent))
    resolved = ~found.faded & (stopping.floor(point, preconditioner) <= allowed)
    out_of_steps = search.steps >= stopping.max_steps
    risen = point.value > xp.maximum(watch.first_value, stopping.null_loss) + noise
    outcomes = {
        Status.CONVERGED: believed & resolved & ~stopping.lacks_a_class,
        Status.SEPARATED: separated & ~first_order,
        Status.DIVERGED: first_order & (xp.isinf(gap) | (out_of_steps & risen)),
        Status.MAX_STEPS: out_of_steps,
        Status.STALLED: believed | spent,
    }
    status = np.int32(RUNNING)
    for outcome, holds in reversed(outcomes.items()):
        status = select(holds, np.int32(outcome), status)
    return watch._replace(
        status=status,
        doubt=settled & ~believed,
        idle_rounds=idle_rounds,
        least_gap=xp.fmin(gap, watch.least_gap),
        last_value=point.value,
    )
