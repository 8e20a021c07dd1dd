"""What a run carries from step to step, and what stays fixed for it."""

from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, pytree, static, xp
from jaxlogreg.data.variant import Variant
from jaxlogreg.objective.params import Params
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.training.rules import Rule
from jaxlogreg.training.rules.counting import NO_EVALUATIONS


class Loss(Protocol):
    """A likelihood, or a `RowLoss`. The logits z are (..., K, n), and the rows' losses are (..., 1, n)."""

    def of_rows(self, z: Array, t: Array) -> Array:
        """Return each row's loss."""

    def loss_and_residual(self, z: Array, t: Array) -> tuple[Array, Array]:
        """Return each row's loss, and its derivative in z."""


class Average(NamedTuple):
    """A running mean of the iterates, in which each has the weight decay ** age."""

    mean: Params
    total_weight: Array


class RunState(NamedTuple):
    """All that a step changes."""

    params: Params
    optimiser_state: Any
    average: Average | None
    evaluations: Array | None = None  # of the objective by the optimiser itself, as `rules/counting.py` counts them


@pytree
class StepConfig:
    """All that a step needs beside the run's state and a batch of rows."""

    rule: Rule
    loss: Loss
    penalty: Penalty  # each field is one number, or has an entry for each feature
    divisor: Array  # of the sum over rows: their total weight for a mean, and otherwise 1
    average_decay: Array | None  # None if no average is kept
    variant: Variant | None  # which fold, resample or target the run trains on
    fit_intercept: bool = static()
    counts_evaluations: bool = static(default=False)  # for the passes of a history

    @property
    def l2(self) -> Array:
        """The ridge, as a column that broadcasts against the kernel."""
        return xp.reshape(self.penalty.l2, (-1, 1))

    @property
    def _first_evaluations(self) -> np.ndarray | None:
        return NO_EVALUATIONS if self.counts_evaluations else None

    def first_state(self, params: Params) -> RunState:
        """Return the state of a run that starts at `params`."""
        average = None if self.average_decay is None else Average(params, jnp.zeros((), params.coef.dtype))
        return RunState(params, self.rule.init(params), average, self._first_evaluations)

    def placeholder_state(self, theta: np.ndarray) -> RunState:
        """Return `first_state` with zeros for the optimiser's state. It needs no compiling, and has the same shapes."""

        def zeros(like: jax.ShapeDtypeStruct) -> np.ndarray:
            return np.broadcast_to(np.zeros((), like.dtype), like.shape)

        params = as_layer(theta)
        average = None if self.average_decay is None else Average(params, np.zeros((), theta.dtype))
        return RunState(params, jax.tree.map(zeros, self.rule.state_shapes), average, self._first_evaluations)

    def next_state(self, state: RunState, params: Params, optimiser_state: Any) -> RunState:
        """Return the state after an update: `params` are projected onto any bounds, and added to any average."""
        # An absent intercept stays at zero, even under an optimiser's noise.
        params = Params(self.penalty.project(params.coef.T).T, self.fit_intercept * params.intercept)
        if state.average is None:
            return state._replace(params=params, optimiser_state=optimiser_state)
        total_weight = self.average_decay * state.average.total_weight + 1
        newest = self.rule.evaluated_at(params, optimiser_state)
        mean = jax.tree.map(lambda mean, new: mean + (new - mean) / total_weight, state.average.mean, newest)
        return RunState(params, optimiser_state, Average(mean, total_weight), state.evaluations)

    def theta_of(self, state: RunState) -> Array:
        """Return the parameters that are scored and returned, as theta: (K, D + 1), with the intercept last."""
        if state.average is None:
            params = self.rule.evaluated_at(state.params, state.optimiser_state)
        else:
            params = state.average.mean
        return jnp.concatenate([self.penalty.project(params.coef.T), params.intercept[:, None]], axis=1)

    def penalty_at(self, theta: Array) -> Array:
        """Return the penalty at a (K, D + 1) theta. It is NaN if theta is not finite."""
        return jax.tree.map(xp.atleast_2d, self.penalty).value(theta[:, :-1]).sum() + 0 * theta[:, -1].sum()

    def penalty_with_decay(self) -> Penalty:
        """Return the penalty that the run really minimises, in which the rule's weight decay counts as a ridge."""
        return replace(self.penalty, l2=self.penalty.l2 + self.rule.implied_l2)


def as_layer(theta: Array) -> Params:
    """Return a (K, D + 1) theta as a run holds it: a (D, K) kernel and a (K,) intercept."""
    return Params(theta[:, :-1].T, theta[:, -1])
