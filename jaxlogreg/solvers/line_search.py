"""Newton, L-BFGS and their proximal forms: one backtracking line search, along different directions."""

from typing import NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, inner, pytree, static, xp
from jaxlogreg.control import when
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.solvers.audit import Audit
from jaxlogreg.solvers.preconditioners.base import Preconditioner
from jaxlogreg.solvers.problem import Point
from jaxlogreg.solvers.proximal import proximal_step
from jaxlogreg.solvers.quasi_newton import Memory
from jaxlogreg.solvers.state import Search

_SUFFICIENT = 1e-4  # of the fall that the slope promises
_MOST_REJECTIONS = 25


class _Work(NamedTuple):
    memory: Memory
    length: Array  # of the trial step, as a share of the direction
    rejections: Array  # in a row
    patience: Array  # steps in which the gap must fall tenfold,
    waited: Array  # those taken,
    mark: Array  # and the gap before them
    audit: Audit


@pytree
class LineSearch:
    """With no memory it pauses for a fresh Hessian after each step, and is Newton's method."""

    memory: int = static()
    patience: int = static(default=1)

    first_order = False

    def init(self, point: Point, scale: Array) -> Search:
        zero, none = 0 * point.value, np.int32(0)
        work = _Work(
            Memory.empty(self.memory, point.gradient, scale),
            1 + zero,
            none,
            np.int32(self.patience),
            none,
            zero,
            Audit(zero, zero, 1 + zero),
        )
        return Search(point, point.theta, point.gradient, 0 * point.gradient, zero, 1 + zero, none, np.False_, work)

    def taught(
        self, search: Search, step: Array, change: Array, preconditioner: Preconditioner, penalty: Penalty
    ) -> Search:
        """Of the change in the gradient along a step."""
        if not self.memory:
            return search
        memory = search.work.memory.after(step, change, preconditioner, penalty.is_smooth)
        return search._replace(work=search.work._replace(memory=memory))

    def aim(self, search: Search, preconditioner: Preconditioner, penalty: Penalty) -> Search:
        """Take up a fresh preconditioner."""
        work = search.work
        if not self.memory:
            return _turned(search._replace(paused=np.False_), preconditioner, penalty)
        begun = search.steps > 0
        # The memory knows nothing that a Hessian does not, and much that a rougher preconditioner does not.
        forget = begun & (preconditioner.is_hessian | (work.rejections > 0))
        memory = when(forget, lambda: Memory.empty(self.memory, search.point.gradient, 1), work.memory)
        patience = (
            work.patience
            if preconditioner.is_hessian
            else xp.where(begun, xp.minimum(2 * work.patience, 200), work.patience)
        )
        search = _turned(search._replace(work=work._replace(memory=memory, patience=patience)), preconditioner, penalty)
        audit = work.audit.with_fresh(preconditioner, search.gap, begun)
        work = search.work._replace(waited=np.int32(0), mark=search.gap, audit=audit)
        return search._replace(understatement=audit.factor, paused=np.False_, work=work)

    def step(
        self, search: Search, found: Point, preconditioner: Preconditioner, penalty: Penalty, noise: Array
    ) -> Search:
        """Learn what was `found` at the trial. Objectives closer than `noise` cannot be told apart."""
        here, work = search.point, search.work
        step = work.length * search.direction
        promised = penalty.first_order_change(here.theta, step, here.gradient)
        change = found.value - here.value
        # The objective stops showing progress long before the gradient does. Then the two slopes stand in for it.
        by_slopes = promised + inner(found.gradient - here.gradient, step) / 2
        change = xp.where(abs(change) <= noise, by_slopes, change)

        accepted = (change <= _SUFFICIENT * promised) & xp.isfinite(found.gradient).all()

        def shorter() -> Search:
            shrink = xp.fmin(xp.fmax(promised / (2 * (promised - change)), 0.1), 0.5)  # to a parabola's minimum
            return search._replace(
                trial=here.theta + shrink * step,
                paused=work.rejections + 1 >= _MOST_REJECTIONS,
                work=work._replace(length=shrink * work.length, rejections=work.rejections + 1),
            )

        moved = when(
            accepted,
            lambda: self._moved(search, found, -change, preconditioner, penalty),
            when(~accepted, shorter, search),
        )
        return moved._replace(steps=search.steps + 1)

    def _moved(
        self, search: Search, found: Point, fall: Array, preconditioner: Preconditioner, penalty: Penalty
    ) -> Search:
        if not self.memory:
            return search._replace(point=found, paused=np.True_)
        here, work = search.point, search.work
        search = self.taught(search, found.theta - here.theta, found.gradient - here.gradient, preconditioner, penalty)
        search = _turned(search._replace(point=found), preconditioner, penalty)
        due = work.waited + 1 >= work.patience
        audit = work.audit.after(fall, search.gap)
        waiting = search.work._replace(
            waited=xp.where(due, 0, work.waited + 1), mark=xp.where(due, search.gap, work.mark), audit=audit
        )
        return search._replace(understatement=audit.factor, paused=due & ~(search.gap < work.mark / 10), work=waiting)


def _turned(search: Search, preconditioner: Preconditioner, penalty: Penalty) -> Search:
    """Along a new direction, with a trial of full length."""
    point, work = search.point, search.work
    if penalty.is_smooth:
        direction = -work.memory.solve(preconditioner, point.gradient)
        gap = abs(inner(point.gradient, direction)) / 2
    else:
        direction, gap = proximal_step(point, penalty, work.memory, preconditioner)
    work = work._replace(length=xp.ones_like(work.length), rejections=np.int32(0))
    slope = penalty.least_slope(point.theta, point.gradient)
    return search._replace(trial=point.theta + direction, slope=slope, direction=direction, gap=gap, work=work)
