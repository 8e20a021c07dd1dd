"""The hand-written update rule."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, in_dtype, pytree, xp
from jaxlogreg.control import repeat
from jaxlogreg.data.block import Block
from jaxlogreg.members import count_members, dot, each_member, for_each_member
from jaxlogreg.objective.problem import Point, Problem
from jaxlogreg.programs import fetch, in_xla
from jaxlogreg.solvers.lifted import Lifted
from jaxlogreg.solvers.preconditioners import normal_draws

_POWER_ITERATIONS = 12  # enough, since the default rate has a factor of 2 to spare


@dataclass(frozen=True)
class GradientDescent:
    """w ← w - learning_rate · ∇L(w) - weight_decay · w, on the analytic gradient.

    `learning_rate` is a number, or a schedule: a function of the step. The default, 1 / (‖X‖₂² / 4 + l2),
    is half the largest rate that is sure to converge.

    The decay is decoupled, and spares the intercept. It is not the penalty l2 = weight_decay:
    the rule converges to the fit with l2 = weight_decay / learning_rate.
    """

    learning_rate: float | jax.Array | Callable[[Any], Any] | None = None
    weight_decay: float | jax.Array = 0.0


@pytree
class HandWrittenRule:
    rate: "Array | Lifted | None"
    decay: Array

    autodiff: ClassVar[bool] = False

    @classmethod
    def of(cls, solver: GradientDescent) -> "HandWrittenRule":
        rate, decay = solver.learning_rate, xp.reshape(1.0 * solver.weight_decay, (1, 1, 1))
        if not callable(rate):
            return cls(None if rate is None else xp.reshape(1.0 * rate, (1, 1, 1)), decay)
        try:
            return cls(Lifted.of(rate, np.int32(0)), decay)
        except jax.errors.JAXTypeError as error:
            raise ValueError("the schedule cannot be called under jit: branch with jnp.where, not if") from error

    def suited_to(self, problem: Problem, batch_size: int | None, divisor: Array) -> "HandWrittenRule":
        if self.rate is not None:
            return self
        rate = in_xla(_safe_rate, (batch_size or problem.data.shape[0],), in_dtype(problem, problem.dtype))
        return HandWrittenRule(divisor * fetch(rate), self.decay)

    def implied_l2(self) -> Array:
        return 0.0 if isinstance(self.rate, Lifted) else self.decay / self.rate

    def init(self, theta: Array) -> None:
        """The rule remembers nothing."""

    def update(self, point: Point, state: None, step: Array, problem: Problem, divisor: Array) -> tuple[Array, None]:
        rate = each_member(_scheduled, self.rate, step) if isinstance(self.rate, Lifted) else self.rate
        coef = jnp.asarray(point.theta).at[..., -1].set(0)
        return point.theta - rate * point.gradient - self.decay * coef, None


def _scheduled(schedule: Lifted, step: Array) -> Array:
    return schedule(step.squeeze()).reshape(1, 1, 1)


def _gram_times(block: Block, vector: Array) -> tuple[Array, Array]:
    """Return (Σ weight x xᵀ vector, Σ weight ‖x‖²)."""
    squared_norms = block.squared().times(jnp.ones_like(vector[:1]))
    return block.transposed_times(block.weight * block.times(vector)), dot(block.weight, squared_norms)


def _safe_rate(batch_size: int, problem: Problem) -> Array:
    """‖X‖₂² is by power iteration. A minibatch can be steeper than the whole, by about its trace."""
    data, n_members = problem.data, count_members(problem.data)

    def iterate(at: tuple[Array, Array]) -> tuple[Array, Array]:
        return data.total(_gram_times, at[0] / jnp.sqrt(dot(at[0], at[0])))

    first: Array = jnp.asarray(for_each_member(normal_draws(1, 1, data.shape[1] + 1), n_members), problem.dtype)
    product, trace = repeat(_POWER_ITERATIONS, iterate, (first, 0 * first[..., :1]))
    steepest = jnp.sqrt(dot(product, product)) + trace * (1 / batch_size - 1 / data.shape[0])
    return 1 / (problem.likelihood.curvature_bound * steepest + problem.penalty.l2[..., :-1].max(-1, keepdims=True))
