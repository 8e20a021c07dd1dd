"""The compiled program of a group of runs: a few stretches, with the parameters kept after each for a look."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlogreg.arrays import Array
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.sharded import Sharded
from jaxlogreg.training.batches import Drawn, Feed, Sampling, row_numbers, with_entries
from jaxlogreg.training.recipe import Recipe, Run
from jaxlogreg.training.step import stretch_of_a_sweep


class Schedule(NamedTuple):
    """The steps of one call."""

    counts: Array  # (looks, steps): each stretch's step numbers,
    stops: Array  # (looks,): and the first of them that it does not take
    seeds: Array  # one, or (M, 1, 1)
    drawn: Drawn | None = None  # the batches, where the host has drawn them

    def rows(self, sampling: Sampling, n_rows: int) -> Array:
        """Return the row numbers of all the steps: (looks, steps, size), or (looks, M, steps, size)."""
        return row_numbers(sampling, n_rows, self.seeds, self.counts[:, None] if self.seeds.ndim else self.counts)


class Moved(NamedTuple):
    runs: Run
    thetas: Array  # (looks, M, K, P)
    penalties: Array  # (looks, M); NaN where a theta is not finite


def advance(
    sampling: Sampling, data: Rows | Sharded, recipes: Recipe, runs: Run, schedule: Schedule, fresh: Recipe
) -> Moved:
    """Return the runs after the steps of the `schedule`. At step 0 they have only parameters, and are started here.

    `fresh` are the recipes that start them, which differ from `recipes` only for lazy updates.
    """
    started = jax.vmap(Recipe.start)(fresh, runs.params)
    runs = jax.tree.map(functools.partial(jnp.where, schedule.counts[0, 0] == 0), started, runs)
    if isinstance(data, Sharded):
        return data.on_each(functools.partial(_on_one_device, sampling), recipes, runs, schedule)
    return _on_one_device(sampling, data, recipes, runs, schedule)


def _on_one_device(sampling: Sampling, rows: Rows, recipes: Recipe, runs: Run, schedule: Schedule) -> Moved:
    drawn = schedule.drawn
    if drawn is None:
        drawn = with_entries(sampling, rows.X, schedule.rows(sampling, len(rows.y))) if sampling.size else Drawn()

    def to_the_next_look(runs: Run, given: tuple[Array, Array, Drawn]) -> tuple[Run, tuple[Array, Array]]:
        counts, stop, drawn = given
        feed = Feed(rows, drawn, sampling, n_features=runs.params.coef.shape[1])
        runs = stretch_of_a_sweep(recipes, runs, feed, counts, stop)
        thetas = jax.vmap(Recipe.theta_of)(recipes, runs)
        return runs, (thetas, jax.vmap(Recipe.penalty_at)(recipes, thetas))

    runs, kept = jax.lax.scan(to_the_next_look, runs, (schedule.counts, schedule.stops, drawn))
    return Moved(runs, *kept)
