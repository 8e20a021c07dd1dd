"""The variants of a batch's rows, made for a run of them at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import jax
import numpy as np

from jaxlogreg.arrays import xp
from jaxlogreg.batched import Batched, batch_of, by_member
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.variant import Variant
from jaxlogreg.inputs.labels import balancing_factors
from jaxlogreg.objective.likelihoods import Likelihood
from jaxlogreg.solvers.problem import Totals, totals_of
from jaxlogreg.solvers.task import Task

T = TypeVar("T")


@dataclass(frozen=True)
class Variants:
    count: int = 1
    make: Callable[[np.ndarray], Variant] | None = None  # for consecutive indices; None is the rows as they are
    row_bytes: int = 0  # in the tables that it makes, for each variant
    balanced: bool = False  # class weights, which each variant works out from the rows that it fits

    def most_at_once(self, rows: Rows) -> int:
        return max(1, rows.placement.budget // 4 // max(self.row_bytes * rows.shape[0], 1))

    def placed(self, run: np.ndarray, task: Task) -> tuple[Variant | None, Totals]:
        """Where the task's rows are, with their class weights. See `Path`."""
        rows, likelihood = task.problem.data, task.problem.likelihood
        assert isinstance(rows, Rows)
        if self.make is None:
            return None, Totals(*(np.asarray(part)[None] for part in task.totals))
        variants = self._weighted(run, rows, likelihood)
        return variants, _totals(rows, likelihood, variants)

    def class_factors(self, index: int, rows: Rows, likelihood: Likelihood) -> np.ndarray | None:
        if self.balanced and self.make:
            return np.asarray(self._weighted(np.array([index]), rows, likelihood).factors)[0]
        return rows.variant.factors if rows.variant else None

    def _weighted(self, run: np.ndarray, rows: Rows, likelihood: Likelihood) -> Variant:
        assert self.make is not None
        variants = self.make(run).sent(rows.placement, rows.shape[0])
        if self.balanced:
            return replace(variants, factors=balancing_factors(_totals(rows, likelihood, variants).class_weights))
        return replace(variants, factors=xp.tile(rows.variant.factors, (len(run), 1))) if rows.variant else variants


def of_each_variant(function: Callable[[Rows], T], rows: Rows, variants: Variant) -> T:
    """Each part of what it returns has a row for each."""
    with batch_of(len(variants.index)):
        index, factors = jax.tree.map(Batched, (variants.index, variants.factors))
        return jax.tree.map(by_member, function(replace(rows, variant=replace(variants, index=index, factors=factors))))


def _totals(rows: Rows, likelihood: Likelihood, variants: Variant) -> Totals:
    return of_each_variant(lambda own: totals_of(own, likelihood), replace(rows, centre=None), variants)
