"""The loop in XLA. Steps and reviews are compiled into one program, whose state stays on the device.

From the host it runs in slices, between which the host reads a few numbers for each member. Inside a trace it runs
to its end.
"""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, in_dtype, xp
from jaxlogreg.members import for_each_member, overwrite_row
from jaxlogreg.runtime import costs
from jaxlogreg.runtime.control import any_member, like, mapped_like, when, while_any
from jaxlogreg.runtime.programs import fetch, in_xla
from jaxlogreg.runtime.threads import stop_if_abandoned
from jaxlogreg.solvers.convergence.review import review
from jaxlogreg.solvers.preconditioners import Summary
from jaxlogreg.solvers.preconditioners.class_blocks import ClassBlocks
from jaxlogreg.solvers.rounds import (
    begin,
    for_all_members,
    going_on_with,
    paused_if_done,
    state_at,
    state_before,
    step,
    stopped,
    wants_class_blocks,
)
from jaxlogreg.solvers.runners.ladder import TOP, climbed, done_with_rung, on_rung
from jaxlogreg.solvers.start import with_placeholder
from jaxlogreg.solvers.state import Ending, Observer, State, WarmStart
from jaxlogreg.solvers.status import RUNNING
from jaxlogreg.solvers.task import Task

T = TypeVar("T")
_FIRST_SLICE = 16  # steps; and no slice is more times the last, whose time may have been mostly overhead
_NO_LIMIT = 2**31 - 1


class _Carry(NamedTuple):
    state: State
    unmeasured: Array | None  # the first review is to measure the first preconditioner: see `_begin`
    rung: Array = None  # of any ladder of precisions, which all the members climb together
    summary: Summary | None = None  # for the host, which never fetches the preconditioner
    values: Array | None = None  # (1, entries, 1): the objective, for a traced history,
    every: Array | None = None  # at every so many steps


@dataclass(frozen=True)
class Resident:
    ladder: bool = False  # the first steps' products are in bfloat16

    compiles = True

    def minimise(self, task: Task, start: WarmStart, observe: Observer | None = None) -> Ending:
        ladder = self.ladder and observe is None  # whose objectives would have few digits
        start = for_all_members(task, start._replace(working_set=None))
        carry = _compiled(_first_carry, (ladder,), task, start)
        if task.plan.class_blocks:
            carry = _in_slices(_descend_until, task, carry, observe)
            if fetch(_compiled(wants_class_blocks, (), task, carry.state)):
                task, start = going_on_with(ClassBlocks, task, carry.state)
                return Resident().minimise(task, start, observe)
        # Members share a preconditioner for as long as they can, since one product then serves them all.
        carry = _in_slices(_round_until, task, carry, observe)
        while (carry.state.verdict.status == RUNNING).any():
            carry = _in_slices(_round_until, task, _compiled(_unshared, (), task, carry), observe)
        assert carry.summary is not None
        ending = fetch(Ending.of(carry.state, carry.summary)._replace(sample=None))
        theta = task.problem.penalty.snapped(ending.point.theta, task.problem.eps)
        return ending._replace(point=ending.point._replace(theta=theta), sample=carry.state.sample)


def traced_to_the_end(task: Task, start: WarmStart, n_entries: int, every: int) -> tuple[State, Array | None]:
    """Return the last state of one traced fit, and any entries of its objective: NaN after the last."""
    start = for_all_members(task, start)
    if task.method.measures_hessian:
        carry = _Carry(state_before(task, with_placeholder(task, start)), None)
    else:
        carry = _begin(task, start)
    if n_entries:
        values = jnp.full((1, n_entries, 1), np.nan, carry.state.gap.dtype)
        carry = _recorded(carry._replace(values=values, every=np.int32(every)))
    carry = while_any(
        lambda carry: carry.state.verdict.status == RUNNING,
        mapped_like(carry, (task, start)),
        lambda carry: _reviewed(task, _descend_until(task, carry, _NO_LIMIT)),
    )
    return carry.state, carry.values


def _begin(task: Task, start: WarmStart) -> _Carry:
    """Return the first carry. Measuring is most of a program, so a single fit leaves it to its first review."""
    plan = task.plan
    needed_first = task.method.measures_hessian or plan.in_sweep or (plan.runner.compiles and plan.class_blocks)
    if needed_first or start.preconditioner is not None or start.pair is not None:
        return _Carry(begin(task, start), None)
    state = state_at(task, with_placeholder(task, start))
    return _Carry(state._replace(paused=xp.ones_like(state.paused)), unmeasured=~state.paused)


def _first_carry(ladder: bool, task: Task, start: WarmStart) -> _Carry:
    carry = _summarised(task, _begin(task, start))
    return carry._replace(rung=np.int32(0 if carry.unmeasured is None else TOP)) if ladder else carry


