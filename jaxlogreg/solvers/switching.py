"""When a fit changes its preconditioner, and to which one.

`SwitchReason` lists the reasons, and `Plan.switches` holds those that a fit allows. Whenever all the members have
paused, a runner asks for a `reason_to_switch`. If there is one, the runner continues with the task and the start that
`switched` returns. The members that are solved together always switch together.
"""

import math
from dataclasses import replace

from jaxlogreg.arrays import Array
from jaxlogreg.runtime import costs
from jaxlogreg.runtime.control import may_hold
from jaxlogreg.solvers.convergence.stopping import gap_floor, tolerance_met
from jaxlogreg.solvers.methods.proximal import has_too_many_active_bounds
from jaxlogreg.solvers.preconditioners import Preconditioner
from jaxlogreg.solvers.preconditioners.class_blocks import ClassBlocks
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal
from jaxlogreg.solvers.preconditioners.hessian import USEFUL_HESSIAN, Hessian
from jaxlogreg.solvers.state import State, WarmStart
from jaxlogreg.solvers.status import RUNNING
from jaxlogreg.solvers.task import Plan, SwitchReason, Task

_ABOVE_ROUNDING = 1e3  # within this factor of the gap's rounding error, a better preconditioner would not help

_NEXT_PRECONDITIONER: dict[SwitchReason, type[Preconditioner]] = {
    SwitchReason.SLOW_PROGRESS: ClassBlocks,
    SwitchReason.MANY_ACTIVE_BOUNDS: Diagonal,
    SwitchReason.SIGNS_SETTLED: Hessian,
    SwitchReason.MANY_PROXIMAL_STEPS: Hessian,
}


def reason_to_switch(task: Task, state: State, first_pause: bool) -> SwitchReason | None:
    """Return the first reason for a switch that the plan allows and the paused state shows, or None.

    Slow progress counts only at the `first_pause`, before any review.
    """
    allowed = task.plan.switches
    running = state.verdict.status == RUNNING
    if not may_hold(running):
        return None
    if SwitchReason.SLOW_PROGRESS in allowed and first_pause and progress_is_slow(task, state):
        return SwitchReason.SLOW_PROGRESS
    if SwitchReason.MANY_ACTIVE_BOUNDS in allowed and has_too_many_active_bounds(task, state):
        return SwitchReason.MANY_ACTIVE_BOUNDS
    if SwitchReason.SIGNS_SETTLED in allowed and may_hold(running & _signs_have_settled(task, state)):
        return SwitchReason.SIGNS_SETTLED
    if SwitchReason.MANY_PROXIMAL_STEPS in allowed and _has_taken_many_proximal_steps(task, state):
        return SwitchReason.MANY_PROXIMAL_STEPS
    return None


def switched(task: Task, state: State, reason: SwitchReason) -> tuple[Task, WarmStart]:
    """Return the task with its next preconditioner, and a start at the state's point and step count."""
    plan = plan_with(_NEXT_PRECONDITIONER[reason], task.plan)
    start = WarmStart(state.point.theta, state.point, steps=state.steps)
    return replace(task, plan=plan), start


def plan_with(kind: type[Preconditioner], plan: Plan) -> Plan:
    """Return the plan with another preconditioner, which is measured on all the rows, and the switches that remain."""
    switches = set(plan.switches) - {SwitchReason.SLOW_PROGRESS, SwitchReason.SIGNS_SETTLED}
    if kind is Diagonal:
        switches.discard(SwitchReason.MANY_ACTIVE_BOUNDS)
    if (
        plan.preconditioner.is_hessian
    ):  # only the Hessian tells nearly collinear columns apart, so the fit returns to it
        switches.add(SwitchReason.SIGNS_SETTLED)
    return replace(
        plan, preconditioner=kind, sample_size=None, always_confirm=False, pilot=False, switches=frozenset(switches)
    )


def progress_is_slow(task: Task, state: State) -> Array:
    """Return whether any member has paused short of its tolerance. This function can be compiled.

    The answer is False if any member might have no optimum, because `ClassBlocks` needs a penalty.
    """
    unfinished = (state.verdict.status == RUNNING) & ~tolerance_met(task, state)
    has_steps_left = state.steps < task.stopping.max_steps
    above_rounding = state.gap > _ABOVE_ROUNDING * gap_floor(task, state)
    return (unfinished & has_steps_left & above_rounding).any() & ~task.stopping.may_separate.any()


def _signs_have_settled(task: Task, state: State) -> Array:
    """Return whether each member is so near its optimum that few coefficients will still change sign."""
    near = state.gap <= costs.GAP_OF_SETTLED_SIGNS * abs(state.point.value)
    return near | tolerance_met(task, state)


def _has_taken_many_proximal_steps(task: Task, state: State) -> bool:
    """Return whether a running member's steps have already cost about as much as a fit under the Hessian would."""
    if not task.method.proximal or task.plan.preconditioner.is_hessian:
        return False
    if not task.problem.data.in_memory or math.prod(task.problem.theta_shape) > USEFUL_HESSIAN:
        return False
    running = state.verdict.status == RUNNING
    return may_hold(running & (state.steps > costs.MOST_STEPS_UNDER_A_DIAGONAL))
