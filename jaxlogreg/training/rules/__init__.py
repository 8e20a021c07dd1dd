"""Update rules: optax's optimisers and the hand-written rule, behind one interface. `tracing.py` makes them."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.objective.params import Params

ValueAndGradient = Callable[[Params], tuple[Array, Params]]


class Objectives(NamedTuple):
    """The objective, for a rule that evaluates it again, as a line search or a variance-reduced method does."""

    on_the_batch: ValueAndGradient
    on_all_the_rows: ValueAndGradient

    @classmethod
    def constant(cls, value: Array, gradient: Params) -> "Objectives":
        """Return stand-ins, for a trial of a rule that has no rows."""
        return cls(lambda _: (value, gradient), lambda _: (value, gradient))


class Rule(Protocol):
    """An update rule. It is a pytree whose leaves are its hyperparameters, so `vmap` can run many values at once."""

    autodiff: ClassVar[bool]  # whether it is given autodiff's gradient, and not the one that is written by hand

    @property
    def evaluates(self) -> frozenset[str]:
        """The names of the `Objectives` that its `update` calls."""

    @property
    def implied_l2(self) -> Array:
        """The ridge that its weight decay amounts to, where that is known."""

    @property
    def state_shapes(self) -> Any:
        """The shapes and dtypes of the optimiser's state."""

    def init(self, params: Params) -> Any:
        """Return the optimiser's state before the first step."""

    def update(
        self, params: Params, state: Any, value: Array, gradient: Params, count: Array, objectives: Objectives
    ) -> tuple[Params, Any]:
        """Return the parameters and the optimiser's state after one update. `count` steps have gone before it."""

    def evaluated_at(self, params: Params, state: Any) -> Params:
        """Return the parameters to score. SAM and the schedule-free optimisers step other ones."""


def layer_like(n_features: int, outputs: int, dtype: np.dtype) -> Params:
    """Return the shapes of the parameters that a rule is shown, which are those of a dense layer."""
    return Params(jax.ShapeDtypeStruct((n_features, outputs), dtype), jax.ShapeDtypeStruct((outputs,), dtype))