def _step(task: Task, carry: _Carry) -> _Carry:
    state = step(on_rung(task, carry.rung), carry.state)
    return _recorded(carry._replace(state=_paused_to_climb(state, carry.rung)))


def _paused_to_climb(state: State, rung: Array | None) -> State:
    return state if rung is None else state._replace(paused=state.paused | done_with_rung(state, rung))


def _recorded(carry: _Carry) -> _Carry:
    if carry.values is None:
        return carry
    entry, beyond = xp.divmod(carry.state.steps, carry.every)
    due = (beyond == 0) & xp.isfinite(carry.state.point.value)
    return carry._replace(values=overwrite_row(carry.values, entry, carry.state.point.value, due))


def _descend_until(task: Task, carry: _Carry, until: Array) -> _Carry:
    def stepping(carry: _Carry) -> Array:
        return ~carry.state.paused & (carry.state.steps < until)

    def on_one_rung(carry: _Carry) -> _Carry:
        return while_any(stepping, carry, functools.partial(_step, task))

    def ready_to_climb(carry: _Carry) -> Array:
        return ~any_member(~carry.state.paused) & (carry.rung < TOP)

    def climb(carry: _Carry) -> _Carry:
        state, rung = climbed(task, carry.state, carry.rung)
        return carry._replace(state=_paused_to_climb(paused_if_done(task, state), rung), rung=rung)

    if carry.rung is None:
        return on_one_rung(carry)
    return while_any(
        lambda carry: stepping(carry) | ready_to_climb(carry),
        carry,
        on_one_rung,
        lambda carry: when(ready_to_climb(carry), lambda: climb(carry), carry),
    )


def _reviewed(task: Task, carry: _Carry) -> _Carry:
    state = review(task, carry.state, carry.unmeasured)
    if carry.unmeasured is None:
        return carry._replace(state=state)
    # The steps of a fit that has only now been measured begin on the lowest rung.
    rung = None if carry.rung is None else xp.where(any_member(carry.unmeasured), 0, carry.rung)
    return carry._replace(state=state, unmeasured=xp.zeros_like(carry.unmeasured), rung=rung)


def _round_until(task: Task, carry: _Carry, until: Array) -> _Carry:
    carry = _descend_until(task, carry, until)
    all_paused = ~any_member(~carry.state.paused)
    return when(all_paused, lambda: like(carry, _summarised(task, _reviewed(task, carry))), carry)


def _summarised(task: Task, carry: _Carry) -> _Carry:
    return carry._replace(summary=Summary.of(carry.state.preconditioner, in_full=not task.plan.in_sweep))


def _unshared(task: Task, carry: _Carry) -> _Carry:
    """Return the carry with a preconditioner and a sample for each member, for a compiled review to change."""
    state = carry.state
    own = jax.tree.map(lambda part: for_each_member(part, len(state.gap)), (state.preconditioner, state.sample))
    return _summarised(task, carry._replace(state=state._replace(preconditioner=own[0], sample=own[1])))


def _compiled(stage: Callable[..., T], fixed: tuple[bool, ...], task: Task, *args: object) -> T:
    """Start `stage(*fixed, task, *args)` as one program, and return its result without waiting."""

    def for_the_device(leaf: Array) -> Array:
        return leaf if isinstance(leaf, jax.Array) else in_dtype(leaf, task.problem.dtype)

    return in_xla(stage, fixed, *jax.tree.map(for_the_device, (task, *args)))


def _in_slices(advance_until: Callable[..., _Carry], task: Task, carry: _Carry, observe: Observer | None) -> _Carry:
    """Return the carry once every member has paused. Under an observer each slice is one step."""
    n_steps, carry = _FIRST_SLICE, _shown_to(observe, carry)
    while True:
        began, state = time.perf_counter(), carry.state
        first = int(state.steps.min(where=~state.paused, initial=state.steps.max()))
        until = np.int32(min(first + (1 if observe else n_steps), _NO_LIMIT))
        carry = _shown_to(observe, _compiled(advance_until, (), task, carry, until))
        stop_if_abandoned()
        if carry.state.paused.all():
            return carry
        taken = max(n_steps, int(carry.state.steps.max()) - first)
        n_steps = int(taken * min(costs.SECONDS_IN_A_COMPILED_LOOP / (time.perf_counter() - began), _FIRST_SLICE)) + 1


def _shown_to(observe: Observer | None, carry: _Carry) -> _Carry:
    """Return the carry with its flags and counts in NumPy, and with any members stopped that the observer names."""
    state = carry.state
    paused, steps, status = fetch((state.paused, state.steps, state.verdict.status))
    state = state._replace(paused=paused, steps=steps, verdict=state.verdict._replace(status=status))
    if observe:
        state = stopped(state, observe(np.arange(len(steps)), fetch(state.point), steps))
    return carry._replace(state=state)
