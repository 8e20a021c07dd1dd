"""The hand-written update rule."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import numpy as np

from jaxlogreg.arrays import Array, pytree, xp
from jaxlogreg.data.block import Block, Data
from jaxlogreg.members import count_members, dot, for_each_member
from jaxlogreg.objective.params import Params
from jaxlogreg.runtime.control import repeat
from jaxlogreg.solvers.preconditioners import normal_draws
from jaxlogreg.training.rules import Objectives
from jaxlogreg.training.rules.lifted import Lifted

_POWER_ITERATIONS = 12  # enough, since the default rate has a margin of a factor of 2


@dataclass(frozen=True)
class GradientDescent:
    """w ← w - learning_rate · ∇L(w) - weight_decay · w, on the analytic gradient.

    `learning_rate` is a number, or a schedule: a function of the step. The default, 1 / (‖X‖₂² / 4 + l2),
    is half the largest rate that is sure to converge.

    The decay is decoupled, and does not apply to the intercept. It is not the penalty l2 = weight_decay:
    the rule converges to the fit with l2 = weight_decay / learning_rate.
    """

    learning_rate: float | jax.Array | Callable[[Any], Any] | None = None
    weight_decay: float | jax.Array = 0.0


@pytree
class HandWrittenRule:
    """The `Rule` of a `GradientDescent`."""

    rate: "Array | Lifted"
    decay: Array

    autodiff: ClassVar[bool] = False
    evaluates: ClassVar[frozenset[str]] = frozenset()
    state_shapes: ClassVar[None] = None

    @classmethod
    def of(cls, rate: Any, decay: Array) -> "HandWrittenRule":
        """Return the rule for a rate that is a number or a schedule."""
        try:
            return cls(Lifted.of(rate, np.int32(0)) if callable(rate) else 1.0 * rate, 1.0 * decay)
        except jax.errors.JAXTypeError as error:
            raise ValueError("the schedule cannot be called under jit: branch with jnp.where, not if") from error

    @property
    def implied_l2(self) -> Array:
        return 0.0 if isinstance(self.rate, Lifted) else self.decay / self.rate

    def init(self, params: Params) -> None:
        """The rule remembers nothing."""

    def update(
        self, params: Params, state: None, value: Array, gradient: Params, count: Array, objectives: Objectives
    ) -> tuple[Params, None]:
        rate = self.rate(count).astype(value.dtype) if isinstance(self.rate, Lifted) else self.rate
        coef = params.coef - rate * gradient.coef - self.decay * params.coef
        return Params(coef, params.intercept - rate * gradient.intercept), None

    def evaluated_at(self, params: Params, state: None) -> Params:
        return params


def squared_spectral_norm(data: Data, share: float) -> Array:
    """Return ‖X‖₂² for each variant of the rows, (M, 1, 1), by power iteration.

    A minibatch can have a larger norm than all the rows have, so a `share` of the trace of XᵀX is added.
    """

    def iterate(last: tuple[Array, Array]) -> tuple[Array, Array]:
        vector = last[0]
        return data.total(_gram_times, vector / xp.sqrt(dot(vector, vector)))

    first = for_each_member(normal_draws(1, 1, data.shape[1] + 1), count_members(data)).astype(data.placement.dtype)
    traced = data if data.placement.traced else ()
    product, trace = repeat(_POWER_ITERATIONS, iterate, (first, np.zeros_like(first[..., :1])), uses=traced)
    return xp.sqrt(dot(product, product)) + share * trace


def _gram_times(block: Block, vector: Array) -> tuple[Array, Array]:
    """Return (Σ weight x xᵀ vector, Σ weight ‖x‖²)."""
    squared_norms = block.squared().times(xp.ones_like(vector[:1]))
    return block.transposed_times(block.weight * block.times(vector)), dot(block.weight, squared_norms)
