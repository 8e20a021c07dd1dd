"""One step of one training run, and a scan of such steps. `program.py` applies `vmap` to them.

A run's `Params` are a dense layer's: `coef` is its kernel, (D, K), and `intercept` is (K,). K is 1 for two classes.
"""

import functools

import jax
import jax.numpy as jnp

from jaxlogreg.arrays import Array
from jaxlogreg.data.block import Block
from jaxlogreg.objective.params import Params
from jaxlogreg.training.batches import Batch, BatchIndices, BatchSource
from jaxlogreg.training.config import Loss, RunState, StepConfig
from jaxlogreg.training.rules import Objectives
from jaxlogreg.training.rules.counting import counted


def log_odds(block: Block, params: Params) -> Array:
    """Return z = x · coef + intercept + offset, (1, K, n)."""
    return block.offset_by(block.X.times(params.coef.T)[None] + params.intercept[:, None])


def by_autodiff(block: Block, loss: Loss, params: Params) -> tuple[Array, Params]:
    """Return Σ weight · loss(z, t), and its gradient."""

    def total_loss(params: Params) -> Array:
        return jnp.sum(block.weight * loss.of_rows(log_odds(block, params), block.y))

    return jax.value_and_grad(total_loss)(params)


def by_hand(block: Block, loss: Loss, params: Params) -> tuple[Array, Params]:
    """Return Σ weight · loss(z, t), and its gradient written out: Σ weight (y - t) x."""
    losses, residuals = loss.loss_and_residual(log_odds(block, params), block.y)
    weighted = (block.weight * residuals)[0]
    return jnp.sum(block.weight * losses), Params(block.X.transposed_times(weighted).T, weighted.sum(1))


def objective_and_gradient(config: StepConfig, batch: Batch, params: Params) -> tuple[Array, Params]:
    """Return a batch's estimate of the objective, and of its gradient."""
    value, slope = batch.total(by_autodiff if config.rule.autodiff else by_hand, config.loss, params)
    ridge = config.l2 * params.coef
    gradient = Params(slope.coef / config.divisor + ridge, config.fit_intercept * slope.intercept / config.divisor)
    return value / config.divisor + jnp.sum(ridge * params.coef) / 2, gradient


def step(config: StepConfig, state: RunState, batch: Batch, all_rows: Batch, count: Array) -> RunState:
    """Return the state after one update, by optax or by the hand-written rule. `count` steps have gone before it."""
    objectives = Objectives(*(functools.partial(objective_and_gradient, config, rows) for rows in (batch, all_rows)))
    value, gradient = objectives.on_the_batch(state.params)
    update = functools.partial(config.rule.update, state.params, state.optimiser_state, value, gradient, count)
    if not config.counts_evaluations:
        return config.next_state(state, *update(objectives))
    updated, evaluations = counted(update, objectives)
    return config.next_state(state._replace(evaluations=state.evaluations + evaluations), *updated)


def take_steps(
    config: StepConfig, state: RunState, source: BatchSource, batches: BatchIndices, counts: Array, stop: Array
) -> RunState:
    """Return the state after the steps numbered `counts`, each on its own one of the `batches`.

    The steps from `stop` on change nothing, so one scan of a fixed length serves a run of any length.
    """
    all_rows = source.batch(config, BatchIndices())

    def scanned(state: RunState, given: tuple[Array, BatchIndices]) -> tuple[RunState, None]:
        count, indices = given
        before = indices.part_to_update(state)  # all of the state, unless updates are lazy
        take_step = functools.partial(step, config, before, source.batch(config, indices), all_rows, count)
        if config.rule.evaluates:  # a line search or a full gradient is too expensive to compute and throw away
            after = jax.lax.cond(count < stop, take_step, lambda: before)
        else:
            after = jax.tree.map(functools.partial(jnp.where, count < stop), take_step(), before)
        return indices.with_part_updated(state, after), None

    return jax.lax.scan(scanned, state, (counts, batches))[0]
