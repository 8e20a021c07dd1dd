"""The splits of a sweep's rows: folds, resamples or targets. A few splits at a time are made into a `Variant`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from jaxlogreg.data.block import Data
from jaxlogreg.data.observations import Observations
from jaxlogreg.data.variant import Variant
from jaxlogreg.inputs.labels import balancing_factors
from jaxlogreg.objective.likelihoods import Likelihood
from jaxlogreg.objective.problem import Totals
from jaxlogreg.runtime import costs


@dataclass(frozen=True)
class Splits:
    """The different training sets that a sweep makes from its rows. Each setting is fitted to each of them."""

    kind: Literal["rows", "cv", "resamples", "targets"] = "rows"  # "rows" is one split, of all the rows
    count: int = 1
    make: Callable[[np.ndarray], Variant] | None = None  # makes the splits with some consecutive indices
    row_bytes: int = 0  # the bytes in the tables of that variant, for each row of each split
    balanced: bool = False  # whether each split balances the classes of its own training rows

    @property
    def are_folds(self) -> bool:
        return self.kind == "cv"

    @property
    def may_start_from_all_rows(self) -> bool:
        """Whether the splits may start from a fit to all the rows.

        A fold may not, since that fit has seen the fold's held-out rows. Each target has different labels altogether.
        """
        return self.kind in ("rows", "resamples")

    def most_at_once(self, rows: Data) -> int:
        """Return how many splits can have their tables in a quarter of the memory budget."""
        return max(1, rows.budget() // 4 // max(self.row_bytes * rows.shape[0], 1))

    def of(self, indices: np.ndarray, rows: Data, likelihood: Likelihood) -> Data:
        """Return the rows with a member for each split in `indices`, which are consecutive, and their class weights."""
        if self.make is None:
            return rows.with_variant(Variant.of()) if rows.in_memory and rows.variant is None else rows
        split_rows: Any = rows.with_variant(self.make(indices))
        factors = None if rows.variant is None else rows.variant.factors
        if self.balanced:
            factors = balancing_factors(Totals.of(split_rows, likelihood).class_weights.mT).mT
        return replace(split_rows, variant=replace(split_rows.variant, factors=factors))

    def class_factors(self, index: int, rows: Data, likelihood: Likelihood) -> np.ndarray | None:
        """Return one split's class weights as a vector, or None if it has none."""
        variant = (self.of(np.array([index]), rows, likelihood) if self.balanced else rows).variant
        return None if variant is None or variant.factors is None else variant.factors.ravel()


def resamples(observations: Observations, seed: int, indices: np.ndarray) -> Variant:
    """Return the bootstrap resamples with some consecutive `indices`, as row weights.

    Whole-number weights count copies of a row, and those copies are resampled. A resample depends only on the seed and
    on its index, and not on which other resamples are drawn with it.
    """
    weight = observations.weights()
    y = observations.y
    members = np.arange(len(indices))
    weights_are_counts = weight.max() > 1 and not (weight % 1).any()
    if not weights_are_counts:
        return Variant.of(members, counts=_resample_rows(weight, seed, indices))
    labels_are_proportions = y.dtype.kind == "f" and y.ndim == 1
    if not labels_are_proportions:
        return Variant.of(members, counts=_resample_counts(weight, seed, indices))

    # A proportion stands for some successes and some failures, which are resampled as separate rows.
    drawn = _resample_counts(np.concatenate([weight * y, weight * (1 - y)]), seed, indices)
    successes, failures = np.split(drawn, 2, axis=1)
    trials = successes + failures
    return Variant.of(members, counts=trials, labels=successes / np.maximum(trials, 1))


def resamples_of_clusters(observations: Observations, clusters: np.ndarray, seed: int, indices: np.ndarray) -> Variant:
    """Return resamples of whole clusters, as row weights. All the clusters that have any weight are equally likely."""
    weight = observations.weights()
    has_weight = np.sign(np.bincount(clusters, weight))
    times_drawn = _resample_rows(has_weight, seed, indices)
    return Variant.of(np.arange(len(indices)), counts=times_drawn[:, clusters.astype(np.intp)] * weight)


def _resample_counts(counts: np.ndarray, seed: int, indices: np.ndarray) -> np.ndarray:
    """Return (resamples, N) new counts, drawn with replacement from all the copies that `counts` stand for."""
    total = counts.sum()
    generators = [np.random.default_rng([seed, index]) for index in indices]
    return np.stack([generator.multinomial(round(total), counts / total) for generator in generators])


def _resample_rows(weight: np.ndarray, seed: int, indices: np.ndarray) -> np.ndarray:
    """Return (resamples, N) weights: each row's weight times how often it is drawn.

    All the rows that have any weight are equally likely.
    """
    present = np.flatnonzero(weight)
    n_present = len(present)
    # All the resamples read one sequence of random numbers, so the numbers of the earlier resamples are skipped.
    generator = np.random.Generator(np.random.PCG64(seed).advance(int(indices[0]) * n_present))
    counts = np.empty((len(indices), n_present), np.int16)
    at_once = max(1, costs.RESAMPLED_ROWS_AT_ONCE // n_present)
    for start in range(0, len(indices), at_once):
        part = counts[start : start + at_once]
        drawn = (generator.random(part.shape) * n_present).astype(int)
        drawn += n_present * np.arange(len(part))[:, None]  # so that one `bincount` counts each resample separately
        part[:] = np.bincount(drawn.ravel(), minlength=part.size).reshape(part.shape)
    if (weight == 1).all():
        return counts
    weights = np.zeros((len(indices), len(weight)))
    weights[:, present] = counts * weight[present]
    return weights
