"""One step of a training run, a stretch of steps, and a sweep of stretches.

A run's `Params` are a dense layer's: `coef` is its kernel, (D, K), and `intercept` is (K,). K is 1 for two classes.
"""

import functools

import jax
import jax.numpy as jnp

from jaxlogreg.arrays import Array
from jaxlogreg.data.block import Block
from jaxlogreg.objective.params import Params
from jaxlogreg.training.batches import Batch, Drawn, Feed
from jaxlogreg.training.recipe import Loss, Recipe, Run


def log_odds(block: Block, params: Params) -> Array:
    """Return z = x · coef + intercept + offset, (1, K, n)."""
    return block.offset_by(block.X.times(params.coef.T)[None] + params.intercept[:, None])


def by_autodiff(block: Block, loss: Loss, params: Params) -> tuple[Array, Params]:
    """Return Σ weight · loss(z, t), and its gradient."""
    return jax.value_and_grad(lambda params: jnp.sum(block.weight * loss.of_rows(log_odds(block, params), block.y)))(
        params
    )


def by_hand(block: Block, loss: Loss, params: Params) -> tuple[Array, Params]:
    """Return the same, with the gradient written out: Σ weight (y - t) x."""
    losses, residuals = loss.loss_and_residual(log_odds(block, params), block.y)
    weighted = (block.weight * residuals)[0]
    return jnp.sum(block.weight * losses), Params(block.X.transposed_times(weighted).T, weighted.sum(1))


def objective_and_gradient(recipe: Recipe, batch: Batch, params: Params) -> tuple[Array, Params]:
    """Return a batch's estimate of the objective, and of its gradient."""
    value, slope = batch.total(by_autodiff if recipe.rule.autodiff else by_hand, recipe.loss, params)
    ridge = recipe.l2 * params.coef
    gradient = Params(slope.coef / recipe.divisor + ridge, recipe.fit_intercept * slope.intercept / recipe.divisor)
    return value / recipe.divisor + jnp.sum(ridge * params.coef) / 2, gradient


def step(recipe: Recipe, run: Run, batch: Batch, count: Array) -> Run:
    """Return the run after one update, by optax or by the hand-written rule. It has taken `count` steps before."""
    evaluate = functools.partial(objective_and_gradient, recipe, batch)
    params, state = recipe.rule.update(run.params, run.state, *evaluate(run.params), count, evaluate)
    return recipe.moved(run, params, state)


def stretch(recipe: Recipe, run: Run, feed: Feed, counts: Array, stop: Array) -> Run:
    """Return the run after the steps numbered `counts`. Those from `stop` on change nothing, so the length is fixed."""

    def advance(run: Run, numbered: tuple[Array, Drawn]) -> tuple[Run, None]:
        count, drawn = numbered
        batch, seen = feed.batch(recipe.variant, drawn), feed.seen_by(drawn, run)
        moved = jax.tree.map(functools.partial(jnp.where, count < stop), step(recipe, seen, batch, count), seen)
        return feed.put_back(drawn, moved, run), None

    return jax.lax.scan(advance, run, (counts, feed.drawn))[0]


def stretch_of_a_sweep(recipes: Recipe, runs: Run, feed: Feed, counts: Array, stop: Array) -> Run:
    """Return the same for runs along a first axis. Where they share their batches, one product serves them all."""
    return jax.vmap(stretch, in_axes=(0, 0, feed.member_axes, None, None))(recipes, runs, feed, counts, stop)
