"""The one loop that steps every solver, on every kind of data.

A fit is a series of rounds. In each, the solver steps until it seems to have arrived, or slows down, and pauses.
A review then gives a verdict, or sends it on with a fresh preconditioner. A member that pauses costs no more passes.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np

from jaxlogreg.arrays import Array, is_traced, stop_gradient, xp
from jaxlogreg.control import any_member, repeat, select, while_any, while_each
from jaxlogreg.members import count_members, for_each_member
from jaxlogreg.solvers.compiled import compiled, in_slices
from jaxlogreg.solvers.history import back_at_best, blank_history, record
from jaxlogreg.solvers.preconditioners.class_blocks import ClassBlocks
from jaxlogreg.solvers.problem import Point
from jaxlogreg.solvers.review import review
from jaxlogreg.solvers.start import with_preconditioner
from jaxlogreg.solvers.state import State, WarmStart
from jaxlogreg.solvers.status import RUNNING, Status
from jaxlogreg.solvers.stopping import first_verdict, gap_floor, out_of_patience, tolerance_met
from jaxlogreg.solvers.task import Task

Observer = Callable[[State], None]  # called after each step
_STALE_MARGIN = 0.6  # of the tolerance: aim inside it, so that a fresh preconditioner seldom disagrees
_ABOVE_ROUNDING = 1e3  # times the gap's floor; nearer than this, no better preconditioner would help


def minimise(task: Task, start: WarmStart, observe: Observer | None = None) -> State:
    """Return the state in which every member has a verdict."""
    state = begin(task, start)
    if task.plan.class_blocks and not is_traced(state):
        task, state = _with_class_blocks_if_slow(task, descend(task, state, observe))
    one_round = functools.partial(descend, task, observe=observe), functools.partial(review, task)
    return back_at_best(task, while_any(lambda state: state.verdict.status == RUNNING, state, *one_round))


def begin(task: Task, start: WarmStart) -> State:
    """Return the state before the first step."""
    start = with_preconditioner(task, start._replace(theta=for_each_member(start.theta, count_members(task, start))))
    return compiled(_first_state, task, start) if task.plan.first_order else _first_state(task, start)


def descend(task: Task, state: State, observe: Observer | None = None) -> State:
    """Step each member until it pauses. First-order steps are so many and so small that they are always compiled."""
    if task.plan.first_order:
        return in_slices(_descend_until, task, state)
    return while_each(lambda state: ~state.paused, functools.partial(step, observe=observe), task, state)


def step(task: Task, state: State, observe: Observer | None = None) -> State:
    """Return the state after one pass. A rejected trial is a step too, and a paused member stands still."""
    moving = ~state.paused
    state = record(task, select(moving, task.solver.step(task, state), state), moving)
    if observe:
        observe(state)
    return _paused_if_done(task, state)


def unrolled(n_turns: int, task: Task, start: WarmStart) -> State:
    """Return the state after a traced first-order run of fixed length, which autodiff can follow."""
    state = repeat(n_turns, jax.checkpoint(functools.partial(step, task), prevent_cse=False), begin(task, start))
    verdict = review(*stop_gradient((task, state))).verdict
    status = xp.where(verdict.status == RUNNING, np.int32(Status.DIVERGED), verdict.status)  # it paused on a NaN
    return state._replace(verdict=verdict._replace(status=status))


def _first_state(task: Task, start: WarmStart) -> State:
    assert start.preconditioner is not None
    n_members = len(start.theta)
    point = start.point or task.problem.evaluate(start.theta)
    point = Point(*(for_each_member(part, n_members) for part in point))
    verdict, one = first_verdict(task, point), xp.ones_like(point.value)
    history = blank_history(task, n_members, one.dtype) if start.history is None else start.history
    state = State(
        point,
        direction=0 * point.gradient,
        gap=one,
        understatement=one,
        length=one,
        rejections=verdict.idle_rounds,
        steps=verdict.idle_rounds + start.steps,
        paused=verdict.status != RUNNING,
        preconditioner=start.preconditioner,
        sample=start.sample,
        verdict=verdict,
        history=history,
    )
    state = task.solver.refresh(task, state._replace(memory=task.solver.init(task, state, start)))
    return _paused_if_done(task, record(task, state, moved=state.steps == 0))


def _descend_until(task: Task, state: State, until: Array) -> State:
    return while_any(lambda state: ~state.paused & (state.steps < until), state, functools.partial(step, task))


def _paused_if_done(task: Task, state: State) -> State:
    done = (state.steps >= task.stopping.max_steps) | xp.isnan(state.gap) | out_of_patience(task, state)
    done = done if task.plan.every_step else done | tolerance_met(task, state, _STALE_MARGIN)
    return state._replace(paused=state.paused | done)


def _with_class_blocks_if_slow(task: Task, state: State) -> tuple[Task, State]:
    """If a penalised member has slowed down before it arrived, all go on with a block for each class."""
    stopping, running = task.stopping, state.verdict.status == RUNNING
    slow = running & ~tolerance_met(task, state) & (state.steps < stopping.max_steps) & ~stopping.may_separate
    if not any_member(slow & (state.gap > _ABOVE_ROUNDING * gap_floor(task, state))) or stopping.may_separate.any():
        return task, state
    task = replace(task, plan=replace(task.plan, preconditioner=ClassBlocks, sample_size=None))
    preconditioner, point = task.measure(None, state.point.theta), state.point
    start = WarmStart(point.theta, point, preconditioner=preconditioner, steps=state.steps, history=state.history)
    return task, begin(task, start)
