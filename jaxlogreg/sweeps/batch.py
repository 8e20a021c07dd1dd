"""Solving a batch whose members are settings times variants of the rows.

A setting is a penalty and a solver. A variant is a fold, a resample or a target: other weights or labels
for the same X. Members run in groups that fit in memory, and groups run side by side on cores or devices.
"""

import math
import queue
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.data.rows import Rows, in_dtype
from jaxlogreg.data.sampling import Choice, choose_by_importance
from jaxlogreg.inference.covariance import exact_hessian, log_evidence
from jaxlogreg.objective.params import Params
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.progress import Progress
from jaxlogreg.solvers.driver import Start, minimise
from jaxlogreg.solvers.guards import importance, importance_arguments
from jaxlogreg.solvers.options import Options
from jaxlogreg.solvers.problem import Tally
from jaxlogreg.solvers.solve import reported
from jaxlogreg.solvers.start import find_start
from jaxlogreg.solvers.state import Solver
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task, assemble, make_solver, pose
from jaxlogreg.sweeps.groups import group_shape, lanes_of
from jaxlogreg.threads import map_in_threads


class Setting(NamedTuple):
    penalty: Penalty
    options: Options


class Variant(NamedTuple):
    """What replaces the rows' own labels and weights; for a range of variants, along a first axis."""

    y: Array | None = None
    weight: Array | None = None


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


@dataclass(frozen=True)
class Batch:
    rows: Rows
    n_classes: int
    n_variants: int
    variants: Callable[[np.ndarray], Variant]  # made on demand, for one group's run of indices
    alike: bool = True  # the variants' fits lie near the fit to `rows`, so that they can start there
    init: Params | None = None
    evidence: bool = False
    max_members: int | None = None
    mesh: Any = None

    def solve(self, settings: Sequence[Setting]) -> Members:
        """Settings that differ in more than numbers cannot share a `vmap`, and are solved apart."""
        kinds = defaultdict(list)
        probe = pose(self.rows, self.n_classes, *settings[0], batched=True)
        for index, (penalty, options) in enumerate(settings):
            solver = make_solver(options, probe.plan, self.rows.shape[0])
            kinds[penalty.l1 is None, jax.tree.structure(solver)].append(index)
        with Progress(f"{len(settings) * self.n_variants:,} fits", len(settings) * self.n_variants) as progress:
            parts = [
                self._solve_alike([settings[i] for i in indices], probe.tally, progress) for indices in kinds.values()
            ]
        order = np.argsort(np.concatenate(list(kinds.values())))
        return Members(*(np.concatenate(field)[order] for field in zip(*parts, strict=True)))

    def _solve_alike(self, settings: list[Setting], tally: Tally, progress: Progress) -> Members:
        rows, options = self.rows, settings[0].options
        penalties = [setting.penalty for setting in settings]
        weakest = jax.tree.map(lambda *strengths: np.min(np.broadcast_arrays(*strengths), axis=0), *penalties)
        template = pose(rows, self.n_classes, weakest, options, tally, batched=True)
        shared = self._share(template, _middle(penalties), options)
        extended = [penalty.for_theta(rows.shape[1], rows.intercept, rows.dtype) for penalty in penalties]
        solvers = [make_solver(setting.options, template.plan, rows.shape[0]) for setting in settings]

        lanes = lanes_of(self.mesh)
        shape = group_shape(template, len(settings), self.n_variants, lanes, self.max_members)
        idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for device in lanes:
            idle.put((device, (template, shared) if self.mesh is None else _copy_to((template, shared), device)))

        def solve_group(group: tuple[np.ndarray, np.ndarray]) -> Members:
            chosen, padding = np.resize(group[0], shape[0]), np.arange(shape[1]) % len(group[1])  # all of one shape
            stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *[(extended[i], solvers[i]) for i in chosen])
            variants = self.variants(group[1])
            if len(group[1]) < shape[1]:
                variants = jax.tree.map(lambda part: part[padding], variants)
            device, (task, common) = lane = idle.get()
            try:
                with jax.default_device(device):
                    penalty, solver, variants = jax.device_put(in_dtype((*stacked, variants), rows.dtype))
                    found = _solve_group(task, common, penalty, solver, variants, math.prod(shape), self.evidence)
                    found = Members(*(np.asarray(field)[: len(group[0]), : len(group[1])] for field in found))
            finally:
                idle.put(lane)
            progress.advance(found.status.size)
            return found

        down, across = (_runs(total, size) for total, size in zip((len(settings), self.n_variants), shape, strict=True))
        found = map_in_threads(solve_group, [(s, v) for s in down for v in across], len(lanes))
        grid = [found[i : i + len(across)] for i in range(0, len(found), len(across))]
        members = Members(
            *(np.concatenate([np.concatenate([g[k] for g in row], 1) for row in grid]) for k in range(len(found[0])))
        )
        centre = np.asarray(template.centre, float)
        theta = np.stack(
            [
                reported(t.astype(float), centre, p, softmax=self.n_classes > 2)
                for t, p in zip(members.theta, extended, strict=True)
            ]
        )
        return members._replace(theta=theta)

    def _share(self, template: Task, middle: Penalty, options: Options) -> "_Shared":
        """One rough fit to all the rows gives every member a start, a Hessian and a sample."""
        if not options.first_order:
            options = replace(options, tol=1e-5, max_steps=30, history=False)
        anchor = pose(self.rows, self.n_classes, middle, options, template.tally)
        if not self.alike:
            anchor = replace(anchor, plan=replace(anchor.plan, pilot=False))
        start = find_start(anchor, self.init)
        if self.alike and not options.first_order:
            run = minimise(anchor, start)
            if run.watch.status == Status.CONVERGED or (
                run.watch.status == Status.MAX_STEPS and not anchor.goal.may_separate
            ):
                start = Start(run.search.point.theta, run.sample, run.metric)
        choice = None
        if size := template.plan.sample_size:
            arguments = importance_arguments(anchor.problem, start.theta, start.metric)
            assert isinstance(anchor.problem.data, Rows)
            choice = choose_by_importance(anchor.problem.data.per_row(importance, *arguments), size)
        sample = anchor.problem.data if start.sample is None else start.sample
        return _Shared(
            start.theta,
            sample,
            template.plan.metric.sums(template.on(sample), start.theta),
            choice,
            np.bool_(self.alike),
        )


