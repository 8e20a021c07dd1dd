"""Scoring a fit, or all the members of a batch, on rows that stay where they are."""

import functools
from dataclasses import replace

import jax
import numpy as np

from jaxlogreg.arrays import Array, in_dtype, in_numpy, is_traced, pytree, static, xp
from jaxlogreg.batched import each_member
from jaxlogreg.data.block import Block, Data
from jaxlogreg.data.rows import Rows
from jaxlogreg.programs import fetch, in_xla
from jaxlogreg.scores.registry import Score
from jaxlogreg.threads import cpu_cores, map_in_threads


@pytree
class Scores:
    each: tuple[Score, ...] = static()

    @property
    def names(self) -> list[str]:
        return [score.name for score in self.each]

    @property
    def additive(self) -> bool:
        return all(score.additive for score in self.each)

    @property
    def any_users(self) -> bool:
        return any(score.users for score in self.each)

    def on(self, rows: Data, theta: Array) -> Array:
        """A vector of them. Rows of no weight do not count."""
        if self.additive:  # so the log odds need not be held
            return xp.stack([_mean_ratio(*sums) for sums in rows.total(_of_block, self, theta)])
        if not isinstance(rows, Rows):
            name = next(score.name for score in self.each if not score.additive)
            raise ValueError(f"{name} needs all the held-out rows on one device: leave out mesh, and do not shard X")
        if on_host := rows.placement.on_host:  # a bare matrix product gains nothing from compiling
            rows = replace(rows, placement=replace(rows.placement, device=None))
        arrays = rows.per_row(_log_odds, theta), *rows.compute(Rows.labels, in_dtype(rows, rows.dtype))
        if is_traced(arrays):
            return _of_all_rows(self, *arrays)
        if on_host or self.any_users:
            scores, labels = self, arrays[1:]
            if on_host and in_numpy(*labels):
                scores = Scores(tuple(score.for_many_fits(*labels) for score in self.each))
            workers = 1 if self.any_users or rows.shape[0] <= 10_000 else cpu_cores()
            over = functools.partial(map_in_threads, workers=workers)
            return fetch(each_member(functools.partial(_of_all_rows, scores), *arrays, over=over))
        return fetch(in_xla(_of_all_rows, (), self, *arrays))


@pytree
class HeldOut:
    rows: Data
    scores: Scores  # the first is the log loss


def _of_block(block: Block, scores: Scores, theta: Array) -> list[tuple[Array, Array]]:
    logits = block.log_odds(theta).T
    return [score.function(logits, block.y, block.weight) for score in scores.each]


def _log_odds(block: Block, theta: Array) -> Array:
    return block.log_odds(theta)


def _of_all_rows(scores: Scores, z: Array, y: Array, weight: Array) -> Array:
    return xp.stack([_one(score, z.T, y, weight) for score in scores.each])


def _one(score: Score, logits: Array, y: Array, weight: Array) -> Array:
    if not score.users:
        value = score.function(logits, y, weight)
        return _mean_ratio(*value) if score.additive else value
    try:
        value = score.function(logits, y if y.dtype.kind == "f" else y.astype(np.int32), weight)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise ValueError(
            f"the score {score.name!r} is computed in a compiled run, so write it in jax.numpy, as for jit"
        ) from error
    if value is None or np.ndim(value):
        raise ValueError(
            f"the score {score.name!r} must return one number, but returned {type(value).__name__} {np.shape(value)}"
        )
    return xp.asarray(value)


def _mean_ratio(totals: Array, weights: Array) -> Array:
    if not weights.ndim:
        return totals / weights
    return (totals / xp.where(weights > 0, weights, np.inf)).sum() / (weights > 0).sum()
