"""Scores of predictions: weighted means over rows, and the area under the ROC curve."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, inner
from jaxlogreg.objective.likelihoods import Likelihood

HIGHER_IS_BETTER = {"log_loss": False, "accuracy": True, "brier": False, "roc_auc": True, "log_evidence": True}


def score_sums(likelihood: Likelihood, z: Array, y: Array, weight: Array) -> dict[str, Array]:
    """The weighted sums over rows. A proportion scores as the rows that it stands for."""
    residual = likelihood.residual(z, y)
    if likelihood.class_axis:
        right, brier = z.argmax(0) == y, (residual**2).sum(0)
    else:
        right, brier = jnp.where(z > 0, y, 1 - y), residual**2 + y * (1 - y)
    by_row = {"log_loss": likelihood.loss(z, y), "accuracy": right.astype(z.dtype), "brier": brier}
    return dict(jax.tree.map(lambda values: inner(values, weight), by_row))


def roc_auc(z: np.ndarray, positive: np.ndarray, negative: np.ndarray) -> float:
    """The chance that a positive outranks a negative, with a tie as half. Each row has a weight as either."""
    order = np.argsort(z)
    ranked, positive, negative = z[order], positive[order], negative[order]
    if not (rises := ranked[1:] != ranked[:-1]).all():
        ties = np.flatnonzero(np.r_[True, rises])
        positive, negative = np.add.reduceat(positive, ties), np.add.reduceat(negative, ties)
    pairs = positive.sum() * negative.sum()
    return float((positive * (np.cumsum(negative) - negative / 2)).sum() / pairs) if pairs else np.nan
