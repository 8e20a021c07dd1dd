"""Choosing rows whose weighted sums estimate the sums over all rows."""

from typing import NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, xp


class Choice(NamedTuple):
    indices: Array
    factor: Array  # for each chosen row's weight: 1 / the chance of choosing it


def choose_evenly(n_rows: int, size: int) -> Choice:
    """One row from each of `size` equal runs, at a random place, so that periodic data cannot alias."""
    places = (np.arange(size) + np.random.default_rng(0).random(size)) * (n_rows / size)
    return Choice(np.minimum(places.astype(np.int32), n_rows - 1), np.full(size, n_rows / size, np.float32))


def choose_by_importance(importance: Array, size: int, floor: float = 0.5) -> Choice:
    """Systematic sampling: a row is chosen with probability min(1, size * its share of the importance).

    Each row gains `floor` times the mean, which bounds the factor of one whose importance is underestimated.
    """
    importance = importance + floor * importance.mean() * (importance > 0)
    cumulative = xp.cumsum(importance, dtype=np.float64 if isinstance(importance, np.ndarray) else None)
    spacing = cumulative[-1] / size
    marks = (np.arange(size, dtype=np.float32) + 0.5) * spacing
    indices = xp.minimum(xp.searchsorted(cumulative, marks), len(importance) - 1).astype(np.int32)
    chosen = importance[indices]
    counted = xp.concatenate([np.ones(1, bool), indices[1:] != indices[:-1]]) & (chosen > 0)  # a repeat counts once
    return Choice(indices, xp.where(counted, xp.maximum(1, spacing / xp.where(counted, chosen, 1)), 0))
