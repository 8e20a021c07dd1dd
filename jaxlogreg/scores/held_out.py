"""Scoring a fit, or all the members of a batch, on rows that stay where they are."""

import functools
from dataclasses import replace

import numpy as np

from jaxlogreg.arrays import Array, in_dtype, is_traced, pytree, static, xp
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

    def on(self, rows: Data, theta: Array) -> Array:
        """A vector of them. Rows of no weight do not count."""
        if self.additive:  # so the log odds need not be held
            return xp.stack([_mean_ratio(*sums) for sums in rows.total(_of_block, self, theta)])
        assert isinstance(rows, Rows)
        if on_host := rows.placement.on_host:  # a bare matrix product gains nothing from compiling
            rows = replace(rows, placement=replace(rows.placement, device=None))
        arrays = rows.per_row(_log_odds, theta), *rows.compute(Rows.labels, in_dtype(rows, rows.dtype))
        if on_host:
            over = functools.partial(map_in_threads, workers=cpu_cores() if rows.shape[0] > 10_000 else 1)
            return each_member(_of_all_rows, self, *arrays, over=over)
        found = in_xla(_of_all_rows, (), self, *arrays)
        return found if is_traced(found) else fetch(found)


def _of_block(block: Block, scores: Scores, theta: Array) -> list[tuple[Array, Array]]:
    logits = block.log_odds(theta).T
    return [score.function(logits, block.y, block.weight) for score in scores.each]


def _log_odds(block: Block, theta: Array) -> Array:
    return block.log_odds(theta)


def _of_all_rows(scores: Scores, z: Array, y: Array, weight: Array) -> Array:
    found = [(score, score.function(z.T, y, weight)) for score in scores.each]
    return xp.stack([_mean_ratio(*value) if score.additive else value for score, value in found])


def _mean_ratio(totals: Array, weights: Array) -> Array:
    if not weights.ndim:
        return totals / weights
    return (totals / xp.where(weights > 0, weights, np.inf)).sum() / (weights > 0).sum()
