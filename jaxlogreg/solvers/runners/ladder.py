"""Cheap products first: an accelerator multiplies in bfloat16 about ten times as fast as in float32.

A fit climbs a ladder of precisions. It stays on a rung until the gap is as small as that rung can be trusted to make
it, or until it makes no progress there. It pauses for a review only on the top rung, so every verdict is exact.
"""

import functools
from dataclasses import replace
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, pytree
from jaxlogreg.data.rows import as_rows
from jaxlogreg.objective.problem import Point, Problem
from jaxlogreg.runtime.control import any_member, select
from jaxlogreg.solvers.methods.lbfgs import LBFGS
from jaxlogreg.solvers.state import State
from jaxlogreg.solvers.status import RUNNING
from jaxlogreg.solvers.task import Task

# Each rung's precision, and the gap / L at which to leave it. That is some times the least that it was seen to reach.
_LADDER = {"BF16_BF16_F32": 1e-4, "BF16_BF16_F32_X3": 1e-9, None: 0.0}
TOP = len(_LADDER) - 1
_MOST_REJECTIONS = 2  # in a row: one may be the step's fault, and a second is likely to be rounding's


@pytree
class _OnARung(Problem):
    rung: Array

    def evaluate(self, theta: Array) -> Point:
        passes = [functools.partial(self._evaluate_in, precision) for precision in _LADDER]
        return cast(Point, jax.lax.switch(self.rung, passes, theta))

    def _evaluate_in(self, precision: str | None, theta: Array) -> Point:
        rows = as_rows(self.data)
        rows = replace(rows, X=replace(rows.X, precision=precision))  # type: ignore[type-var]
        return Problem(rows, self.likelihood, self.penalty).evaluate(theta)


def on_rung(task: Task, rung: Array | None) -> Task:
    """Return the task whose passes have that rung's precision."""
    problem = task.problem
    return (
        task
        if rung is None
        else replace(task, problem=_OnARung(problem.data, problem.likelihood, problem.penalty, rung))
    )


def done_with_rung(state: State, rung: Array) -> Array:
    """Return whether each member has gained all that it can on a cheap rung."""
    enough = jnp.array(list(_LADDER.values()), state.gap.dtype)[rung] * abs(state.point.value)
    return (rung < TOP) & ((state.gap <= enough) | (state.rejections >= _MOST_REJECTIONS))


def climbed(task: Task, state: State, rung: Array) -> tuple[State, Array]:
    """Return (the state, a higher rung), from one pass. A member that had paused for another reason stays so."""
    done = done_with_rung(state, rung)
    rung = jnp.where(any_member(done), rung + 1, np.int32(TOP))
    state = state._replace(point=on_rung(task, rung).problem.evaluate(state.point.theta))
    turned = state.heading(*cast(LBFGS, task.method).direction(task, state))
    return select(state.verdict.status == RUNNING, turned._replace(paused=~done), state), rung
