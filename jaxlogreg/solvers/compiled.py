"""Running the driver's stages as compiled programs, from the host. Inside a trace they are simply called.

Between programs the host reads a few numbers for each member. All that is larger stays on the device.
"""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxlogreg import progress
from jaxlogreg.arrays import Array, in_dtype, is_traced
from jaxlogreg.members import for_each_member
from jaxlogreg.programs import fetch, in_xla
from jaxlogreg.solvers.state import State
from jaxlogreg.solvers.task import Task
from jaxlogreg.threads import stop_if_abandoned

T = TypeVar("T")
Observer = Callable[[State], None]  # called after each step, or each slice of compiled ones
_SLICE_SECONDS = 0.25  # between returns to Python, which then reports progress and hears Ctrl-C
_FIRST_SLICE = 16  # steps; and no slice is more times the last, whose time may have been mostly overhead
_NO_LIMIT = 2**31 - 1


def compiled(stage: Callable[..., T], task: Task, *args: Any) -> T:
    """Start `stage(task, *args)` as one program, and return its result, which is on the device, without waiting."""
    if is_traced(task, args):
        return stage(task, *args)

    def for_the_device(leaf: Array) -> Array:
        return leaf if isinstance(leaf, jax.Array) else in_dtype(leaf, task.problem.dtype)

    return in_xla(stage, (), *jax.tree.map(for_the_device, (task, *args)))


def in_slices(advance_until: Callable[..., State], task: Task, state: State, observe: Observer | None) -> State:
    """Return the state once every member has paused, by `advance_until(task, state, a number of steps)`."""
    if is_traced(task, state):
        return advance_until(task, state, _NO_LIMIT)
    n_steps, (paused, steps) = _FIRST_SLICE, fetch((state.paused, state.steps))
    while True:
        began, first = time.perf_counter(), int(steps.min(where=~paused, initial=steps.max()))
        state = compiled(advance_until, task, state, np.int32(min(first + n_steps, _NO_LIMIT)))
        paused, steps, status = fetch((state.paused, state.steps, state.verdict.status))
        stop_if_abandoned()
        if observe:
            observe(state)
        progress.reach(float(steps.max() / max(task.stopping.max_steps, 1)))
        if paused.all():
            return state._replace(paused=paused, steps=steps, verdict=state.verdict._replace(status=status))
        taken = max(n_steps, int(steps.max()) - first)
        if jax.process_count() == 1:  # many must make the same calls, whatever their clocks say
            n_steps = int(taken * min(_SLICE_SECONDS / (time.perf_counter() - began), _FIRST_SLICE)) + 1


def on_host(task: Task, state: State) -> State:
    """Return the state in NumPy, but for the solver's memory, the sample and the history."""
    if is_traced(task, state):
        return state
    found = fetch(state._replace(memory=None, history=None, sample=None))
    point = found.point._replace(theta=task.problem.penalty.snapped(found.point.theta, task.problem.eps))
    return found._replace(point=point, memory=state.memory, history=state.history, sample=state.sample)


def unshared(state: State) -> State:
    """Return the state with a preconditioner and a sample for each member, as a compiled loop needs to change them."""
    own = jax.tree.map(lambda part: for_each_member(part, len(state.gap)), (state.preconditioner, state.sample))
    return state._replace(preconditioner=own[0], sample=own[1])
