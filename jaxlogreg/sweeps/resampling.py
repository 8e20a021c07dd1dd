"""Bootstrap resamples, as row weights. No resample depends on the run that it is drawn in."""

import numpy as np

from jaxlogreg.data.observations import Observations
from jaxlogreg.data.variant import Variant


def resamples(observations: Observations, seed: int, run: np.ndarray) -> Variant:
    weight, index = observations.weights(), np.arange(len(run), dtype=np.int32)
    if weight.max() <= 1 or (weight % 1).any():
        return Variant(index, counts=_of_rows(weight, seed, run))
    if observations.y.dtype.kind != "f" or observations.y.ndim == 2:
        return Variant(index, counts=_of_counts(weight, seed, run))
    drawn = _of_counts(np.r_[weight * observations.y, weight * (1 - observations.y)], seed, run)
    successes, failures = np.split(drawn, 2, axis=1)
    return Variant(index, counts=successes + failures, labels=successes / np.maximum(successes + failures, 1))


def resamples_of_clusters(observations: Observations, clusters: np.ndarray, seed: int, run: np.ndarray) -> Variant:
    """Each cluster that has any weight is as likely as any other."""
    weight = observations.weights()
    times = _of_rows(np.sign(np.bincount(clusters, weight)), seed, run)
    return Variant(np.arange(len(run), dtype=np.int32), counts=times[:, clusters.astype(np.intp)] * weight)


def _of_counts(counts: np.ndarray, seed: int, run: np.ndarray) -> np.ndarray:
    """Drawn from the rows that the counts stand for."""
    total = counts.sum()
    return np.stack([np.random.default_rng([seed, i]).multinomial(round(total), counts / total) for i in run])


def _of_rows(weight: np.ndarray, seed: int, run: np.ndarray) -> np.ndarray:
    """Each row is as likely as any other, and keeps its weight."""
    present = np.flatnonzero(weight)
    generator = np.random.Generator(np.random.PCG64(seed).advance(int(run[0]) * len(present)))
    counts, at_once = np.empty((len(run), len(present)), np.int16), max(1, (1 << 15) // len(present))
    for start in range(0, len(run), at_once):
        part = counts[start : start + at_once]
        drawn = (generator.random(part.shape) * len(present)).astype(int)
        drawn += len(present) * np.arange(len(part))[:, None]
        part[:] = np.bincount(drawn.ravel(), minlength=part.size).reshape(part.shape)
    if (weight == 1).all():
        return counts
    weights = np.zeros((len(run), len(weight)))
    weights[:, present] = counts * weight[present]
    return weights
