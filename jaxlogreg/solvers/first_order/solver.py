"""A turn of a first-order solver: its steps between one evaluation on all the rows and the next."""

from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, constant, inner, pytree, static
from jaxlogreg.control import in_type_of, select, when
from jaxlogreg.data.block import Data
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.sampling import Choice
from jaxlogreg.objective.params import Params, from_theta, to_theta
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.solvers.first_order.early import Best
from jaxlogreg.solvers.first_order.gradient_descent import GradientDescent, HandWrittenRule
from jaxlogreg.solvers.first_order.optax_rule import OptaxRule
from jaxlogreg.solvers.preconditioners.base import Preconditioner
from jaxlogreg.solvers.problem import Point, Problem
from jaxlogreg.solvers.state import Search

Rule: TypeAlias = HandWrittenRule | OptaxRule
_HOPELESS = 1e8  # times the first objective


def rule_of(solver: Any, data: Data, class_axis: tuple[int, ...]) -> Rule:
    if isinstance(solver, HandWrittenRule | OptaxRule):
        return solver
    if isinstance(solver, GradientDescent):
        return HandWrittenRule.of(solver)
    shapes = (*class_axis, data.shape[1]), class_axis
    return OptaxRule.of(solver, Params(*(jax.ShapeDtypeStruct(shape, data.dtype) for shape in shapes)))


class _Work(NamedTuple):
    rule_state: Any
    order: Array  # of the rows in this epoch
    ceiling: Array  # an objective above this will not come back
    best: Best | None = None


@pytree
class FirstOrder:
    rule: Rule
    seed: Array
    patience: Array | None  # in steps
    n_rows: int = static()
    batch_size: int | None = static()
    stride: int = static()  # steps in a turn
    divisor: Array = 1.0  # the rule sees the objective over this

    first_order = True

    def suited_to(self, problem: Problem, divisor: Array) -> "FirstOrder":
        return replace(self, rule=self.rule.suited_to(problem, self.batch_size, divisor), divisor=divisor)

    def implied_penalty(self, penalty: Penalty) -> Penalty:
        """With the rule's weight decay."""
        return Penalty(penalty.l2 + self._implied_l2(len(penalty.l2)))

    def init(self, problem: Problem, theta: Array) -> Search:
        point = problem.evaluate(theta, self.rule.autodiff)
        order = jnp.arange(self.n_rows if self.batch_size else 0, dtype=np.int32)
        work = _Work(self.rule.init(from_theta(theta)), order, _HOPELESS * (point.value + 1))
        zero = 0 * point.value
        return Search(point, theta, point.gradient, 0 * point.gradient, zero, 1 + zero, np.int32(0), np.False_, work)

    def aim(self, search: Search, preconditioner: Preconditioner, penalty: Penalty) -> Search:
        """The preconditioner only says how far there is to go."""
        theta = search.point.theta
        gradient = constant(search.point.gradient + self._implied_l2(theta.shape[-1]) * theta)
        direction = -preconditioner.solve(gradient)
        gap = abs(inner(gradient, direction)) / 2
        return search._replace(slope=gradient, direction=direction, gap=gap, paused=np.False_)

    def turn(self, search: Search, problem: Problem, max_steps: Array, preconditioner: Preconditioner) -> Search:
        def minibatch_step(_: Array, search: Search) -> Search:
            batch, order = self._minibatch(problem, search.steps, search.work.order)
            search = search._replace(work=search.work._replace(order=order))
            moved = self._step(search, batch, batch.evaluate(search.trial, self.rule.autodiff))
            return select(search.steps < max_steps, moved, search)

        if self.batch_size is None:
            search = self._step(search, problem, search.point)
        else:
            search = jax.lax.fori_loop(0, self.stride, minibatch_step, search)
        found = problem.evaluate(search.trial, self.rule.autodiff)
        moved = self.aim(search._replace(point=found), preconditioner, problem.penalty)
        lost = search._replace(gap=jnp.full_like(search.gap, jnp.inf), paused=np.True_)
        return select(found.value < search.work.ceiling, moved, lost)

    def _implied_l2(self, size: int) -> Array:
        return self.divisor * self.rule.implied_l2() * (np.arange(size) < size - 1)

    def _step(self, search: Search, problem: Problem, at: Point) -> Search:
        @jax.custom_jvp  # differentiating a blocked pass would store every block
        def objective(params: Params) -> Array:
            return problem.evaluate(to_theta(params)).value

        @objective.defjvp
        def slope(primals: tuple[Params], tangents: tuple[Params]) -> tuple[Array, Array]:
            found = problem.evaluate(to_theta(primals[0]), self.rule.autodiff)
            return found.value, inner(found.gradient, to_theta(tangents[0]))

        def held(params: Params) -> Params:
            """An absent intercept stays at zero, even under an optimiser's noise."""
            return params if problem.data.intercept else Params(params.coef, jnp.zeros_like(params.intercept))

        state, gradient, value = (
            search.work.rule_state,
            held(from_theta(at.gradient / self.divisor)),
            at.value / self.divisor,
        )
        params, new_state = self.rule.update(
            from_theta(at.theta), gradient, value, state, search.steps, lambda params: objective(params) / self.divisor
        )
        trial, work = to_theta(held(params)), search.work._replace(rule_state=in_type_of(state, new_state))
        return search._replace(trial=trial.astype(search.trial.dtype), steps=search.steps + 1, work=work)

    def _minibatch(self, problem: Problem, step: Array, order: Array) -> tuple[Problem, Array]:
        """Each epoch shuffles the rows afresh. A batch's sum is scaled by N / batch_size."""
        assert self.batch_size is not None and isinstance(problem.data, Rows)
        epoch, place = jnp.divmod(step, self.n_rows // self.batch_size)
        order = when(
            place == 0,
            lambda: jax.random.permutation(jax.random.fold_in(jax.random.key(self.seed), epoch), self.n_rows),
            order,
        )
        indices = jax.lax.dynamic_slice_in_dim(order, place * self.batch_size, self.batch_size)
        factor = np.full(self.batch_size, self.n_rows / self.batch_size, problem.data.dtype)
        return replace(problem, data=problem.data.take(Choice(indices, factor))), order
