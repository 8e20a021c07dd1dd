"""First-order solvers: θ ← rule(θ, g), from zero, on the objective as it stands, in full batches or minibatches.

A step of the driver is a turn here: one update in full batches, or `stride` of them in minibatches, and then one
evaluation on all the rows. Bounds are kept by projection. The preconditioner only says how far there is to go.
"""

import math
from dataclasses import replace
from typing import Any, ClassVar, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, pytree, static, stop_gradient
from jaxlogreg.control import like, repeat, select
from jaxlogreg.data.block import Choice
from jaxlogreg.data.rows import as_rows
from jaxlogreg.members import dot
from jaxlogreg.solvers.problem import Point, Problem
from jaxlogreg.solvers.state import State, WarmStart
from jaxlogreg.solvers.task import Task

_HOPELESS = 1e8  # times the first objective: a run that gets there will not come back


class Rule(Protocol):
    """An update rule. It sees the objective over `divisor`, as users do."""

    autodiff: ClassVar[bool]  # or it is given the analytic gradient

    def suited_to(self, problem: Problem, batch_size: int | None, divisor: Array) -> Self:
        """Return the rule with any rate that it takes from the data."""

    def implied_l2(self) -> Array:
        """Return the ridge that its weight decay amounts to."""

    def init(self, theta: Array) -> Any: ...

    def update(self, point: Point, state: Any, step: Array, problem: Problem, divisor: Array) -> tuple[Array, Any]:
        """Return the next theta and state. `point` is that of `problem`, divided already."""


@pytree
class FirstOrder:
    rule: Rule
    seed: Array
    batch_size: int | None = static()
    stride: int = static()

    proximal: ClassVar[bool] = False

    def init(self, task: Task, state: State, start: WarmStart) -> Any:
        return self.rule.init(state.point.theta)

    def step(self, task: Task, state: State) -> State:
        problem = task.problem
        if self.batch_size is None:
            (theta, memory), steps = (
                self._update(task, problem, state.point, state.memory, state.steps),
                state.steps + 1,
            )
        else:
            theta, memory, steps = self._minibatch_updates(task, state, self.batch_size)
        found, state = problem.evaluate(theta, self.rule.autodiff), state._replace(steps=steps, memory=memory)
        lost = state._replace(gap=jnp.full_like(state.gap, jnp.inf), paused=jnp.ones_like(state.paused))
        hopeful = found.value < _HOPELESS * (state.verdict.first_value + 1)
        return select(hopeful, self.refresh(task, state._replace(point=found)), lost)

    def refresh(self, task: Task, state: State) -> State:
        slope = stop_gradient(task.slope(state.point))
        direction = -state.preconditioner.solve(slope)
        return state._replace(direction=direction, gap=abs(dot(slope, direction)) / 2)

    def _update(self, task: Task, problem: Problem, at: Point, memory: Any, step: Array) -> tuple[Array, Any]:
        """An absent intercept stays at zero, even under an optimiser's noise."""
        present = np.arange(at.theta.shape[-1]) < problem.data.shape[1] + problem.data.intercept
        seen = Point(at.theta, at.value / task.divisor, present * at.gradient / task.divisor)
        theta, new_memory = self.rule.update(seen, memory, step, problem, task.divisor)
        return like((at.theta, memory), (problem.penalty.project(present * theta), new_memory))

    def _minibatch_updates(self, task: Task, state: State, size: int) -> tuple[Array, Any, Array]:
        """Each epoch shuffles the rows afresh, and leaves out its remainder. A batch's sum is scaled by N / size."""
        rows = as_rows(task.problem.data)
        n_rows = rows.shape[0]

        def update(at: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
            step, theta, memory = at
            epoch, place = jnp.divmod(step, n_rows // size)
            indices = shuffled(place * size + np.arange(size, dtype=np.int32), n_rows, self.seed, epoch)
            factor = np.full((1, 1, size), n_rows / size, rows.dtype)
            batch = replace(task.problem, data=rows.take(Choice(indices, factor)))
            moved = self._update(task, batch, batch.evaluate(theta, self.rule.autodiff), memory, step)
            return step + 1, *select(step < task.stopping.max_steps, moved, (theta, memory))

        # Members that never wait for a review keep in step, and so those with one seed share each batch.
        first = state.steps.max(0, keepdims=True) if task.plan.every_step else state.steps
        _, theta, memory = repeat(self.stride, update, (first, state.point.theta, state.memory))
        return theta, memory, state.steps + jnp.minimum(self.stride, task.stopping.max_steps - state.steps)


def shuffled(places: Array, n_rows: int, seed: Array, epoch: Array) -> Array:
    """Return the rows at some `places` of an epoch's random order, without making that order.

    A Feistel network permutes the cells of a grid of nearly N. The few rows beyond the grid are reached by a second
    network, after the order has been reversed.
    """
    width = math.isqrt(n_rows)
    sides = np.uint32(width), np.uint32(n_rows // width)
    key = _hashed(_hashed(seed.astype(np.uint32)) + epoch.astype(np.uint32))
    at = places.astype(np.uint32) + 0 * key
    for _ in range(2):
        cell = list(jnp.divmod(at, sides[1]))
        for side in (0, 1, 0, 1):
            key = _hashed(key + np.uint32(1))
            cell[side] = (cell[side] + _hashed(cell[1 - side] ^ key) % sides[side]) % sides[side]
        at = np.uint32(n_rows - 1) - jnp.where(at < sides[0] * sides[1], cell[0] * sides[1] + cell[1], at)
    at = (at + key % np.uint32(n_rows)) % np.uint32(n_rows)
    return jax.lax.optimization_barrier(at.astype(np.int32))  # or XLA would work it out again for each column


def _hashed(bits: Array) -> Array:
    """Return 32 bits, each of which depends on all those given."""
    for odd in (0x9E3779B1, 0x85EBCA77):
        bits = (bits ^ (bits >> 16)) * np.uint32(odd)
    return bits ^ (bits >> 16)