class _Shared(NamedTuple):
    theta: Array
    sample: Any  # the rows on which the first Hessian is measured
    sums: Any  # on those rows
    choice: Choice | None  # the rows on which a member measures its own
    start_there: Array


def _solve_group(
    template: Task, shared: _Shared, penalties: Penalty, solvers: Solver, variants: Variant, size: int, evidence: bool
) -> Members:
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
        log_p = (
            log_evidence(point, exact_hessian(problem, point.theta), np.bool_(own.intercept)) if evidence else np.nan
        )
        return Members(
            point.theta, run.watch.status, run.search.steps, point.value, run.history, run.metric.nullity > 0, log_p
        )

    n_settings = len(penalties.l2)
    over_variants = jax.vmap(member, in_axes=(None, None, 0), axis_size=size // n_settings)
    if n_settings > 1:
        return jax.vmap(over_variants, in_axes=(0, 0, None))(penalties, solvers, variants)
    found = over_variants(*jax.tree.map(lambda leaf: leaf[0], (penalties, solvers)), variants)
    return Members(*(np.asarray(field)[None] for field in found))


@jax.jit
def _curvature_ratio(shared: Array, own: Array) -> Array:
    """Of two sets of rows, each at its base rates."""
    shared, own = ((weights * (1 - weights / weights.sum())).sum() for weights in (shared, own))
    return jax.numpy.where(own > 0, shared / own, 1)


def _middle(penalties: list[Penalty]) -> Penalty:
    return sorted(penalties, key=lambda penalty: float(penalty.value(np.ones(1))))[len(penalties) // 2]


def _runs(total: int, size: int) -> list[np.ndarray]:
    return [np.arange(start, min(start + size, total)) for start in range(0, total, size)]


def _copy_to(tree: Any, device: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.device_put(leaf, device) if isinstance(leaf, jax.Array) else leaf, tree)
