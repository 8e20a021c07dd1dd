"""A batch: many settings for many variants of the same rows, shared out as paths among the cores or devices."""

import itertools
import queue
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.data.hosts import check_mesh
from jaxlogreg.data.observations import ModelSpec
from jaxlogreg.data.rows import Rows, as_rows
from jaxlogreg.data.variant import Variant
from jaxlogreg.fitting.diagnosis import REMEDIES
from jaxlogreg.fitting.solve import reported
from jaxlogreg.inputs.dataset import Dataset, read_dataset
from jaxlogreg.inputs.encoding import Encoding
from jaxlogreg.inputs.features import refuse_non_finite
from jaxlogreg.inputs.numbers import read_init
from jaxlogreg.inputs.request import Request
from jaxlogreg.inputs.strengths import read_penalty, spread_of
from jaxlogreg.objective.params import Params
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.problem import Totals
from jaxlogreg.progress import Progress, showing
from jaxlogreg.scores.held_out import HeldOut, Scores
from jaxlogreg.solvers.dispatch import find_start, run
from jaxlogreg.solvers.first_order import FirstOrder
from jaxlogreg.solvers.planning import first_order_solver, make_task
from jaxlogreg.solvers.start import initial_theta
from jaxlogreg.solvers.status import UNUSABLE, Status
from jaxlogreg.solvers.task import Task
from jaxlogreg.sweeps.path import Path, Results, Setting, walking_order
from jaxlogreg.sweeps.stages import lanes_of, stage_shape
from jaxlogreg.sweeps.variants import Variants
from jaxlogreg.threads import map_in_threads
from jaxlogreg.warning import warn

_ROUGH = {"tol": 1e-5, "max_steps": 30, "history": False}  # closer than any variant is to it


class Validation(NamedTuple):
    """Held-out rows that are scored as the members go."""

    scores: Scores
    rows_for: Callable[[np.ndarray, Rows], Rows]  # (a run of variants, the training rows) -> rows on the same device
    shared: bool = True  # among the variants; if not, each variant runs apart


