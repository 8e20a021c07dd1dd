"""The members of a batch: what they share, and the one `vmap` that solves a group of them.

A member is a setting and a variant. A setting is a penalty and a solver. A variant is a fold, a resample or a
target: other weights or labels for the same X.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.sampling import Choice, choose_by_importance
from jaxlogreg.inference.covariance import log_evidence
from jaxlogreg.objective.params import Params
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.solvers.driver import Start, minimise
from jaxlogreg.solvers.guards import importance, importance_arguments
from jaxlogreg.solvers.metrics.full import exact_hessian
from jaxlogreg.solvers.options import Options
from jaxlogreg.solvers.start import find_start
from jaxlogreg.solvers.state import Solver
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task, assemble


class Setting(NamedTuple):
    penalty: Penalty
    options: Options


class Variant(NamedTuple):
    """What replaces the rows' own labels and weights; for a range of variants, along a first axis."""

    y: Array | None = None
    weight: Array | None = None


Variants: TypeAlias = Callable[[np.ndarray], Variant]  # made on demand, for one group's run of indices


class Members(NamedTuple):
    """Each field has the leading axes (settings, variants)."""

    theta: Array
    status: Array
    steps: Array
    objective: Array
    history: Array
    collinear: Array
    log_evidence: Array

    def curves(self) -> np.ndarray:
        """The histories, as far as the longest."""
        kept = self.history[..., :-1].astype(float)
        return kept[..., : (~np.isnan(kept)).sum(-1).max()]


class Shared(NamedTuple):
    theta: Array
    sample: Any  # the rows on which the first Hessian is measured
    sums: Any  # on those rows
    choice: Choice | None  # the rows on which a member measures its own
    start_there: Array


def share(template: Task, anchor: Task, init: Params | None, alike: bool) -> Shared:
    """One rough fit to all the rows, `anchor`, gives every member a start, a Hessian and a sample."""
    if not alike:
        anchor = replace(anchor, plan=replace(anchor.plan, pilot=False))
    start = find_start(anchor, init)
    if alike and not anchor.solver.first_order:
        run = minimise(anchor, start)
        on_its_way = run.watch.status == Status.MAX_STEPS and not anchor.goal.may_separate
        if on_its_way or run.watch.status == Status.CONVERGED:
            start = Start(run.search.point.theta, run.sample, run.metric)
    choice = None
    if size := template.plan.sample_size:
        arguments = importance_arguments(anchor.problem, start.theta, start.metric)
        assert isinstance(anchor.problem.data, Rows)
        choice = choose_by_importance(anchor.problem.data.per_row(importance, *arguments), size)
    sample = anchor.problem.data if start.sample is None else start.sample
    sums = template.plan.metric.sums(template.on(sample), start.theta)
    return Shared(start.theta, sample, sums, choice, np.bool_(alike))


def solve_members(
    template: Task, shared: Shared, penalties: Penalty, solvers: Solver, variants: Variant, size: int, evidence: bool
) -> Members:
    """Every setting with every variant: `size` members in all."""
    rows = template.problem.data
    assert isinstance(rows, Rows)
    rows = replace(rows, outputs=rows.outputs * size)

    def member(penalty: Penalty, solver: Solver, variant: Variant) -> Members:
        own = replace(rows, **{name: value for name, value in variant._asdict().items() if value is not None})
        problem = replace(template.problem, data=own, penalty=penalty)
        task = assemble(problem, solver, template.goal, template.centre, template.plan, template.history)
        theta = shared.theta if shared.start_there else task.cold_start()
        sample = None if shared.choice is None else own.take(shared.choice)
        scale = _curvature_ratio(template.tally.class_weights, task.tally.class_weights)
        run = minimise(task, Start(theta, sample, task.measure(shared.sample, shared.theta, shared.sums), scale))
        point = run.search.point
        log_p = np.nan
        if evidence:
            log_p = log_evidence(point, exact_hessian(problem, point.theta), np.bool_(own.intercept))
        return Members(
            point.theta, run.watch.status, run.search.steps, point.value, run.history, run.metric.nullity > 0, log_p
        )

    n_settings = len(penalties.l2)
    over_variants = jax.vmap(member, in_axes=(None, None, 0), axis_size=size // n_settings)
    if n_settings > 1:
        return jax.vmap(over_variants, in_axes=(0, 0, None))(penalties, solvers, variants)
    penalty, solver = jax.tree.map(lambda leaf: leaf[0], (penalties, solvers))  # a `vmap` over one only costs time
    return Members(*(np.asarray(field)[None] for field in over_variants(penalty, solver, variants)))


@jax.jit
def _curvature_ratio(shared: Array, own: Array) -> Array:
    """Of two sets of rows, each at its base rates."""
    shared, own = ((weights * (1 - weights / weights.sum())).sum() for weights in (shared, own))
    return jax.numpy.where(own > 0, shared / own, 1)
