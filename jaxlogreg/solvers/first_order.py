"""Solvers that follow an update rule: from zero, on the objective as it stands, in full batches or minibatches."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, inner, is_traced, pytree, static
from jaxlogreg.control import select, when
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.sampling import Choice
from jaxlogreg.objective.params import Params, from_theta, to_theta
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.programs import fetch, in_xla
from jaxlogreg.solvers.gradient_descent import HandWrittenRule
from jaxlogreg.solvers.optax_rule import OptaxRule
from jaxlogreg.solvers.preconditioners.base import Preconditioner
from jaxlogreg.solvers.problem import Point, Problem
from jaxlogreg.solvers.state import Search

_HOPELESS = 1e8  # times the first objective


class _Work(NamedTuple):
    rule_state: Any
    order: Array  # of the rows in this epoch
    ceiling: Array  # an objective above this will not come back


@pytree
class FirstOrder:
    rule: HandWrittenRule | OptaxRule
    seed: Array
    implied_l2: Array  # by the rule's weight decay
    n_rows: int = static()
    batch_size: int | None = static()
    stride: int = static()  # minibatch steps between evaluations on all the rows

    first_order = True

    @property
    def autodiff(self) -> bool:
        return self.rule.autodiff

    def suited_to(self, problem: Problem) -> "FirstOrder":
        found = in_xla(_suit, (self.batch_size,), self.rule, problem)
        rule, implied_l2 = found if is_traced(found) else fetch(found)
        return replace(self, rule=rule, implied_l2=implied_l2)

    def implied_penalty(self, penalty: Penalty) -> Penalty:
        return Penalty(penalty.l2 + self._implied_l2(len(penalty.l2)))

    def init(self, point: Point, scale: Array) -> Search:
        order = jnp.arange(self.n_rows if self.batch_size else 0, dtype=np.int32)
        work = _Work(self.rule.init(from_theta(point.theta)), order, _HOPELESS * (point.value + 1))
        zero = 0 * point.value
        return Search(
            point, point.theta, point.gradient, 0 * point.gradient, zero, 1 + zero, np.int32(0), np.False_, work
        )

    def aim(self, search: Search, preconditioner: Preconditioner, penalty: Penalty) -> Search:
        """The preconditioner only says how far there is to go."""
        theta = search.point.theta
        gradient = search.point.gradient + self._implied_l2(theta.shape[-1]) * theta
        direction = -preconditioner.solve(gradient)
        gap = abs(inner(gradient, direction)) / 2
        return search._replace(slope=gradient, direction=direction, gap=gap, paused=np.False_)

    def propose(self, search: Search, problem: Problem, max_steps: Array) -> Search:
        if self.batch_size is None:
            return self._updated(search, problem, search.point)

        def minibatch_step(_: Array, search: Search) -> Search:
            batch, order = self._minibatch(problem, search.steps, search.work.order)
            search = search._replace(work=search.work._replace(order=order))
            return select(
                search.steps < max_steps,
                self._updated(search, batch, batch.evaluate(search.trial, self.autodiff)),
                search,
            )

        proposed: Search = jax.lax.fori_loop(0, self.stride, minibatch_step, search)
        return proposed

    def step(
        self, search: Search, found: Point, preconditioner: Preconditioner, penalty: Penalty, noise: Array
    ) -> Search:
        lost = search._replace(gap=jnp.full_like(search.gap, jnp.inf), paused=np.True_)
        return select(
            found.value < search.work.ceiling, self.aim(search._replace(point=found), preconditioner, penalty), lost
        )

    def _implied_l2(self, size: int) -> Array:
        return self.implied_l2 * (np.arange(size) < size - 1)

    def _updated(self, search: Search, problem: Problem, at: Point) -> Search:
        @jax.custom_jvp  # differentiating a blocked pass would store every block
        def value_fn(params: Params) -> Array:
            return problem.evaluate(to_theta(params)).value

        @value_fn.defjvp
        def slope(primals: tuple[Params], tangents: tuple[Params]) -> tuple[Array, Array]:
            found = problem.evaluate(to_theta(primals[0]), self.autodiff)
            return found.value, inner(found.gradient, to_theta(tangents[0]))

        params, state = self.rule.update(
            from_theta(at.theta),
            from_theta(at.gradient),
            search.work.rule_state,
            search.steps,
            value=at.value,
            value_fn=value_fn,
        )
        intercept = problem.data.intercept * params.intercept  # an optimiser may add noise to an absent one
        trial = to_theta(Params(params.coef, intercept)).astype(search.trial.dtype)
        return search._replace(trial=trial, steps=search.steps + 1, work=search.work._replace(rule_state=state))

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


def _suit(batch_size: int | None, rule: HandWrittenRule | OptaxRule, problem: Problem) -> tuple[Any, Array]:
    rule = rule.suited_to(problem, batch_size)
    return rule, jnp.asarray(rule.implied_l2(), problem.data.dtype)