@dataclass(frozen=True)
class Batch:
    rows: Rows  # as a single fit would see them
    n_classes: int
    variants: Variants
    totals: Totals | None  # of `rows`
    init: Params | None
    max_members: int | None
    mesh: Any
    spread: np.ndarray | None  # of each column in all the rows, under `standardize`
    alike: bool = True  # the variants' fits lie near the fit to `rows`, so that they can start there
    validation: Validation | None = None
    evidence: bool = False

    @classmethod
    def of(cls, request: Request, dataset: Dataset, spec: ModelSpec, variants: Variants, padded: bool) -> "Batch":
        """Place the rows. Minibatches are drawn from them all, and so allow none to be `padded` on."""
        rows = dataset.observations.place(spec, padded)
        if dataset.classes.factors is not None:
            rows = replace(rows, variant=Variant.of(factors=dataset.classes.factors))
        return cls(
            rows.centred(rows.typical_row()) if spec.intercept and not request.first_order else rows,
            spec.n_classes,
            replace(variants, balanced=isinstance(request.class_weight, str)),
            dataset.totals,
            read_init(request.init, dataset.classes.labels, dataset.encoding.n_features),
            request.max_members,
            request.mesh,
            spread_of(rows) if request.standardize else None,
        )

    def solve(self, settings: Sequence[Setting]) -> Results:
        """Return every setting's fit to every variant. Settings that differ in more than numbers are solved apart."""
        kinds, count, parts = defaultdict(list), len(settings) * self.variants.count, []
        with self.rows.placement.arithmetic(), showing(f"{count:,} fits", count) as progress:
            settings = self._with_solvers(settings)
            for index in walking_order(settings):
                penalty, options, first_order = settings[index]
                solver = jax.tree.structure(first_order) if first_order else options.solver
                kind = jax.tree.structure(penalty), float(options.label_smoothing), options.most_steps, solver
                kinds[kind].append(index)
            for indices in kinds.values():
                parts.append(self._solve_alike([settings[index] for index in indices], progress))
        order = np.argsort(np.concatenate(list(kinds.values())))
        return Results(*(field[order] for field in Results.joined(parts, axis=0)))

    def task(self, setting: Setting, held_out: HeldOut | None = None, in_batch: bool = False) -> Task:
        """Return the task of one setting on all the rows."""
        penalty, spread = self._on_theta(setting.penalty), self.spread
        penalty = penalty if spread is None else penalty.scaled(spread**2, spread)
        return make_task(
            self.rows,
            self.n_classes,
            penalty,
            setting.options,
            self.totals,
            held_out,
            in_batch=in_batch,
            first_order=setting.first_order,
        )

    def held_out(self, rows: Rows, variants: Sequence[int] = (0,)) -> HeldOut | None:
        """Return the held-out rows of a run of variants, beside `rows`."""
        return self.validation and HeldOut(self.validation.rows_for(np.array(variants), rows), self.validation.scores)

    def _on_theta(self, penalty: Penalty) -> Penalty:
        return penalty.for_theta(self.rows.shape[1], self.rows.intercept)

    def _with_solvers(self, settings: Sequence[Setting]) -> list[Setting]:
        """Each optimiser is traced once, however many seeds and penalties it has."""
        traced: dict[tuple[int, int | None], FirstOrder] = {}

        def with_solver(setting: Setting) -> Setting:
            options = setting.options
            if (key := (id(options.solver), options.batch_size)) not in traced:
                traced[key] = first_order_solver(options, self.rows, self.n_classes)
            return setting._replace(first_order=replace(traced[key], seed=np.full((1, 1, 1), options.seed, np.int32)))

        return [with_solver(setting) if setting.options.first_order else setting for setting in settings]

    def _solve_alike(self, settings: list[Setting], progress: Progress) -> Results:
        n_variants, template = self.variants.count, self.task(settings[-1], self.held_out(self.rows), in_batch=True)
        lanes = lanes_of(template, self.mesh, len(settings) * n_variants)
        most_variants = 1 if self.validation and not self.validation.shared else self.variants.most_at_once(self.rows)
        width, at_once = stage_shape(template, len(settings), n_variants, len(lanes), self.max_members, most_variants)
        runs, stages = _in_runs(range(n_variants), at_once), _in_runs(settings, width)
        stretches = _in_runs(
            stages, -(-len(stages) // -(-len(lanes) // len(runs)))
        )  # so that every lane has one to walk
        starts = list(map(self._first_theta, itertools.repeat(template), [stretch[0] for stretch in stretches]))

        idle: queue.SimpleQueue[Rows] = queue.SimpleQueue()
        for device in lanes:
            idle.put(as_rows(template.problem.data).copied_to(device))

        def walk(job: tuple[int, Sequence[int]]) -> Results:
            (stretch, variants), rows, found = job, idle.get(), []
            try:
                with rows.placement.arithmetic():
                    walking = self._path(template, rows, variants).walk(stretches[stretch], starts[stretch])
                    for stage in stretches[stretch]:
                        with progress.part(len(stage) * len(variants)):
                            found.append(next(walking))
            finally:
                idle.put(rows)
            return Results.joined(found, axis=0)

        found = list(map_in_threads(walk, list(itertools.product(range(len(stretches)), runs)), len(lanes)))
        results = Results.joined([Results.joined(parts, axis=1) for parts in _in_runs(found, len(runs))], axis=0)
        centre = np.asarray(template.centre, float)
        by_setting = zip(results.theta, settings, strict=True)
        return results._replace(
            theta=np.stack([reported(theta, centre, self._on_theta(each.penalty)) for theta, each in by_setting])
        )

    def _path(self, template: Task, rows: Rows, variants: Sequence[int]) -> Path:
        likelihood, totals, spread = template.problem.likelihood, template.totals, self.spread
        own = self.variants.of(np.array(variants), rows, likelihood)
        if self.variants.make:
            totals, spread = (
                Totals.of(replace(own, centre=None), likelihood),
                None if spread is None else spread_of(own),
            )
        if (held_out := self.held_out(rows, variants)) and np.any(template.centre):
            held_out = replace(held_out, rows=held_out.rows.centred(template.centre))
        return Path(template, len(variants), own, totals, spread, held_out, self.evidence)

    def _first_theta(self, template: Task, stage: Sequence[Setting]) -> Array | None:
        """One rough fit to all the rows starts every member of the first stage, where that saves work."""
        penalty, options, _ = stage[len(stage) // 2]
        from_zero = penalty.selects and self.variants.count == 1 and len(stage) > 1  # as a path begins
        if self.alike and not options.first_order and not from_zero:
            solver = options.solver if template.plan.resident else "lbfgs"  # so that the refit's programs serve
            task = self.task(Setting(penalty, replace(options, solver=solver, **_ROUGH)))  # type: ignore[arg-type]
            task = replace(task, plan=replace(task.plan, class_blocks=False))
            state = run(task, find_start(task, self.init))
            on_its_way = (state.verdict.status == Status.MAX_STEPS) & ~task.stopping.may_separate
            if on_its_way or state.verdict.status == Status.CONVERGED:
                return state.point.theta
        return None if self.init is None else initial_theta(template, self.init)[0]


def read_rows(X: Any, y: Any, request: Request) -> Dataset:
    check_mesh(request.mesh)
    if request.mesh is not None and request.mesh.is_multi_process:
        raise ValueError("a batch spreads over the devices of one process, and this mesh spans several")
    dataset = read_dataset(X, y, request)
    refuse_non_finite(dataset.observations.X, dataset.encoding)
    return dataset


def read_setting(request: Request, encoding: Encoding) -> Setting:
    return Setting(read_penalty(request, encoding), request)


def warn_of_failures(results: Results, settings: list[Setting]) -> None:
    """Give one warning for the whole batch."""
    as_asked = np.array([setting.options.every_step for setting in settings])[:, None] & (
        results.status == Status.MAX_STEPS
    )
    lacking = results.lacking.any(-1) & ~np.isin(results.status, UNUSABLE)
    counts = {status: int(((results.status == status) & ~as_asked & ~lacking).sum()) for status in REMEDIES}
    notes = [f"{count:,} {status.name}: {REMEDIES[status]}" for status, count in counts.items() if count]
    if lacking.any():
        notes.append(
            f"{lacking.sum():,} on rows that lack a class, which no penalty mends: Merge or drop rare classes."
        )
    if collinear := int((results.collinear & (results.status == Status.CONVERGED)).sum()):
        notes.append(
            f"{collinear:,} with collinear or constant columns, so not unique: Drop a column, or add a penalty (l2). "
            "If X has its own intercept column, pass fit_intercept=False."
        )
    if notes:
        failed = sum(counts.values()) + int(lacking.sum()) + collinear
        warn(f"{failed:,} of {results.status.size:,} fits are not at a unique optimum (see .status). {' '.join(notes)}")


def _in_runs(items: Sequence[Any], length: int) -> list[Any]:
    return [items[first : first + length] for first in range(0, len(items), length)]
