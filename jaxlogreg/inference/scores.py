"""Scores of predictions: weighted means over rows, and the area under the ROC curve."""

from collections.abc import Callable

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


def roc_auc(positive: Array, negative: Array) -> Callable[[Array], Array]:
    """z -> the chance that a positive outranks a negative, with a tie as half. Each row has a weight as either."""
    if not in_numpy(positive, negative):
        return lambda z: _weighted_area(z, positive, negative)
    places = [np.flatnonzero(weights) for weights in (positive, negative)]
    if all(len(at) and np.ptp(weights[at]) == 0 for at, weights in zip(places, (positive, negative), strict=True)):
        return lambda z: _plain_area(*(np.sort(z[at]) for at in places))  # values sort far faster than indices
    return lambda z: _weighted_area(z, positive.astype(float), negative.astype(float))


def _plain_area(positives: np.ndarray, negatives: np.ndarray) -> float:
    outranked = sum(int(np.searchsorted(negatives, positives, side).sum()) for side in ("left", "right"))
    return outranked / (2 * len(positives) * len(negatives))


def _weighted_area(z: Array, positive: Array, negative: Array) -> Array:
    order = xp.argsort(z)
    ranked, positive, negative = z[order], positive[order], negative[order]
    up_to = xp.cumsum(negative)
    below, rises, total = up_to - negative, ranked[1:] != ranked[:-1], up_to[-1]
    below = running_max(below * xp.concatenate([np.ones(1, bool), rises]))  # of the first of each row's ties,
    up_to = (
        total - running_max(((total - up_to) * xp.concatenate([rises, np.ones(1, bool)]))[::-1])[::-1]
    )  # and the last
    return inner(positive, below + up_to) / (2 * positive.sum() * total)
