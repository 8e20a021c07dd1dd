"""The review after a pause. It measures the preconditioner again if needed, runs the guards, and sets a status."""

import functools

import jax
import numpy as np

from jaxlogreg.arrays import Array, is_traced, xp
from jaxlogreg.members import any_of, is_a_shared_table
from jaxlogreg.runtime.control import for_members, may_hold, select, when, while_any
from jaxlogreg.solvers.convergence.guards import (
    draw_sample,
    is_representative,
    lost_rank_or_faded,
    moving_stale_or_escaping,
    too_flat,
)
from jaxlogreg.solvers.convergence.stopping import NEAR, Findings, next_verdict, tolerance_met
from jaxlogreg.solvers.preconditioners import Summary
from jaxlogreg.solvers.preconditioners.hessian import Hessian
from jaxlogreg.solvers.preconditioners.kronecker import Kronecker
from jaxlogreg.solvers.state import State
from jaxlogreg.solvers.status import RUNNING
from jaxlogreg.solvers.task import Task


def review(task: Task, state: State, unmeasured: Array | None = None) -> State:
    """Return the state with a new verdict for each running member. The members that must continue are unpaused.

    A member flagged as `unmeasured` has only a placeholder, and gets its first preconditioner here.
    """
    stopping = task.stopping
    running = state.verdict.status == RUNNING
    met = tolerance_met(task, state)
    judged = running & ~xp.isinf(state.gap)
    in_trouble = judged & (~met | state.verdict.doubt)
    measured = judged if task.plan.always_confirm else in_trouble | (judged & stopping.may_separate)
    redrawn = in_trouble & (state.steps < stopping.max_steps)
    if unmeasured is not None:
        measured = measured | unmeasured
        redrawn = redrawn & ~unmeasured
    if task.method.measures_hessian:
        pass  # the last step has already measured the Hessian at this point
    elif _cannot_change(state):
        # The members that need measuring wait, until the runner has given each member a separate preconditioner.
        running = running & ~measured
        judged = judged & ~measured
        measured = xp.zeros_like(measured)
    else:
        state = _measure_again(task, state, measured, redrawn, unmeasured)
        met = tolerance_met(task, state) if may_hold(measured) else met
    state = state._replace(paused=xp.where(measured, xp.isnan(state.gap), state.paused))

    near = judged & (met | (state.gap / stopping.null_loss <= NEAR))
    no_member = xp.zeros_like(running)
    unchecked = ~near, no_member, ~near
    if task.method.measures_hessian and is_traced(near):  # beside Newton's steps, this pass costs less than a branch
        moving, stale, escaping = select(near, moving_stale_or_escaping(task, state), unchecked)
    else:
        moving, stale, escaping = for_members(near, moving_stale_or_escaping, (task, state), unchecked)
    lost_rank = faded = no_member
    has_a_rank = isinstance(state.preconditioner, Hessian | Kronecker)
    if has_a_rank and not task.plan.confined:
        suspect = near & stopping.may_separate
        if may_hold(suspect):
            last = Summary.of(state.preconditioner)
            flat = (last.nullity > 0) | any_of(too_flat(last, task.problem.eps))
            compared = task, state.point, last
            lost_rank, faded = for_members(suspect & flat, lost_rank_or_faded, compared, (no_member, no_member))
    fresh = np.True_ if state.sample is None else redrawn
    found = Findings(met, fresh, moving, escaping, stale & ~measured, lost_rank, faded)
    verdict = select(running, next_verdict(task, state, found), state.verdict)
    return state._replace(verdict=verdict, paused=state.paused | (verdict.status != RUNNING))


def _cannot_change(state: State) -> bool:
    """Return whether members share a preconditioner inside a compiled program, where its shape cannot change."""
    parts = jax.tree.leaves((state.preconditioner, state.sample))
    return is_traced(state.gap) and any(len(part) < len(state.gap) for part in parts if not is_a_shared_table(part))


def _measure_again(task: Task, state: State, measured: Array, redrawn: Array, unmeasured: Array | None) -> State:
    """Return the state with fresh preconditioners, and the directions that follow, for the `measured` members.

    The `redrawn` members are measured twice. The first measurement gives the leverages, by which a new sample is drawn
    for the second. The two are written as a loop so that the code is compiled once.
    """

    def attempt(at: tuple[Array, Array, State]) -> tuple[Array, Array, State]:
        """Map (whether this is the second attempt, the members to measure, the state) to the same for the next."""
        second, wanted, state = at
        state = for_members(wanted, functools.partial(_measure, second), (task, state), state)
        again = redrawn
        if unmeasured is not None and state.sample is not None:
            checked = task, state.sample, state.point.theta, state.preconditioner
            again = when(unmeasured & ~second, lambda: ~is_representative(*checked), again)
        return np.True_, again & ~second, state

    first: tuple[Array, Array, State] = np.False_, measured, state
    if state.sample is None:
        _, _, state = attempt(first)
    else:
        _, _, state = while_any(lambda at: at[1], first, attempt)
    return for_members(measured, task.method.refresh, (task, state), state)


def _measure(redraw: Array, task: Task, state: State) -> State:
    """Measure the preconditioner at the state's point, on a newly drawn sample if `redraw` holds."""
    theta = state.point.theta
    size = task.plan.sample_size or 0
    sample = when(redraw, lambda: draw_sample(task.on(None), theta, state.preconditioner, size), state.sample)
    return state._replace(sample=sample, preconditioner=task.measure(sample, theta))
