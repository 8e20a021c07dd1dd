"""Scoring many fits on one set of rows."""

import jax
import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.sampling import Choice
from jaxlogreg.inference.scores import roc_auc, score_sums
from jaxlogreg.objective.likelihoods import Likelihood
from jaxlogreg.objective.params import shift_origin
from jaxlogreg.threads import cpu_cores, map_in_threads

_CELLS_IN_CHUNK = 1 << 20
_LOG_ODDS_HELD = 1 << 25  # the ROC curve needs all of a fit's at once


def score_fits(
    rows: Rows, likelihood: Likelihood, thetas: np.ndarray, indices: np.ndarray, most_rows: int
) -> dict[str, np.ndarray]:
    """Each score, for each of `thetas`, on the rows at `indices`. All folds share `most_rows`, to compile once."""
    together = max(1, min(len(thetas), _LOG_ODDS_HELD // max(most_rows, thetas[0].size)))
    width = rows.shape[1] if rows.is_dense else getattr(rows.X, "longest_row", 1)  # to which sparse rows are padded
    size = min(most_rows, max(256, _CELLS_IN_CHUNK // max(together * rows.outputs, width)))
    weight = np.ones(len(indices)) if rows.weight is None else np.asarray(rows.weight, float)[indices]
    y, binary = np.asarray(rows.y)[indices], not likelihood.class_axis
    thetas = shift_origin(thetas, np.asarray(rows.centre, float)).astype(rows.dtype)
    scores: dict[str, list[Array]] = {}
    for first in range(0, len(thetas), together):
        group, parts = jax.device_put(thetas[first : first + together]), []
        for start in range(0, len(indices), size):
            chunk = indices[start : start + size].astype(np.int32)
            parts.append(
                _score(rows.take(Choice(np.resize(chunk, size), np.arange(size) < len(chunk))), likelihood, group)
            )
        for name in parts[0][0]:
            with np.errstate(invalid="ignore"):  # rows of no weight have no score
                scores.setdefault(name, []).extend(
                    np.sum([sums[name] for sums, _ in parts], axis=0, dtype=float) / weight.sum()
                )
        if binary:
            log_odds = np.concatenate([z for _, z in parts], axis=1)[:, : len(indices)]
            positive, negative = weight * y, weight * (1 - y)
            areas = map_in_threads(lambda z: roc_auc(z, positive, negative), list(log_odds), cpu_cores())  # noqa: B023
            scores.setdefault("roc_auc", []).extend(areas)
    return {name: np.array(values) for name, values in scores.items()}


@jax.jit
def _score(rows: Rows, likelihood: Likelihood, thetas: Array) -> tuple[dict[str, Array], Array | None]:
    block = rows.whole()
    z = block.log_odds(thetas)
    return jax.vmap(lambda z: score_sums(likelihood, z, block.y, block.weight))(z), None if likelihood.class_axis else z
