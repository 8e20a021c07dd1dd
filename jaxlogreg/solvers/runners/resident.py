"""The loop in XLA. Steps and reviews are compiled into one program, whose state stays on the device.

Called from Python, the program runs in slices of some steps, and between slices the host reads a few numbers for each
member. Inside a trace the loop runs to its end.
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
from jaxlogreg.members import for_each_member, is_a_shared_table, overwrite_row
from jaxlogreg.runtime import costs
from jaxlogreg.runtime.control import any_member, like, mapped_like, when, while_any
from jaxlogreg.runtime.programs import fetch, in_xla
from jaxlogreg.runtime.threads import stop_if_abandoned
from jaxlogreg.solvers.convergence.review import review
from jaxlogreg.solvers.preconditioners import Summary
from jaxlogreg.solvers.rounds import (
    begin,
    for_all_members,
    paused_if_done,
    state_at,
    state_before,
    stop_members,
)
from jaxlogreg.solvers.runners.mixed_precision import FULL_PRECISION, at_level, needs_more_precision, raise_precision
from jaxlogreg.solvers.start import with_placeholder
from jaxlogreg.solvers.state import Ending, Observer, State, WarmStart
from jaxlogreg.solvers.status import RUNNING
from jaxlogreg.solvers.switching import progress_is_slow, switched
from jaxlogreg.solvers.task import SwitchReason, Task

T = TypeVar("T")
_FIRST_SLICE_STEPS = 16
_MOST_SLICE_GROWTH = 16  # the time of a short slice may be mostly overhead, and says little about a long one
_NO_LIMIT = 2**31 - 1


class _Carry(NamedTuple):
    """The state of the compiled loop."""

    state: State
    unmeasured: Array | None  # flags the members whose first review measures their first preconditioner: see `_begin`
    level: Array = None  # the level of mixed precision, which all the members share
    summary: Summary | None = None  # the host fetches this, and never the preconditioner
    values: Array | None = None  # (1, entries, 1): the objective at each entry of a traced history
    every: Array | None = None  # the number of steps between those entries


@dataclass(frozen=True)
class Resident:
    """The runner whose loop is compiled, and whose state stays on the device."""

    mixed_precision: bool = False  # whether the first steps multiply in bfloat16: see `mixed_precision.py`

    compiles = True

    def minimise(self, task: Task, start: WarmStart, observe: Observer | None = None) -> Ending:
        """Run rounds until every member has a status. Only slow progress can switch the preconditioner here."""
        mixed_precision = (
            self.mixed_precision and observe is None
        )  # an observer would see objectives with few correct digits
        carry = _start_on_device(task, start, mixed_precision)
        if SwitchReason.SLOW_PROGRESS in task.plan.switches:
            carry = _in_slices(_descend_until, task, carry, observe)
            if fetch(_compiled(progress_is_slow, (), task, carry.state)):
                task, start = switched(task, carry.state, SwitchReason.SLOW_PROGRESS)
                carry = _start_on_device(task, start, mixed_precision=False)
        # Members share a preconditioner for as long as they can, since one product then serves them all.
        carry = _in_slices(_round_until, task, carry, observe)
        while (carry.state.verdict.status == RUNNING).any():
            carry = _compiled(_unshared, (), task, carry)
            carry = _in_slices(_round_until, task, carry, observe)
        assert carry.summary is not None
        ending = fetch(Ending.of(carry.state, carry.summary)._replace(sample=None))
        theta = task.problem.penalty.snapped(ending.point.theta, task.problem.eps)
        return ending._replace(point=ending.point._replace(theta=theta), sample=carry.state.sample)


def traced_to_the_end(task: Task, start: WarmStart, n_entries: int, every: int) -> tuple[State, Array | None]:
    """Run one traced fit, and return (the last state, the history of the objective).

    The history has shape (1, n_entries, 1), with NaN after the fit's last step. It is None if `n_entries` is 0.
    """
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
    """Return the carry before the first step.

    The code that measures a preconditioner is most of a program. Where possible, the fit starts with a placeholder and
    leaves the measuring to its first review, so that the code is compiled only once.
    """
    plan = task.plan
    needed_first = task.method.measures_hessian or plan.in_sweep or (plan.runner.compiles and plan.class_blocks)
    if needed_first or start.preconditioner is not None or start.pair is not None:
        return _Carry(begin(task, start), None)
    state = state_at(task, with_placeholder(task, start))
    return _Carry(state._replace(paused=xp.ones_like(state.paused)), unmeasured=~state.paused)


def _start_on_device(task: Task, start: WarmStart, mixed_precision: bool) -> _Carry:
    """Compute the first carry on the device."""
    start = for_all_members(task, start._replace(working_set=None))
    return _compiled(_first_carry, (mixed_precision,), task, start)


def _first_carry(mixed_precision: bool, task: Task, start: WarmStart) -> _Carry:
    """Return the first carry, with a level of precision if the fit uses mixed precision."""
    carry = _summarised(task, _begin(task, start))
    if not mixed_precision:
        return carry
    # A fit with no preconditioner yet begins with a review, and reviews are made in full precision.
    return carry._replace(level=np.int32(0 if carry.unmeasured is None else FULL_PRECISION))


def _step(task: Task, carry: _Carry) -> _Carry:
    """Take one step at the present level of precision, and record it in any history."""
    task_at_level = at_level(task, carry.level)
    state = paused_if_done(task_at_level, task.method.step(task_at_level, carry.state))
    return _recorded(carry._replace(state=_paused_for_precision(state, carry.level)))


def _paused_for_precision(state: State, level: Array | None) -> State:
    """Pause the members that can gain no more at this level of precision."""
    return state if level is None else state._replace(paused=state.paused | needs_more_precision(state, level))


def _recorded(carry: _Carry) -> _Carry:
    """Write the objective into the history, if there is a history and an entry is due at this step."""
    if carry.values is None:
        return carry
    entry, remainder = xp.divmod(carry.state.steps, carry.every)
    due = (remainder == 0) & xp.isfinite(carry.state.point.value)
    return carry._replace(values=overwrite_row(carry.values, entry, carry.state.point.value, due))


def _descend_until(task: Task, carry: _Carry, until: Array) -> _Carry:
    """Step until every member has paused or has reached step `until`, and raise the precision as needed."""

    def stepping(carry: _Carry) -> Array:
        return ~carry.state.paused & (carry.state.steps < until)

    def steps_at_one_level(carry: _Carry) -> _Carry:
        return while_any(stepping, carry, functools.partial(_step, task))

    def ready_for_next_level(carry: _Carry) -> Array:
        return ~any_member(~carry.state.paused) & (carry.level < FULL_PRECISION)

    def next_level(carry: _Carry) -> _Carry:
        state, level = raise_precision(task, carry.state, carry.level)
        return carry._replace(state=_paused_for_precision(paused_if_done(task, state), level), level=level)

    if carry.level is None:
        return steps_at_one_level(carry)
    return while_any(
        lambda carry: stepping(carry) | ready_for_next_level(carry),
        carry,
        steps_at_one_level,
        lambda carry: when(ready_for_next_level(carry), lambda: next_level(carry), carry),
    )


def _reviewed(task: Task, carry: _Carry) -> _Carry:
    """Review the paused members."""
    state = review(task, carry.state, carry.unmeasured)
    if carry.unmeasured is None:
        return carry._replace(state=state)
    # A fit that has only now got its first preconditioner takes its first steps at the lowest precision.
    level = None if carry.level is None else xp.where(any_member(carry.unmeasured), 0, carry.level)
    return carry._replace(state=state, unmeasured=xp.zeros_like(carry.unmeasured), level=level)


def _round_until(task: Task, carry: _Carry, until: Array) -> _Carry:
    """Step as far as step `until`, and then review the members if all have paused."""
    carry = _descend_until(task, carry, until)
    all_paused = ~any_member(~carry.state.paused)
    return when(all_paused, lambda: like(carry, _summarised(task, _reviewed(task, carry))), carry)


def _summarised(task: Task, carry: _Carry) -> _Carry:
    """Update the carry's summary of the preconditioner."""
    return carry._replace(summary=Summary.of(carry.state.preconditioner, in_full=not task.plan.in_sweep))


