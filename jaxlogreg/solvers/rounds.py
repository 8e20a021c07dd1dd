"""The parts of an exact fit that both runners share.

A fit is a series of rounds. In each round the method takes steps until it seems to have converged or slows down, and
then it pauses. A review (`convergence/review.py`) either gives the fit a status, or measures the preconditioner again
and starts another round.
"""

import numpy as np

from jaxlogreg.arrays import Array, xp
from jaxlogreg.members import count_members, for_each_member
from jaxlogreg.objective.problem import Point
from jaxlogreg.runtime.control import may_hold
from jaxlogreg.solvers.convergence.stopping import is_valid_start, tolerance_met
from jaxlogreg.solvers.start import with_preconditioner
from jaxlogreg.solvers.state import State, Verdict, WarmStart
from jaxlogreg.solvers.status import RUNNING, Status
from jaxlogreg.solvers.task import Task

_STALE_MARGIN = 0.6  # steps aim for this share of the tolerance, so that a fresh preconditioner seldom disagrees


def begin(task: Task, start: WarmStart) -> State:
    """Return the state before the first step, with a preconditioner and a direction."""
    state = state_at(task, with_preconditioner(task, for_all_members(task, start)))
    return paused_if_done(task, task.method.refresh(task, state))


def for_all_members(task: Task, start: WarmStart) -> WarmStart:
    """Return the start with a theta for each member."""
    return start._replace(theta=for_each_member(start.theta, count_members(task, start)))


def state_at(task: Task, start: WarmStart) -> State:
    """Return the state at a start that has a preconditioner. The state has no direction yet."""
    point = start.point or task.problem.evaluate(start.theta)
    point = Point(*(for_each_member(part, len(start.theta)) for part in point))
    return _new_state(task, start, point, Verdict.before_any_review(is_valid_start(task, point), point.value))


def state_before(task: Task, start: WarmStart) -> State:
    """Return a state whose next step has length zero and arrives at the start. Then only the step has to be compiled.

    The state's objective is infinite, so the line search accepts any finite objective. If the input is invalid the step
    is rejected, and the member pauses with no gap and no finite objective.
    """
    zero = xp.zeros_like(start.theta[:, :1, :1])
    point = Point(start.theta, zero, xp.zeros_like(start.theta))
    point = point._replace(value=xp.where(is_valid_start(task, point), np.inf, zero + np.nan))
    state = _new_state(task, start, point, Verdict.before_any_review(zero == 0, point.value))
    return state._replace(gap=zero + np.nan, steps=state.steps - 1)


def _new_state(task: Task, start: WarmStart, point: Point, verdict: Verdict) -> State:
    """Return a state with placeholders for the direction and the gap, and with the method's first memory."""
    assert start.preconditioner is not None
    ones = xp.ones_like(point.value)
    no_steps = xp.zeros_like(verdict.idle_rounds)
    state = State(
        point,
        direction=xp.zeros_like(point.gradient),
        gap=ones,
        understatement=ones,
        length=ones,
        rejections=no_steps,
        steps=no_steps + start.steps,
        paused=verdict.status != RUNNING,
        preconditioner=start.preconditioner,
        sample=start.sample,
        verdict=verdict,
    )
    return state._replace(memory=task.method.init(task, state, start))


def paused_if_done(task: Task, state: State) -> State:
    """Pause each member that is out of steps, has no estimate of its gap, or seems to have converged.

    A runner calls this after each of the method's steps.
    """
    out_of_steps = state.steps >= task.stopping.max_steps
    done = out_of_steps | xp.isnan(state.gap) | tolerance_met(task, state, _STALE_MARGIN)
    return state._replace(paused=state.paused | done) if may_hold(done) else state


def stop_members(state: State, flags: Array) -> State:
    """Give the status STOPPED_EARLY to each running member that an observer has flagged."""
    flags = flags & (state.verdict.status == RUNNING)
    status = xp.where(flags, np.int32(Status.STOPPED_EARLY), state.verdict.status)
    return state._replace(paused=state.paused | flags, verdict=state.verdict._replace(status=status))
