"""Scoring many fits on one set of rows, where the rows are."""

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
    with batch_of(len(thetas)):
        sums, weight = rows.total(_sums, likelihood, Batched(thetas))
        scores = {name: (sums[name] / weight).values for name in ("log_loss", "accuracy", "brier")}
    if likelihood.class_axis:
        return scores
    together = min(len(thetas), max(1, rows.placement.budget // (_BYTES_TO_RANK * rows.shape[0])))
    if not rows.placement.on_host:  # each size compiles
        together = 1 << (together.bit_length() - 1)
    groups = np.resize(thetas, (-(-len(thetas) // together), together, thetas.shape[-1]))
    areas = [rows.compute(_areas, rows.per_row(_weights_and_log_odds, group)) for group in groups]
    return scores | {"roc_auc": np.concatenate(fetch(areas))[: len(thetas)]}


def _sums(block: Block, likelihood: Likelihood, theta: Array) -> tuple[dict[str, Array], Array]:
    return score_sums(likelihood, block.log_odds(theta), block.y, block.weight), block.weight.sum()


def _weights_and_log_odds(block: Block, thetas: Array) -> Array:
    y = block.y.astype(block.weight.dtype)
    return xp.concatenate([block.weight * xp.stack([y, 1 - y]), block.log_odds(thetas)])


def _areas(by_row: Array) -> Array:
    if in_jax(by_row):
        return jax.vmap(roc_auc, (0, None, None))(by_row[2:], *by_row[:2])
    weights, workers = by_row[:2].astype(float), cpu_cores() if by_row.shape[1] > 10_000 else 1
    return np.array(map_in_threads(lambda z: roc_auc(z, *weights), list(by_row[2:]), workers))
