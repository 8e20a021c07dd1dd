"""Scores of predictions: weighted means over rows, and the area under the ROC curve."""

import numpy as np

from jaxlogreg.arrays import Array, in_numpy, inner, running_max, xp
from jaxlogreg.objective.likelihoods import Likelihood

HIGHER_IS_BETTER = {"log_loss": False, "accuracy": True, "brier": False, "roc_auc": True, "log_evidence": True}


def score_sums(likelihood: Likelihood, z: Array, y: Array, weight: Array) -> dict[str, Array]:
    """The weighted sums over rows. A proportion scores as the rows that it stands for."""
    loss, residual = likelihood.loss_and_residual(z, y)
    if likelihood.class_axis:
        right, brier = z.argmax(0) == y, (residual**2).sum(0)
    else:
        y = y.astype(z.dtype)
        right, brier = abs((z <= 0) - y), residual**2 + y * (1 - y)
    by_row = {"log_loss": loss, "accuracy": right.astype(z.dtype), "brier": brier}
    return {name: inner(values, weight) for name, values in by_row.items()}


def roc_auc(z: Array, positive: Array, negative: Array) -> Array:
    """The chance that a positive outranks a negative, with a tie as half. Each row has a weight as either."""
    order = xp.argsort(z)
    ranked, positive, negative = z[order], positive[order], negative[order]
    up_to = xp.cumsum(negative)
    below, rises, total = up_to - negative, ranked[1:] != ranked[:-1], up_to[-1]
    if not (in_numpy(rises) and rises.all()):  # each takes the count from the first, and the last, of its ties
        below = running_max(below * xp.concatenate([np.ones(1, bool), rises]))
        up_to = total - running_max(((total - up_to) * xp.concatenate([rises, np.ones(1, bool)]))[::-1])[::-1]
    return inner(positive, below + up_to) / (2 * positive.sum() * total)
