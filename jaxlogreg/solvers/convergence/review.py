"""What follows a pause: a fresh preconditioner if that is called for, the guards, and a verdict."""

import functools

import jax
import numpy as np

from jaxlogreg.arrays import Array, is_traced, xp
from jaxlogreg.control import any_member, for_members, may_hold, select, when, while_any
from jaxlogreg.members import any_of
from jaxlogreg.solvers.convergence.guards import (
    draw_sample,
    is_representative,
    lost_rank_or_faded,
    moving_or_stale,
    too_flat,
)
from jaxlogreg.solvers.convergence.stopping import NEAR, Findings, next_verdict, out_of_patience, tolerance_met
from jaxlogreg.solvers.state import State
from jaxlogreg.solvers.status import RUNNING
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
        if state.unmeasured is not None:
            measured, redrawn = measured | state.unmeasured, redrawn & ~state.unmeasured
        if task.plan.method == "newton":  # whose Hessian is always that of its point
            pass
        elif _cannot_change(state):  # those members wait, and are reviewed once the host has given each its own
            running, judged, measured = running & ~measured, judged & ~measured, measured & False
        else:
            state = _measure_again(task, state, measured, redrawn)
            met = tolerance_met(task, state) if may_hold(measured) else met
        state = state._replace(paused=xp.where(measured, xp.isnan(state.gap), state.paused))

        near = judged & (met | (state.gap <= NEAR * stopping.null_loss))
        moving, stale = for_members(near, moving_or_stale, (task, state), (~near, found.stale))
        found = found._replace(met=met, fresh=redrawn | (state.sample is None), moving=moving, stale=stale & ~measured)
        if not task.plan.confined and may_hold(suspect := near & stopping.may_separate):
            flat = (state.preconditioner.nullity > 0) | any_of(too_flat(state.preconditioner, task.problem.eps))
            lost_rank, faded = for_members(suspect & flat, lost_rank_or_faded, (task, state), found[-2:])
            found = found._replace(lost_rank=lost_rank, faded=faded)
    verdict = select(running, next_verdict(task, state, found), state.verdict)
    if state.unmeasured is not None:  # so the steps are yet to begin, and do so on the lowest rung
        rung = None if state.rung is None else xp.where(any_member(state.unmeasured), 0, state.rung)
        state = state._replace(unmeasured=state.unmeasured & False, rung=rung)
    return state._replace(verdict=verdict, paused=state.paused | (verdict.status != RUNNING))


def _cannot_change(state: State) -> bool:
    """Return whether members share a preconditioner inside a program, where shapes are fixed."""
    parts = jax.tree.leaves((state.preconditioner, state.sample))
    return is_traced(state.gap) and any(len(part) < len(state.gap) for part in parts)


def _measure_again(task: Task, state: State, measured: Array, redrawn: Array) -> State:
    """Return the state with fresh preconditioners, and the directions that follow, for the `measured` members.

    For those `redrawn`, a second turn measures on rows drawn by what the first found. As a loop, it is compiled once.
    """

    def turn(at: tuple[Array, Array, State]) -> tuple[Array, Array, State]:
        second, wanted, state = at
        state = for_members(wanted, functools.partial(_measure, second), (task, state), state)
        again = redrawn
        if state.unmeasured is not None and state.sample is not None:
            checked = task, state.sample, state.point.theta, state.preconditioner
            again = when(state.unmeasured & ~second, lambda: ~is_representative(*checked), again)
        return np.True_, again & ~second, state

    first: tuple[Array, Array, State] = np.False_, measured, state
    state = (turn(first) if state.sample is None else while_any(lambda at: at[1], first, turn))[2]
    return for_members(measured, task.solver.refresh, (task, state), state)


def _measure(redraw: Array, task: Task, state: State) -> State:
    theta, size = state.point.theta, task.plan.sample_size or 0
    sample = when(redraw, lambda: draw_sample(task.on(None), theta, state.preconditioner, size), state.sample)
    return state._replace(sample=sample, preconditioner=task.measure(sample, theta))
