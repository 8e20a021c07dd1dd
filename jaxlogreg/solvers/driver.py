"""The one loop that steps every solver, on every kind of data.

A fit is a series of rounds. In each, the solver steps until it seems to have arrived, or slows down, and pauses.
A review then gives a verdict, or sends it on with a fresh preconditioner. A member that pauses costs no more passes.
"""

import functools
from dataclasses import replace

import jax
import numpy as np

from jaxlogreg.arrays import Array, is_traced, stop_gradient, xp
from jaxlogreg.control import any_member, like, repeat, select, when, while_any, while_each
from jaxlogreg.members import count_members, for_each_member
from jaxlogreg.objective.problem import Point
from jaxlogreg.programs import fetch
from jaxlogreg.solvers.cheap import TOP, climbed, done_with_rung, on_rung
from jaxlogreg.solvers.compiled import Observer, compiled, in_slices, on_host, unshared
from jaxlogreg.solvers.convergence.review import review
from jaxlogreg.solvers.convergence.stopping import first_verdict, gap_floor, out_of_patience, tolerance_met
from jaxlogreg.solvers.history import back_at_best, blank_history, record
from jaxlogreg.solvers.preconditioners import Summary
from jaxlogreg.solvers.preconditioners.class_blocks import ClassBlocks
from jaxlogreg.solvers.start import with_placeholder, with_preconditioner
from jaxlogreg.solvers.state import State, WarmStart
from jaxlogreg.solvers.status import RUNNING, Status
from jaxlogreg.solvers.task import Task

_STALE_MARGIN = 0.6  # of the tolerance: aim inside it, so that a fresh preconditioner seldom disagrees
_ABOVE_ROUNDING = 1e3  # times the gap's floor; nearer than this, no better preconditioner would help


def minimise(task: Task, start: WarmStart, observe: Observer | None = None) -> State:
    """Return the state in which every member has a verdict."""
    state = begin(task, start)
    if task.plan.class_blocks and not is_traced(state):
        task, state = _with_class_blocks_if_slow(task, descend(task, state, observe))
    if task.plan.resident and not is_traced(state):
        return back_at_best(task, _in_compiled_rounds(task, state, observe))
    one_round = functools.partial(descend, task, observe=observe), functools.partial(review, task)
    return back_at_best(task, while_any(lambda state: state.verdict.status == RUNNING, state, *one_round))


def begin(task: Task, start: WarmStart) -> State:
    """Return the state before the first step."""
    start = start._replace(theta=for_each_member(start.theta, count_members(task, start)))
    if task.plan.resident:
        return compiled(_first_state, task, start._replace(working_set=None))
    if task.plan.first_order and task.problem.data.in_memory and not is_traced(task, start):
        start = with_preconditioner(task, start)
        return compiled(_first_state, task, start._replace(sample=None))._replace(sample=start.sample)
    return _first_state(task, start)


def descend(task: Task, state: State, observe: Observer | None = None) -> State:
    """Step each member until it pauses. First-order steps are so many and so small that they are always compiled."""
    if task.plan.resident:
        return in_slices(_descend_until, task, state, observe)
    if task.plan.first_order and task.problem.data.in_memory:
        # A review may give members their own preconditioners, and a new shape would compile again.
        bare = state._replace(sample=None)
        if task.plan.every_step:
            return on_host(task, in_slices(_descend_until, task, bare, observe))
        found = in_slices(_descend_until, task, unshared(bare), observe)
        found = on_host(task, found._replace(preconditioner=None))  # type: ignore[arg-type]
        return found._replace(preconditioner=state.preconditioner, sample=state.sample)
    return while_each(lambda state: ~state.paused, functools.partial(step, observe=observe), task, state)


def step(task: Task, state: State, observe: Observer | None = None) -> State:
    """Return the state after one pass. A rejected trial is a step too, and a paused member stands still."""
    moving = ~state.paused
    state = select(moving, task.solver.step(on_rung(task, state.rung), state), state)
    state = _paused_if_done(task, record(task, state, moving))
    if observe:
        observe(state)
    return state


