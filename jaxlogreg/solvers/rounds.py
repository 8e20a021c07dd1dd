"""The parts of an exact fit, which both runners share.

A fit is a series of rounds. In each, the method steps until it seems to have arrived, or slows down, and pauses.
A review then gives a verdict, or sends it on with a fresh preconditioner.
"""

import math
from dataclasses import replace

import numpy as np

from jaxlogreg.arrays import Array, xp
from jaxlogreg.members import count_members, for_each_member
from jaxlogreg.objective.problem import Point
from jaxlogreg.runtime import costs
from jaxlogreg.runtime.control import may_hold
from jaxlogreg.solvers.convergence.stopping import gap_floor, is_valid_start, tolerance_met
from jaxlogreg.solvers.preconditioners import Preconditioner
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal
from jaxlogreg.solvers.preconditioners.hessian import USEFUL_HESSIAN, Hessian
from jaxlogreg.solvers.start import with_preconditioner
from jaxlogreg.solvers.state import State, Verdict, WarmStart
from jaxlogreg.solvers.status import RUNNING, Status
from jaxlogreg.solvers.task import Task

_STALE_MARGIN = 0.6  # of the tolerance: aim inside it, so that a fresh preconditioner seldom disagrees
_ABOVE_ROUNDING = 1e3  # times the gap's floor; nearer than this, no better preconditioner would help


def begin(task: Task, start: WarmStart) -> State:
    """Return the state before the first step, with a preconditioner and a direction."""
    state = state_at(task, with_preconditioner(task, for_all_members(task, start)))
    return paused_if_done(task, task.method.refresh(task, state))


def step(task: Task, state: State) -> State:
    """Return the state after one pass. A rejected trial is a step too, and a paused member stands still."""
    return paused_if_done(task, task.method.step(task, state))


def for_all_members(task: Task, start: WarmStart) -> WarmStart:
    """Return the start with a theta for each member."""
    return start._replace(theta=for_each_member(start.theta, count_members(task, start)))


def state_at(task: Task, start: WarmStart) -> State:
    """Return the state at a start that has a preconditioner. It has no direction yet."""
    point = start.point or task.problem.evaluate(start.theta)
    point = Point(*(for_each_member(part, len(start.theta)) for part in point))
    return _new_state(task, start, point, Verdict.before_any_review(is_valid_start(task, point), point.value))


def state_before(task: Task, start: WarmStart) -> State:
    """Return a state whose next step, of length zero, arrives at the start. So only the step has to be compiled.

    Its objective is infinite, and so any finite one is accepted. If the input is invalid, that step is rejected,
    and the member then pauses with no gap and no finite objective.
    """
    zero = xp.zeros_like(start.theta[:, :1, :1])
    point = Point(start.theta, zero, xp.zeros_like(start.theta))
    point = point._replace(value=xp.where(is_valid_start(task, point), np.inf, zero + np.nan))
    state = _new_state(task, start, point, Verdict.before_any_review(zero == 0, point.value))
    return state._replace(gap=zero + np.nan, steps=state.steps - 1)


def _new_state(task: Task, start: WarmStart, point: Point, verdict: Verdict) -> State:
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
    """Return the state with each member paused that is out of steps, has lost its way, or seems to have arrived."""
    done = (state.steps >= task.stopping.max_steps) | xp.isnan(state.gap) | tolerance_met(task, state, _STALE_MARGIN)
    return state._replace(paused=state.paused | done) if may_hold(done) else state


def stopped(state: State, flags: Array) -> State:
    """Return the state in which the flagged members have been stopped, at an observer's wish."""
    flags = flags & (state.verdict.status == RUNNING)
    status = xp.where(flags, np.int32(Status.STOPPED_EARLY), state.verdict.status)
    return state._replace(paused=state.paused | flags, verdict=state.verdict._replace(status=status))


def wants_class_blocks(task: Task, state: State) -> Array:
    """Return whether a member has slowed down before it arrived, in a batch whose members are all penalised."""
    unfinished = (state.verdict.status == RUNNING) & ~tolerance_met(task, state)
    slow = unfinished & (state.steps < task.stopping.max_steps) & (state.gap > _ABOVE_ROUNDING * gap_floor(task, state))
    return slow.any() & ~task.stopping.may_separate.any()


def better_preconditioner(task: Task, state: State) -> type[Preconditioner] | None:
    """Return the kind that proximal steps should go on with, if not their own. Too many bounds met leave no gap."""
    running = state.verdict.status == RUNNING
    if task.plan.diagonal_if_crowded and may_hold(running & xp.isnan(state.gap)):
        return Diagonal
    if task.plan.hessian_to_finish:
        near = state.gap <= costs.GAP_OF_SETTLED_SIGNS * abs(state.point.value)
        if may_hold(running & (near | tolerance_met(task, state))):
            return Hessian
    problem = task.problem
    could_have_one = problem.data.in_memory and math.prod(problem.theta_shape) <= USEFUL_HESSIAN
    rough = task.method.proximal and not task.plan.preconditioner.is_hessian
    if (
        rough and could_have_one and may_hold(running & (state.steps > costs.MOST_STEPS_UNDER_A_DIAGONAL))
    ):  # as on alike columns
        return Hessian
    return None


def going_on_with(kind: type[Preconditioner], task: Task, state: State) -> tuple[Task, WarmStart]:
    """Return the task with another preconditioner, and the start from which it goes on."""
    start = WarmStart(state.point.theta, state.point, steps=state.steps)
    return replace(task, plan=task.plan.going_on_with(kind)), start
