"""The splits of a batch's rows: folds, resamples or targets. A few at a time are made into a `Variant`."""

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


@dataclass(frozen=True)
class Splits:
    kind: Literal["rows", "cv", "resamples", "targets"] = "rows"  # the first is the rows as they are
    count: int = 1
    make: Callable[[np.ndarray], Variant] | None = None  # for consecutive indices
    row_bytes: int = 0  # in the tables that it makes, for each split
    balanced: bool = False  # class weights, which each split works out from the rows that it fits

    @property
    def are_folds(self) -> bool:
        return self.kind == "cv"

    @property
    def near_all_rows(self) -> bool:
        """Whether their fits lie near the fit to all the rows, and may start there. Those of folds may not."""
        return self.kind in ("rows", "resamples")

    def most_at_once(self, rows: Data) -> int:
        return max(1, rows.placement.budget // 4 // max(self.row_bytes * rows.shape[0], 1))

    def of(self, run: np.ndarray, rows: Data, likelihood: Likelihood) -> Data:
        """Return the rows with a member for each of some consecutive splits, each with its class weights."""
        if self.make is None:
            return rows.with_variant(Variant.of()) if rows.in_memory and rows.variant is None else rows
        own: Any = rows.with_variant(self.make(run))
        factors = rows.variant and rows.variant.factors
        if self.balanced:
            factors = balancing_factors(Totals.of(own, likelihood).class_weights.mT).mT
        return replace(own, variant=replace(own.variant, factors=factors))

    def class_factors(self, index: int, rows: Data, likelihood: Likelihood) -> np.ndarray | None:
        """Return one split's class weights, as a vector."""
        variant = (self.of(np.array([index]), rows, likelihood) if self.balanced else rows).variant
        return None if variant is None or variant.factors is None else variant.factors.ravel()


def resamples(observations: Observations, seed: int, run: np.ndarray) -> Variant:
    """Return bootstrap resamples, as row weights. No resample depends on the run that it is drawn in."""
    weight, index = observations.weights(), np.arange(len(run))
    if weight.max() <= 1 or (weight % 1).any():
        return Variant.of(index, counts=_of_rows(weight, seed, run))
    if observations.y.dtype.kind != "f" or observations.y.ndim == 2:
        return Variant.of(index, counts=_of_counts(weight, seed, run))
    drawn = _of_counts(np.r_[weight * observations.y, weight * (1 - observations.y)], seed, run)
    successes, failures = np.split(drawn, 2, axis=1)
    return Variant.of(index, counts=successes + failures, labels=successes / np.maximum(successes + failures, 1))


def resamples_of_clusters(observations: Observations, clusters: np.ndarray, seed: int, run: np.ndarray) -> Variant:
    """Each cluster that has any weight is as likely as any other."""
    weight = observations.weights()
    times = _of_rows(np.sign(np.bincount(clusters, weight)), seed, run)
    return Variant.of(np.arange(len(run)), counts=times[:, clusters.astype(np.intp)] * weight)


def _of_counts(counts: np.ndarray, seed: int, run: np.ndarray) -> np.ndarray:
    """Draw from the rows that the counts stand for."""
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
