"""Scoring many fits at once, on rows that stay where they are."""

import functools
from dataclasses import replace

import jax
import numpy as np

from jaxlogreg.arrays import Array, in_dtype, in_jax, is_traced, pytree, static, xp
from jaxlogreg.data.block import Block, Data, rows_first
from jaxlogreg.data.rows import Rows, as_rows
from jaxlogreg.data.sharded import Sharded
from jaxlogreg.members import count_members, each_member, for_each_member, total
from jaxlogreg.runtime import costs
from jaxlogreg.runtime.programs import fetch, in_xla
from jaxlogreg.runtime.threads import cpu_cores
from jaxlogreg.scores.registry import Score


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
        """Return each member's scores, (M, 1, scores). Rows of no weight do not count."""
        if self.additive:  # so the log odds need not be held
            return xp.concatenate([_mean_ratio(*sums) for sums in rows.total(_of_block, self, theta)], axis=-1)
        if isinstance(rows, Sharded):  # the log odds are gathered, and X stays where it is
            z, y, weight = rows.per_row(_log_odds_and_labels, theta)
            real = np.flatnonzero(weight.any((0, 1)))
            return self.of_log_odds(z[..., real], y[..., real], weight[..., real])
        rows = as_rows(rows)
        if is_traced(rows, theta) or (rows.placement.accelerated and not self.any_users):
            return fetch(in_xla(_compiled_whole, (), self, *in_dtype((rows, theta), rows.dtype)))
        if rows.placement.on_host:  # a bare matrix product gains nothing from compiling
            rows = replace(rows, placement=replace(rows.placement, device=None))
        arrays = rows.per_row(Block.log_odds, theta), *rows.compute(Rows.labels, in_dtype(rows, rows.dtype))
        return self.of_log_odds(*arrays)

    def of_log_odds(self, *arrays: Array) -> Array:
        """Return the same from (z, y, weight), as a block of all the rows would hold them."""
        scores = self
        if not self.any_users:  # on a CPU, NumPy sorts many times faster than XLA
            arrays = jax.device_get(arrays)
        if not in_jax(arrays) and count_members(arrays[1:]) == 1:
            scores = Scores(tuple(score.for_many_fits(*map(rows_first, arrays[1:])) for score in self.each))
        threads = 1 if self.any_users or arrays[0].shape[-1] <= costs.RANKED_ROWS_WORTH_A_THREAD else cpu_cores()
        return fetch(_of_all_rows(scores, *arrays, threads=threads))


@pytree
class HeldOut:
    rows: Data
    scores: Scores  # the first is the log loss


def _of_block(block: Block, scores: Scores, theta: Array) -> list[tuple[Array, Array]]:
    z = block.log_odds(theta)
    return [score.function(z, block.y, block.weight) for score in scores.each]


def _log_odds_and_labels(block: Block, theta: Array) -> tuple[Array, Array, Array]:
    return block.log_odds(theta), block.y, block.weight


def _compiled_whole(scores: Scores, rows: Rows, theta: Array) -> Array:
    return _of_all_rows(scores, rows.per_row(Block.log_odds, theta), *rows.labels())


def _of_all_rows(scores: Scores, z: Array, y: Array, weight: Array, *, threads: int = 1) -> Array:
    """Return each member's scores from all its logits, (M, 1, scores)."""
    if threads > 1:
        return each_member(functools.partial(_of_all_rows, scores), z, y, weight, threads=threads)
    values = [
        _mean_ratio(*score.function(z, y, weight))
        if score.additive
        else each_member(functools.partial(_of_one_member, score), z, y, weight)
        for score in scores.each
    ]
    return xp.concatenate([for_each_member(value, count_members(z, y, weight)) for value in values], axis=-1)


def _of_one_member(score: Score, *arrays: Array) -> Array:
    """Return a score that is not additive, (1, 1, 1)."""
    return xp.reshape(_as_users_hold_them(score, *map(rows_first, arrays)), (1, 1, 1))


def _as_users_hold_them(score: Score, logits: Array, y: Array, weight: Array) -> Array:
    if not score.users:
        return score.function(logits, y, weight)
    try:
        value = score.function(logits.copy(), y.copy() if y.dtype.kind == "f" else y.astype(np.int32), weight.copy())
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise ValueError(
            f"the score {score.name!r} is computed in a compiled run, so write it in jax.numpy, as for jit"
        ) from error
    if value is None or np.ndim(value):
        raise ValueError(
            f"the score {score.name!r} must return one number, but returned {type(value).__name__} {np.shape(value)}"
        )
    return xp.asarray(value)


def _mean_ratio(totals: Array, weights: Array, counted: Array | None = None) -> Array:
    """Return the mean of totals / weights over the classes that have weight. One that is only `counted` scores 0."""
    if weights.shape[1] == 1 and counted is None:
        return totals / weights
    return total(totals / xp.where(weights > 0, weights, np.inf)) / total((weights if counted is None else counted) > 0)