def unrolled(n_turns: int, task: Task, start: WarmStart) -> State:
    """Return the state after a traced first-order run of fixed length, which autodiff can follow."""
    state = repeat(n_turns, jax.checkpoint(functools.partial(step, task), prevent_cse=False), begin(task, start))
    verdict = review(*stop_gradient((task, state))).verdict
    status = xp.where(verdict.status == RUNNING, np.int32(Status.DIVERGED), verdict.status)  # it paused on a NaN
    return state._replace(verdict=verdict._replace(status=status))


def _first_state(task: Task, start: WarmStart) -> State:
    """In a program, measuring is most of the code. So a single fit leaves it to its first review, which has it too."""
    plan, n_members = task.plan, len(start.theta)
    needed_first = plan.method == "newton" or plan.every_step or plan.in_batch or (plan.resident and plan.class_blocks)
    deferred = is_traced(task, start) and start.preconditioner is None and start.pair is None and not needed_first
    start = with_placeholder(task, start) if deferred else with_preconditioner(task, start)
    assert start.preconditioner is not None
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
        rung=np.int32(TOP if deferred else 0) if plan.cheap else None,
    )
    if start.resumed:
        first_value = start.resumed.first_value
        state = state._replace(best=start.resumed.best, verdict=verdict._replace(first_value=first_value))
    state = record(task, state._replace(memory=task.solver.init(task, state, start)), moved=state.steps == 0)
    if deferred:
        return _with_summary(task, state._replace(paused=state.paused | True, unmeasured=~state.paused))
    return _with_summary(task, _paused_if_done(task, task.solver.refresh(task, state)))


def _descend_until(task: Task, state: State, until: Array) -> State:
    def stepping(state: State) -> Array:
        return ~state.paused & (state.steps < until)

    def ready_to_climb(state: State) -> Array:
        return ~any_member(~state.paused) & (state.rung < TOP)

    def on_one_rung(state: State) -> State:
        return while_any(stepping, state, functools.partial(step, task))

    def climb(state: State) -> State:
        return when(ready_to_climb(state), lambda: _paused_if_done(task, climbed(task, state)), state)

    if state.rung is None:
        return on_one_rung(state)
    return while_any(lambda state: stepping(state) | ready_to_climb(state), state, on_one_rung, climb)


def _in_compiled_rounds(task: Task, state: State, observe: Observer | None) -> State:
    """Members share a preconditioner for as long as they can, since one product then serves them all."""
    state = in_slices(_round_until, task, state, observe)
    while (state.verdict.status == RUNNING).any():
        state = in_slices(_round_until, task, compiled(_unshared, task, state), observe)
    ending = state._replace(direction=None, preconditioner=state.summary, summary=None)  # type: ignore[arg-type]
    return on_host(task, ending)


def _round_until(task: Task, state: State, until: Array) -> State:
    state = _descend_until(task, state, until)
    return when(~any_member(~state.paused), lambda: like(state, _with_summary(task, review(task, state))), state)


def _with_summary(task: Task, state: State) -> State:
    if not task.plan.resident or task.problem.data.placement.traced:
        return state
    return state._replace(summary=Summary.of(state.preconditioner, in_full=not task.plan.in_batch))


def _unshared(task: Task, state: State) -> State:
    return _with_summary(task, unshared(state))


def _paused_if_done(task: Task, state: State) -> State:
    done = (state.steps >= task.stopping.max_steps) | xp.isnan(state.gap) | out_of_patience(task, state)
    done = done if task.plan.every_step else done | tolerance_met(task, state, _STALE_MARGIN)
    done = done if state.rung is None else done | done_with_rung(state)
    return state._replace(paused=state.paused | done)


def _with_class_blocks_if_slow(task: Task, state: State) -> tuple[Task, State]:
    """If a penalised member has slowed down before it arrived, all go on with a block for each class."""
    slow = fetch(compiled(_has_slowed, task, state)) if task.plan.resident else _has_slowed(task, state)
    if not slow.any() or task.stopping.may_separate.any():
        return task, state
    task = replace(task, plan=replace(task.plan, preconditioner=ClassBlocks, sample_size=None, cheap=False))
    return task, begin(task, WarmStart(state.point.theta, state.point, steps=state.steps, history=state.history))


def _has_slowed(task: Task, state: State) -> Array:
    unfinished = (state.verdict.status == RUNNING) & ~tolerance_met(task, state)
    return unfinished & (state.steps < task.stopping.max_steps) & (state.gap > _ABOVE_ROUNDING * gap_floor(task, state))
