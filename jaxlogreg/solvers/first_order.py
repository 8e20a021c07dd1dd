"""First-order solvers: θ ← rule(θ, g), from zero, on the objective as it stands, in full batches or minibatches.

A step of the driver is a turn here: one update in full batches, or `stride` of them in minibatches, and then one
evaluation on all the rows, if anything needs it. Bounds are kept by projection. The preconditioner only says how far
there is to go.
"""

from dataclasses import replace
from typing import Any, ClassVar, Protocol, Self, cast

import numpy as np

from jaxlogreg.arrays import Array, pytree, static, stop_gradient, xp
from jaxlogreg.control import like, repeat, select, when
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.sharded import Sharded
from jaxlogreg.data.shuffle import Turn
from jaxlogreg.data.streamed import Streamed
from jaxlogreg.members import dot, total
from jaxlogreg.objective.problem import Point, Problem
from jaxlogreg.programs import fetch
from jaxlogreg.solvers.compiled import compiled
from jaxlogreg.solvers.state import State, WarmStart
from jaxlogreg.solvers.task import Recording, Task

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
        return start.resumed.memory if start.resumed else self.rule.init(state.point.theta)

    def step(self, task: Task, state: State) -> State:
        problem, most = task.problem, task.stopping.max_steps
        if self.batch_size is None:
            theta, memory = self._update(task, problem, state.point, state.memory, state.steps)
            found, steps = problem.evaluate(theta, self.rule.autodiff), state.steps + 1
        else:
            steps = xp.minimum(state.steps + self.stride - state.steps % self.stride, most)
            theta, memory = self._minibatch_turn(task, state, steps)
            found = state.point._replace(theta=theta) if task.plan.blind else problem.evaluate(theta)
        state, hopeful = state._replace(steps=steps, memory=memory), _is_hopeful(found, state)
        state = state._replace(point=select(hopeful, found, state.point))
        if task.plan.blind:  # so far the point has the objective of the start
            point = when(~hopeful | (steps >= most), lambda: problem.evaluate(state.point.theta), state.point)
            state, hopeful = state._replace(point=point), hopeful & _is_hopeful(point, state)
        lost = state._replace(gap=xp.full_like(state.gap, np.inf), paused=xp.ones_like(state.paused))
        return select(hopeful, self.refresh(task, state), lost)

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

    def _minibatch_turn(self, task: Task, state: State, until: Array) -> tuple[Array, Any]:
        """Return (theta, the rule's memory) at step `until`. A stream goes pile by pile."""
        assert self.batch_size is not None
        at, data = (state.point.theta, state.memory), task.problem.data
        if not isinstance(data, Streamed):
            # Members that never wait for a review keep in step, and so those with one seed share each batch.
            return _updates(task, at, state.steps.max(0, keepdims=True) if task.plan.every_step else state.steps, until)
        assert data.piles is not None
        first, in_a_pile = state.steps, data.piles.n_rows // self.batch_size
        while first < until:
            rows = data.piles.rows((first // in_a_pile % data.piles.count).item())
            last = np.minimum(first + in_a_pile - first % in_a_pile, until)
            on_a_pile = replace(task, problem=replace(task.problem, data=rows), recording=Recording())
            at, first = compiled(_updates, on_a_pile, at, first, last), last
        return fetch(at[0]), at[1]


def _updates(task: Task, at: tuple[Array, Any], first: Array, until: Array) -> tuple[Array, Any]:
    """Take the steps from `first` up to `until`. Each epoch shuffles the rows afresh, and leaves out its remainder."""
    solver, data = cast(FirstOrder, task.solver), cast(Rows | Sharded, task.problem.data)
    size = cast(int, solver.batch_size)

    def update(carried: tuple[Array, tuple[Array, Any]]) -> tuple[Array, tuple[Array, Any]]:
        step, (theta, memory) = carried
        batch = replace(
            task.problem, data=data.minibatch(size, Turn(solver.seed, *divmod(step, data.shape[0] // size)))
        )
        moved = solver._update(task, batch, batch.evaluate(theta, solver.rule.autodiff), memory, step)
        return step + 1, select(step < until, moved, (theta, memory))

    count = solver.stride if data.placement.traced else (until - first).max()  # autodiff needs a loop of fixed length
    return repeat(count, update, (first, at))[1]


def _is_hopeful(point: Point, state: State) -> Array:
    return (point.value < _HOPELESS * (state.verdict.first_value + 1)) & xp.isfinite(total(point.theta))
