"""The members of a batch, and a stage of them solved together.

A member is a setting and a variant. A setting is a penalty and a solver. A variant is a fold, a resample or a
target: other weights or labels for the same X.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlogreg.arrays import Array, xp
from jaxlogreg.batched import Batched, is_batched, shared_if_equal
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.variant import Variant
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.solvers.history import curves
from jaxlogreg.solvers.options import Options
from jaxlogreg.solvers.problem import Totals
from jaxlogreg.solvers.request import Request
from jaxlogreg.solvers.run import run_from
from jaxlogreg.solvers.start import Lead, sample_and_sums, start_at
from jaxlogreg.solvers.state import Run, Start
from jaxlogreg.solvers.task import Task
from jaxlogreg.solvers.working_set import minimise_in_working_sets, suits_working_sets


class Setting(NamedTuple):
    penalty: Penalty
    options: Request


class Members(NamedTuple):
    """Each field has the leading axes (settings, variants)."""

    theta: Array
    status: Array
    steps: Array
    objective: Array
    history: Array  # see `History`
    best_step: Array
    weight: Array  # of the rows in the objective
    collinear: Array
    log_evidence: Array
    lacking: Array  # (K,): the classes that the rows lack, where that leaves no optimum

    def curves(self, names: list[str]) -> tuple[np.ndarray, dict[str, np.ndarray] | None]:
        """(history, validation history), as far as the longest."""
        kept = self.history[..., :-1, :]
        return curves(kept[..., : (~np.isnan(kept[..., 0])).sum(-1).max(), :], names)


class Pool(NamedTuple):
    """All the rows, as no variant has changed them."""

    variant: Variant
    totals: Totals


def solve_together(task: Task, options: Options, pool: Pool, lead: Lead) -> Run:
    def start(task: Task, lead: Lead) -> Start:
        return _start_together(task, lead, pool) if is_batched(lead.theta) else start_at(task, lead)

    if suits_working_sets(task):
        return minimise_in_working_sets(task, options, lead, start)
    return run_from(task, start(task, lead))


def _start_together(task: Task, lead: Lead, pool: Pool) -> Start:
    """The members share a sample, and their first preconditioner's sums: of all the rows, at their mean theta."""
    rows, penalty = task.problem.data, task.implied_penalty
    assert isinstance(rows, Rows)
    pooled = replace(
        task,
        problem=replace(task.problem, data=replace(rows, variant=pool.variant)),
        implied_penalty=_over_members(np.min, penalty),
        totals=pool.totals,
    )
    own_labels = rows.variant is not None and rows.variant.labels is not None and rows.variant.counts is None
    typical = pooled.cold_start() if own_labels else _over_members(np.mean, lead.theta)
    sample, sums, preconditioner = sample_and_sums(pooled, typical, lead.sample)
    # A preconditioner asks only where L1 is, and not how strong. So the members of a path can share its factors too.
    seen = shared_if_equal(penalty.with_kinks(xp.sign(penalty.kinks)))
    if is_batched(seen):
        preconditioner = replace(pooled, implied_penalty=seen).measure(sample, typical, sums)
    shared, own = ((totals.class_weights * (1 - _shares(totals))).sum() for totals in (pool.totals, task.totals))
    scale = xp.where(own > 0, shared / own, 1)  # of curvatures, at the base rates
    return Start(lead.theta, sample, preconditioner, scale, lead.point, lead.pair)


def _shares(totals: Totals) -> Array:
    return totals.class_weights / totals.class_weights.sum()


def _over_members(reduce: Any, tree: Any) -> Any:
    return jax.tree.map(lambda leaf: reduce(leaf.values, axis=0) if type(leaf) is Batched else leaf, tree)