def _unshared(task: Task, carry: _Carry) -> _Carry:
    """Give each member a copy of the shared preconditioner and sample, so that a compiled review can change them."""
    state = carry.state

    def copied(part: Array) -> Array:
        return part if is_a_shared_table(part) else for_each_member(part, len(state.gap))

    preconditioner, sample = jax.tree.map(copied, (state.preconditioner, state.sample))
    return _summarised(task, carry._replace(state=state._replace(preconditioner=preconditioner, sample=sample)))


def _compiled(function: Callable[..., T], fixed: tuple[bool, ...], task: Task, *args: object) -> T:
    """Start `function(*fixed, task, *args)` as one program, and return its result without waiting."""

    def for_the_device(leaf: Array) -> Array:
        return leaf if isinstance(leaf, jax.Array) else in_dtype(leaf, task.problem.dtype)

    return in_xla(function, fixed, *jax.tree.map(for_the_device, (task, *args)))


def _in_slices(advance_until: Callable[..., _Carry], task: Task, carry: _Carry, observe: Observer | None) -> _Carry:
    """Call the compiled `advance_until` repeatedly, until every member has paused.

    Each call is a slice, whose number of steps follows from the time of the last. With an observer it is one step.
    """
    n_steps = _FIRST_SLICE_STEPS
    carry = _shown_to(observe, carry)
    while True:
        began = time.perf_counter()
        state = carry.state
        first = int(state.steps.min(where=~state.paused, initial=state.steps.max()))
        until = np.int32(min(first + (1 if observe else n_steps), _NO_LIMIT))
        carry = _shown_to(observe, _compiled(advance_until, (), task, carry, until))
        stop_if_abandoned()
        if carry.state.paused.all():
            return carry
        taken = max(n_steps, int(carry.state.steps.max()) - first)
        growth = costs.SECONDS_IN_A_COMPILED_LOOP / (time.perf_counter() - began)
        n_steps = int(taken * min(growth, _MOST_SLICE_GROWTH)) + 1


def _shown_to(observe: Observer | None, carry: _Carry) -> _Carry:
    """Fetch the carry's flags and step counts to NumPy, and stop any members that the observer flags."""
    state = carry.state
    paused, steps, status = fetch((state.paused, state.steps, state.verdict.status))
    state = state._replace(paused=paused, steps=steps, verdict=state.verdict._replace(status=status))
    if observe:
        state = stop_members(state, observe(np.arange(len(steps)), fetch(state.point), steps))
    return carry._replace(state=state)
