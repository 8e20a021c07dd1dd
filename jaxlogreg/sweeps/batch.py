"""Solving a batch: its settings are walked for as many variants as fit in memory, on each core or device."""

import itertools
import queue
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.variant import Variant
from jaxlogreg.inputs.strengths import spread_of, standardized
from jaxlogreg.objective.likelihoods import cross_entropy
from jaxlogreg.objective.params import Params
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.progress import Progress, showing
from jaxlogreg.scores.held_out import HeldOut, Scores
from jaxlogreg.solvers.first_order.solver import FirstOrder
from jaxlogreg.solvers.plan import Plan
from jaxlogreg.solvers.problem import Totals
from jaxlogreg.solvers.run import run_task
from jaxlogreg.solvers.solve import reported
from jaxlogreg.solvers.start import initial_theta
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task, make_solver, make_task
from jaxlogreg.sweeps.groups import lanes_of, stage_shape
from jaxlogreg.sweeps.members import Members, Pool, Setting
from jaxlogreg.sweeps.path import Path, walking_order
from jaxlogreg.sweeps.variants import Variants, of_each_variant
from jaxlogreg.threads import map_in_threads


@dataclass(frozen=True)
class Watched:
    """Held-out rows that are scored as the members go."""

    scores: Scores
    rows_for: Callable[[np.ndarray, Rows], Rows]  # (a run of variants, the training rows) -> rows on the same device
    shared: bool = True  # among the variants; if not, each variant runs apart


