"""Early steps in low precision. An accelerator multiplies in bfloat16 about ten times as fast as in float32.

A fit goes through three levels of precision. It stays at a level until the gap is as small as that level can reliably
make it, or until the steps make no progress. A fit is reviewed only at the last level, so every status is decided in
full precision.
"""

import functools
from dataclasses import replace
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, pytree
from jaxlogreg.data.rows import Rows, as_rows
from jaxlogreg.objective.problem import Point, Problem
from jaxlogreg.runtime.control import any_member, select
from jaxlogreg.solvers.methods.lbfgs import LBFGS
from jaxlogreg.solvers.state import State
from jaxlogreg.solvers.status import RUNNING
from jaxlogreg.solvers.task import Task

# Each level's precision, and the gap / L at which a fit leaves the level. That gap is a few times the smallest that
# the precision was seen to reach.
_LEVELS = {"BF16_BF16_F32": 1e-4, "BF16_BF16_F32_X3": 1e-9, None: 0.0}
FULL_PRECISION = len(_LEVELS) - 1
_MOST_REJECTIONS = 2  # one rejected step may be too long, but a second in a row is probably due to rounding


@pytree
class _ProblemAtLevel(Problem[Rows]):
    """A problem whose passes have the precision of `level`, which may be traced."""

    level: Array

    def evaluate(self, theta: Array) -> Point:
        passes = [functools.partial(self._evaluate_in, precision) for precision in _LEVELS]
        return cast(Point, jax.lax.switch(self.level, passes, theta))

    def _evaluate_in(self, precision: str | None, theta: Array) -> Point:
        X = replace(self.data.X, precision=precision)  # type: ignore[type-var]
        return Problem(replace(self.data, X=X), self.likelihood, self.penalty).evaluate(theta)


def at_level(task: Task, level: Array | None) -> Task:
    """Return the task whose passes have the precision of `level`. With None, the task is unchanged."""
    if level is None:
        return task
    problem = task.problem
    return replace(task, problem=_ProblemAtLevel(as_rows(problem.data), problem.likelihood, problem.penalty, level))


def needs_more_precision(state: State, level: Array) -> Array:
    """Return whether each member has gained all that it can at a level below full precision."""
    target_gap = jnp.array(list(_LEVELS.values()), state.gap.dtype)[level] * abs(state.point.value)
    return (level < FULL_PRECISION) & ((state.gap <= target_gap) | (state.rejections >= _MOST_REJECTIONS))


def raise_precision(task: Task, state: State, level: Array) -> tuple[State, Array]:
    """Evaluate the point again at a higher level, in one pass, and return (the state, that level).

    The members that needed more precision continue, and the others stay paused. If no member needed more, the level
    goes straight to full precision for the review.
    """
    continuing = needs_more_precision(state, level)
    level = jnp.where(any_member(continuing), level + 1, np.int32(FULL_PRECISION))
    state = state._replace(point=at_level(task, level).problem.evaluate(state.point.theta))
    direction, gap = cast(LBFGS, task.method).direction(task, state)
    redirected = state.with_direction(direction, gap)._replace(paused=~continuing)
    return select(state.verdict.status == RUNNING, redirected, state), level
