"""What follows a pause: a fresh preconditioner if that is called for, the guards, and a verdict."""

import functools

import numpy as np

from jaxlogreg.arrays import Array, xp
from jaxlogreg.control import for_members, may_hold, select, when, while_any
from jaxlogreg.members import any_of
from jaxlogreg.solvers.guards import draw_sample, lost_rank_or_faded, moving_or_stale, too_flat
from jaxlogreg.solvers.state import State
from jaxlogreg.solvers.status import RUNNING
from jaxlogreg.solvers.stopping import NEAR, Findings, next_verdict, out_of_patience, tolerance_met
from jaxlogreg.solvers.task import Task


def review(task: Task, state: State) -> State:
    """Return the state with a new verdict for each member that is running. Those that must go on are not paused."""
    stopping, running = task.stopping, state.verdict.status == RUNNING
    met = tolerance_met(task, state)
    found = Findings(met, met, *[running & False] * 4)
    if not task.plan.every_step:
        judged = running & ~xp.isinf(state.gap) & (stopping.tol >= 0) & ~out_of_patience(task, state)
        in_trouble = judged & (~met | state.verdict.doubt)
        measured = in_trouble | (judged & (task.plan.always_confirm | stopping.may_separate))
        redrawn = in_trouble & (state.steps < stopping.max_steps)
        if task.plan.method != "newton":  # whose Hessian is always that of its point
            state = _measure_again(task, state, measured, redrawn)
            met = tolerance_met(task, state) if may_hold(measured) else met
        state = state._replace(paused=xp.where(measured, xp.isnan(state.gap), state.paused))

        near = judged & (met | (state.gap <= NEAR * stopping.null_loss))
        moving, stale = for_members(near, moving_or_stale, (task, state), (~near, found.stale))
        found = found._replace(met=met, fresh=redrawn | (state.sample is None), moving=moving, stale=stale & ~measured)
        if may_hold(suspect := near & stopping.may_separate):
            flat = (state.preconditioner.nullity > 0) | any_of(too_flat(state.preconditioner, task.problem.eps))
            lost_rank, faded = for_members(suspect & flat, lost_rank_or_faded, (task, state), found[-2:])
            found = found._replace(lost_rank=lost_rank, faded=faded)
    verdict = select(running, next_verdict(task, state, found), state.verdict)
    return state._replace(verdict=verdict, paused=state.paused | (verdict.status != RUNNING))


def _measure_again(task: Task, state: State, measured: Array, redrawn: Array) -> State:
    """Return the state with fresh preconditioners, and the directions that follow, for the `measured` members.

    For those `redrawn`, a second turn measures on rows drawn by what the first found. As a loop, it is compiled once.
    """

    def turn(at: tuple[Array, State]) -> tuple[Array, State]:
        count, state = at
        measure = functools.partial(_measure, count > 0)
        return count + 1, for_members(xp.where(count > 0, redrawn, measured), measure, (task, state), state)

    first: tuple[Array, State] = np.int32(0), state
    if state.sample is None:
        _, state = turn(first)
    else:
        _, state = while_any(lambda at: (at[0] == 0) | ((at[0] == 1) & redrawn), first, turn)
    return for_members(measured, task.solver.refresh, (task, state), state)


def _measure(redraw: Array, task: Task, state: State) -> State:
    theta, size = state.point.theta, task.plan.sample_size or 0
    sample = when(redraw, lambda: draw_sample(task.on(None), theta, state.preconditioner, size), state.sample)
    return state._replace(sample=sample, preconditioner=task.measure(sample, theta))