@dataclass(frozen=True)
class Batch:
    rows: Rows  # as a single fit would see them
    n_classes: int
    variants: Variants
    totals: Totals | None = None  # of `rows`
    alike: bool = True  # the variants' fits lie near the fit to `rows`, so that they can start there
    init: Params | None = None
    watched: Watched | None = None
    evidence: bool = False
    max_members: int | None = None
    mesh: Any = None
    spread: np.ndarray | None = None  # of each column in all the rows, under `standardize`

    def solve(self, settings: Sequence[Setting]) -> Members:
        """Settings that differ in more than numbers cannot run together, and are solved apart."""
        kinds, settings, class_axis = defaultdict(list), list(settings), cross_entropy(self.n_classes).class_axis
        for index in walking_order([setting.penalty for setting in settings]):
            penalty, options = settings[index]
            solver = make_solver(options, Plan(0), self.rows, class_axis)
            if isinstance(solver, FirstOrder):  # so that its optimiser is traced only once
                settings[index] = Setting(penalty, replace(options, solver=solver.rule))
            named = None if options.first_order else options.solver
            kinds[penalty.is_smooth, float(options.label_smoothing), named, jax.tree.structure(solver)].append(index)
        count = len(settings) * self.variants.count
        with showing(f"{count:,} fits", count) as progress:
            parts = [self._solve_alike([settings[i] for i in indices], progress) for indices in kinds.values()]
        order = np.argsort(np.concatenate(list(kinds.values())))
        return Members(*(field[order] for field in _joined(parts, axis=0)))

    def on_all_rows(self, penalty: Penalty) -> Penalty:
        return penalty if self.spread is None else standardized(penalty, self.spread)

    def held_out(self, rows: Rows, run: np.ndarray | None = None) -> HeldOut | None:
        """Beside `rows`, for a run of variants: by default the first alone."""
        run = np.arange(1) if run is None else run
        return HeldOut(self.watched.rows_for(run, rows), self.watched.scores) if self.watched else None

    def _watching(self, task: Task, run: np.ndarray) -> Task:
        assert isinstance(task.problem.data, Rows)
        if (held_out := self.held_out(task.problem.data, run)) is None:
            return task
        rows = held_out.rows.centred(task.centre) if np.any(task.centre) else held_out.rows
        return replace(task, history=task.history.on(rows))

    def _solve_alike(self, settings: list[Setting], progress: Progress) -> Members:
        n_variants = self.variants.count
        template = make_task(
            self.rows,
            self.n_classes,
            self.on_all_rows(settings[-1].penalty),
            settings[-1].options,
            self.totals,
            True,
            self.held_out(self.rows),
        )
        lanes = lanes_of(template, self.mesh, len(settings) * n_variants)
        most_variants = 1 if self.watched and not self.watched.shared else self.variants.most_at_once(self.rows)
        width, at_once = stage_shape(template, len(settings), n_variants, len(lanes), self.max_members, most_variants)
        runs = [np.arange(first, min(first + at_once, n_variants)) for first in range(0, n_variants, at_once)]
        stages = [settings[first : first + width] for first in range(0, len(settings), width)]
        length = -(-len(stages) // -(-len(lanes) // len(runs)))  # so that every lane has a stretch to walk
        stretches = [stages[first : first + length] for first in range(0, len(stages), length)]
        starts = [self._first_theta(template, stretch[0]) for stretch in stretches]

        idle: queue.SimpleQueue[Task] = queue.SimpleQueue()
        for device in lanes:
            idle.put(_on(device, template))

        def walk(job: tuple[int, np.ndarray]) -> Members:
            (stretch, run), task, found = job, idle.get(), []
            rows = task.problem.data
            assert isinstance(rows, Rows)
            try:
                with rows.placement.arithmetic():
                    pool = Pool(rows.variant or Variant(np.int32(0)), task.totals)
                    variants, totals = self.variants.placed(run, task)
                    spreads = None if self.spread is None else self.spread[None]
                    if spreads is not None and variants is not None:
                        spreads = of_each_variant(spread_of, rows, variants)
                    path = Path(self._watching(task, run), pool, variants, totals, spreads, self.evidence)
                    walking = path.walk(stretches[stretch], starts[stretch])
                    for stage in stretches[stretch]:
                        with progress.part(len(stage) * len(run)):
                            found.append(next(walking))
            finally:
                idle.put(task)
            return _joined(found, axis=0)

        found = iter(map_in_threads(walk, list(itertools.product(range(len(stretches)), runs)), len(lanes)))
        members = _joined([_joined([next(found) for _ in runs], axis=1) for _ in stretches], axis=0)
        centre, rows = np.asarray(template.centre, float), self.rows
        for theta, (penalty, _) in zip(members.theta, settings, strict=True):
            on_theta = penalty.for_theta(rows.shape[1], rows.intercept, rows.dtype)
            theta[:] = reported(theta, centre, on_theta, softmax=self.n_classes > 2)
        return members

    def _first_theta(self, template: Task, stage: list[Setting]) -> Array | None:
        """One rough fit to all the rows starts every member of the first stage, where that saves work."""
        penalty, options = stage[len(stage) // 2]
        from_zero = not penalty.is_smooth and self.variants.count == 1 and len(stage) > 1  # as a path begins
        if self.alike and not options.first_order and not from_zero:
            rough = replace(options, solver="lbfgs", tol=1e-5, max_steps=30, history=False)
            anchor = make_task(template.problem.data, self.n_classes, self.on_all_rows(penalty), rough, template.totals)
            anchor = replace(anchor, plan=replace(anchor.plan, by_class=False))
            run = run_task(anchor, rough, self.init)
            on_its_way = run.watch.status == Status.MAX_STEPS and not anchor.stopping.may_separate
            if on_its_way or run.watch.status == Status.CONVERGED:
                return run.search.point.theta
        return None if self.init is None else initial_theta(template, self.init)[0]


def _on(device: Any, task: Task) -> Task:
    rows = task.problem.data
    assert isinstance(rows, Rows)
    return replace(task, problem=replace(task.problem, data=rows.copied_to(device)))


def _joined(parts: list[Members], axis: int) -> Members:
    return Members(*(np.concatenate(field, axis) for field in zip(*parts, strict=True)))
