"""What a run carries from step to step, and what stays fixed for it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, pytree, static, xp
from jaxlogreg.data.variant import Variant
from jaxlogreg.objective.params import Params
from jaxlogreg.objective.penalty import Penalty

Evaluate = Callable[[Params], tuple[Array, Params]]  # -> (the objective on the batch in hand, its gradient)


class Rule(Protocol):
    """An update rule."""

    autodiff: ClassVar[bool]  # or it is given the gradient that is written by hand

    @property
    def implied_l2(self) -> Array:
        """The ridge that its weight decay amounts to, where that is known."""

    @property
    def state_shapes(self) -> Any:
        """The shapes and dtypes of its state."""

    def init(self, params: Params) -> Any:
        """Return its state before the first step."""

    def update(
        self, params: Params, state: Any, value: Array, gradient: Params, count: Array, evaluate: Evaluate
    ) -> tuple[Params, Any]:
        """Return the parameters and its state after one update."""

    def evaluated_at(self, params: Params, state: Any) -> Params:
        """Return the parameters that it means to be used, which may not be those that it steps."""


class Loss(Protocol):
    """A likelihood, or a `RowLoss`. z is (..., K, n), and each row's loss is (..., 1, n)."""

    def of_rows(self, z: Array, t: Array) -> Array:
        """Return each row's loss."""

    def loss_and_residual(self, z: Array, t: Array) -> tuple[Array, Array]:
        """Return each row's loss, and its derivative in z."""


class Average(NamedTuple):
    mean: Params  # of the iterates, each weighted by decay ** age
    weight: Array  # of them all


class Run(NamedTuple):
    params: Params
    state: Any  # the rule's
    average: Average | None


@pytree
class Recipe:
    rule: Rule
    loss: Loss
    penalty: Penalty  # each field is one number, or has an entry for each feature
    divisor: Array  # of the sum over rows: their weight for a mean, and otherwise 1
    decay: Array | None  # of the average, if one is kept
    variant: Variant | None  # its fold, resample or target, without the tables that the rows hold
    fit_intercept: bool = static()

    @property
    def l2(self) -> Array:
        """The ridge, as a column beside the kernel."""
        return xp.reshape(self.penalty.l2, (-1, 1))

    def start(self, params: Params) -> Run:
        """Return the run before its first step."""
        average = None if self.decay is None else Average(params, jnp.zeros((), params.coef.dtype))
        return Run(params, self.rule.init(params), average)

    def moved(self, run: Run, params: Params, state: Any) -> Run:
        """Return the run at the allowed parameters that are nearest to `params`."""
        # An absent intercept stays at zero, even under an optimiser's noise.
        params = Params(self.penalty.project(params.coef.T).T, self.fit_intercept * params.intercept)
        if run.average is None:
            return Run(params, state, None)
        weight, newest = self.decay * run.average.weight + 1, self.rule.evaluated_at(params, state)
        mean = jax.tree.map(lambda mean, new: mean + (new - mean) / weight, run.average.mean, newest)
        return Run(params, state, Average(mean, weight))

    def theta_of(self, run: Run) -> Array:
        """Return the parameters that are scored and returned, as (K, D + 1)."""
        params = self.rule.evaluated_at(run.params, run.state) if run.average is None else run.average.mean
        return jnp.concatenate([self.penalty.project(params.coef.T), params.intercept[:, None]], axis=1)

    def penalty_at(self, theta: Array) -> Array:
        """Return the penalty at a (K, D + 1) theta. It is NaN if theta is not finite."""
        return jax.tree.map(xp.atleast_2d, self.penalty).value(theta[:, :-1]).sum() + 0 * theta[:, -1].sum()

    def on_the_sum(self, n_features: int, with_decay: bool = False) -> Penalty:
        """Return the penalty as the exact solvers hold it: on theta, and beside the sum over rows."""
        penalty = replace(self.penalty, l2=self.penalty.l2 + self.rule.implied_l2) if with_decay else self.penalty
        return penalty.for_theta(n_features, self.fit_intercept).scaled(self.divisor, self.divisor)


def as_layer(theta: Array) -> Params:
    """Return a (K, D + 1) theta as a run holds it."""
    return Params(theta[:, :-1].T, theta[:, -1])


def layer_like(n_features: int, outputs: int, dtype: np.dtype) -> Params:
    """Return the shapes of a run's parameters."""
    return Params(jax.ShapeDtypeStruct((n_features, outputs), dtype), jax.ShapeDtypeStruct((outputs,), dtype))
