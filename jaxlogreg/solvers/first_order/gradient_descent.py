"""The hand-written update rule."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, in_dtype, inner, is_traced, matmul, pytree
from jaxlogreg.data.block import Block
from jaxlogreg.objective.params import Params
from jaxlogreg.programs import fetch, in_xla
from jaxlogreg.solvers.first_order.lifted import Lifted
from jaxlogreg.solvers.preconditioners.base import normal_draws
from jaxlogreg.solvers.problem import Problem

_POWER_ITERATIONS = 12


@dataclass(frozen=True)
class GradientDescent:
    """w ← w - learning_rate · ∇L(w) - weight_decay · w, on the analytic gradient.

    `learning_rate` is a number, or a schedule: a function of the step. The default, 1 / (‖X‖₂² / 4 + l2),
    is half the largest rate that is sure to converge.

    The decay is decoupled, and spares the intercept. It is not the penalty l2 = weight_decay:
    the rule converges to the fit with l2 = weight_decay / learning_rate.
    """

    learning_rate: float | Callable[[Array], Array] | None = None
    weight_decay: float = 0.0


@pytree
class HandWrittenRule:
    rate: "Array | Lifted | None"
    decay: Array

    autodiff = False

    @classmethod
    def of(cls, solver: GradientDescent) -> "HandWrittenRule":
        rate = solver.learning_rate
        if callable(rate):
            try:
                return cls(Lifted.of(rate, np.int32(0)), 1.0 * solver.weight_decay)
            except jax.errors.JAXTypeError as error:
                raise ValueError("the schedule cannot be called under jit: branch with jnp.where, not if") from error
        return cls(None if rate is None else 1.0 * rate, 1.0 * solver.weight_decay)

    def suited_to(self, problem: Problem, batch_size: int | None, divisor: Array) -> "HandWrittenRule":
        if self.rate is not None:
            return self
        rate = in_xla(_safe_rate, (batch_size or problem.data.shape[0],), in_dtype(problem, problem.data.dtype))
        return HandWrittenRule(divisor * (rate if is_traced(rate) else fetch(rate)), self.decay)

    def implied_l2(self) -> Array:
        return 0.0 if isinstance(self.rate, Lifted) else self.decay / self.rate

    def init(self, params: Params) -> None:
        return None

    def update(
        self, params: Params, gradient: Params, value: Array, state: None, step: Array, objective: Any
    ) -> tuple[Params, None]:
        rate = self.rate(step) if isinstance(self.rate, Lifted) else self.rate
        coef = params.coef - rate * gradient.coef - self.decay * params.coef
        return Params(coef, params.intercept - rate * gradient.intercept), None


def _gram_times(block: Block, vector: Array) -> tuple[Array, Array]:
    """(Σ weight x xᵀ vector, Σ weight ‖x‖²)"""
    squared_norms = block.X.squared().times(jnp.ones_like(vector[:-1])) + block.constant
    return block.transposed_times(block.weight * block.times(vector)), matmul(block.weight, squared_norms)


def _safe_rate(batch_size: int, problem: Problem) -> Array:
    """‖X‖₂² is by power iteration. A minibatch can be steeper than the whole, by about its trace."""
    data = problem.data

    def iterate(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        product, trace = data.total(_gram_times, state[0] / jnp.sqrt(inner(state[0], state[0])))
        return product, trace

    start = normal_draws(1, (data.shape[1] + 1,))[0].astype(data.dtype), np.zeros((), data.dtype)
    product, trace = jax.lax.fori_loop(0, _POWER_ITERATIONS, iterate, start)
    steepest = jnp.sqrt(inner(product, product)) + trace * (1 / batch_size - 1 / data.shape[0])
    return 1 / (problem.likelihood.curvature_bound * steepest + problem.penalty.l2[:-1].max())
