"""Scores of how well log odds rank the rows of two classes. A proportion scores as the rows that it stands for."""

from collections.abc import Callable

import numpy as np

from jaxlogreg.arrays import Array, in_jax, running_max, xp


def roc_auc(logits: Array, y: Array, weight: Array) -> Array:
    """Return the chance that a positive outranks a negative, with a tie as half."""
    return roc_auc_given(y, weight)(logits) if not in_jax(logits) else _weighted_area(logits, *_as_either(y, weight))


def roc_auc_given(y: Array, weight: Array) -> Callable[[Array], Array]:
    """Return `roc_auc` as a function of NumPy logits alone."""
    sides = _as_either(y, weight)
    if not in_jax(sides):
        places = [np.flatnonzero(side != 0) for side in sides]
        if all(len(at) and np.ptp(side[at]) == 0 for at, side in zip(places, sides, strict=True)):
            return lambda z: _plain_area(*(np.sort(z[at]) for at in places))  # values sort far faster than indices
    return lambda z: _weighted_area(z, *sides)


def average_precision(logits: Array, y: Array, weight: Array) -> Array:
    """Return the mean, over positives, of the precision among the rows that rank as high or higher."""
    order = xp.argsort(-logits)
    ranked, (positive, negative) = -logits[order], (side[order] for side in _as_either(y, weight))
    last_tie = xp.searchsorted(ranked, ranked, side="right") - 1
    hits, tried = xp.cumsum(positive)[last_tie], xp.cumsum(positive + negative)[last_tie]
    return (positive * hits / xp.where(tried > 0, tried, 1)).sum() / positive.sum()


def _as_either(y: Array, weight: Array) -> tuple[Array, Array]:
    """Return each row's weight as a positive, and as a negative."""
    weight = weight if in_jax(weight) else weight.astype(float)
    return weight * y, weight * (1 - y)


def _plain_area(positives: np.ndarray, negatives: np.ndarray) -> Array:
    outranked = sum(int(np.searchsorted(negatives, positives, side).sum()) for side in ("left", "right"))
    return outranked / (2 * len(positives) * len(negatives))


def _weighted_area(z: Array, positive: Array, negative: Array) -> Array:
    order = xp.argsort(z)
    ranked, positive, negative = z[order], positive[order], negative[order]
    up_to = xp.cumsum(negative)
    below, rises, total = up_to - negative, ranked[1:] != ranked[:-1], up_to[-1]
    below = running_max(below * xp.concatenate([np.ones(1, bool), rises]))  # of the first of each row's ties,
    above = running_max(((total - up_to) * xp.concatenate([rises, np.ones(1, bool)]))[::-1])[::-1]  # and the last
    return (positive * (below + total - above)).sum() / (2 * positive.sum() * total)
