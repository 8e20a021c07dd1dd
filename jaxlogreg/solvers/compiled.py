"""Running the driver's stages as compiled programs, from the host. Inside a trace they are simply called."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxlogreg import progress
from jaxlogreg.arrays import in_dtype, is_traced
from jaxlogreg.members import count_members, for_each_member
from jaxlogreg.programs import fetch, in_xla
from jaxlogreg.solvers.state import State, WarmStart
from jaxlogreg.solvers.task import Task
from jaxlogreg.threads import stop_if_abandoned

_SLICE_SECONDS = 0.25  # between returns to Python, which then reports progress and hears Ctrl-C
_MOST_GROWTH = 16  # of a slice over the last, whose time may have been mostly overhead
_NO_LIMIT = 2**31 - 1


def compiled(stage: Callable[..., State], task: Task, given: State | WarmStart, *args: Any) -> State:
    """Return `stage(task, given, *args)`, from one program. The solver's memory and the history stay on the device."""
    if is_traced(task, given):
        return stage(task, given, *args)
    assert given.preconditioner is not None
    preconditioner = given.preconditioner
    if not task.plan.every_step:  # a review may give members their own, and a new shape would compile again
        n_members = count_members(task, given)
        preconditioner = jax.tree.map(lambda part: for_each_member(part, n_members), preconditioner)
    inputs = task, given._replace(preconditioner=preconditioner, sample=None), *args
    inputs = jax.tree.map(
        lambda leaf: leaf if isinstance(leaf, jax.Array) else in_dtype(leaf, task.problem.dtype), inputs
    )
    found = in_xla(_without_the_preconditioner, (stage,), *inputs)
    state = fetch(found._replace(memory=None, history=None))
    theta = task.problem.penalty.snapped(state.point.theta, task.problem.eps)
    return state._replace(
        point=state.point._replace(theta=theta),
        memory=found.memory,
        history=found.history,
        preconditioner=given.preconditioner,
        sample=given.sample,
    )


def in_slices(descend_until: Callable[..., State], task: Task, state: State) -> State:
    """Return the state once every member has paused, by `descend_until(task, state, a number of steps)`."""
    if is_traced(task, state):
        return descend_until(task, state, _NO_LIMIT)
    n_steps = 1
    while not state.paused.all():
        began, first = time.perf_counter(), int(state.steps[~state.paused].min())
        state = compiled(descend_until, task, state, np.int32(min(first + n_steps, _NO_LIMIT)))
        taken = max(n_steps, int(state.steps.max()) - first)
        n_steps = int(taken * min(_SLICE_SECONDS / (time.perf_counter() - began), _MOST_GROWTH)) + 1
        stop_if_abandoned()
        progress.reach(float(state.steps.max() / max(task.stopping.max_steps, 1)))
    return state


def _without_the_preconditioner(stage: Callable[..., State], *args: Any) -> State:
    return stage(*args)._replace(preconditioner=None)  # type: ignore[arg-type]
