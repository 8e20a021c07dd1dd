"""Scoring many fits on one set of rows, where the rows are."""

from dataclasses import replace

import jax
import numpy as np

from jaxlogreg.arrays import Array, in_jax, xp
from jaxlogreg.batched import Batched, batch_of
from jaxlogreg.data.block import Block
from jaxlogreg.data.rows import Rows
from jaxlogreg.inference.scores import roc_auc, score_sums
from jaxlogreg.objective.likelihoods import Likelihood
from jaxlogreg.programs import fetch
from jaxlogreg.threads import cpu_cores, map_in_threads

_BYTES_TO_RANK = 32  # a log odds, its place in the order, and the weights beside it


def score_fits(rows: Rows, likelihood: Likelihood, thetas: np.ndarray) -> dict[str, np.ndarray]:
    """Each score, for each of `thetas`. Rows of no weight have none."""
    if likelihood.class_axis:  # whose log odds are too many to hold, and need not be ranked
        with batch_of(len(thetas)):
            sums, weight = rows.total(_sums, likelihood, Batched(thetas))
            return {name: (total / weight).values for name, total in sums.items()}
    together = min(len(thetas), max(1, rows.placement.budget // (_BYTES_TO_RANK * rows.shape[0])))
    if rows.placement.on_host:  # a bare matrix product gains nothing from compiling
        rows = replace(rows, placement=replace(rows.placement, device=None))
    else:  # each size compiles
        together = 1 << (together.bit_length() - 1)
    groups = np.resize(thetas, (-(-len(thetas) // together), together, thetas.shape[-1]))
    found = fetch([rows.compute(_of_two_classes, likelihood, rows.per_row(_by_row, group)) for group in groups])
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(thetas)], *found)


def _sums(block: Block, likelihood: Likelihood, theta: Array) -> tuple[dict[str, Array], Array]:
    return score_sums(likelihood, block.log_odds(theta), block.y, block.weight), block.weight.sum()


def _by_row(block: Block, thetas: Array) -> Array:
    return xp.concatenate([xp.stack([block.y.astype(block.weight.dtype), block.weight]), block.log_odds(thetas)])


def _of_two_classes(likelihood: Likelihood, by_row: Array) -> dict[str, Array]:
    y, weight, log_odds = by_row[0], by_row[1], by_row[2:]
    area, shares = roc_auc(weight * y, weight * (1 - y)), weight / weight.sum()

    def scores(z: Array) -> dict[str, Array]:
        return score_sums(likelihood, z, y, shares) | {"roc_auc": area(z)}

    if in_jax(by_row):
        return jax.vmap(scores)(log_odds)
    found = map_in_threads(scores, list(log_odds), cpu_cores() if len(y) > 10_000 else 1)
    return jax.tree.map(lambda *parts: np.array(parts), *found)
