"""Solving a batch: its members run in groups that fit in memory, and groups side by side on cores or devices."""

import itertools
import math
import queue
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxlogreg.data.rows import Rows, in_dtype
from jaxlogreg.objective.params import Params
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.progress import Progress
from jaxlogreg.solvers.problem import Tally
from jaxlogreg.solvers.solve import reported
from jaxlogreg.solvers.state import Solver
from jaxlogreg.solvers.task import Task, make_solver, pose
from jaxlogreg.sweeps.groups import group_shape, lanes_of
from jaxlogreg.sweeps.members import Members, Setting, Shared, Variants, share, solve_members
from jaxlogreg.threads import map_in_threads


@dataclass(frozen=True)
class Batch:
    rows: Rows
    n_classes: int
    n_variants: int
    variants: Variants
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
        return Members(*(field[order] for field in _joined(parts, axis=0)))

    def _solve_alike(self, settings: list[Setting], tally: Tally, progress: Progress) -> Members:
        rows, options = self.rows, settings[0].options
        penalties = [setting.penalty for setting in settings]
        weakest = jax.tree.map(lambda *strengths: np.min(np.broadcast_arrays(*strengths), axis=0), *penalties)
        template = pose(rows, self.n_classes, weakest, options, tally, batched=True)
        rough = options if options.first_order else replace(options, tol=1e-5, max_steps=30, history=False)
        anchor = pose(rows, self.n_classes, _middle(penalties), rough, template.tally)

        penalties = [penalty.for_theta(rows.shape[1], rows.intercept, rows.dtype) for penalty in penalties]
        solvers = [make_solver(setting.options, template.plan, rows.shape[0]) for setting in settings]
        shared = share(template, anchor, self.init, self.alike)
        members = self._solve_in_groups(template, shared, list(zip(penalties, solvers, strict=True)), progress)

        centre, softmax = np.asarray(template.centre, float), self.n_classes > 2
        pairs = zip(members.theta.astype(float), penalties, strict=True)
        return members._replace(theta=np.stack([reported(t, centre, p, softmax=softmax) for t, p in pairs]))

    def _solve_in_groups(
        self, template: Task, shared: Shared, settings: list[tuple[Penalty, Solver]], progress: Progress
    ) -> Members:
        lanes = lanes_of(self.mesh)
        shape = group_shape(template, len(settings), self.n_variants, lanes, self.max_members)
        idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for device in lanes:
            idle.put((device, (template, shared) if self.mesh is None else _copy_to((template, shared), device)))

        def solve_group(group: tuple[np.ndarray, np.ndarray]) -> Members:
            """A short group is filled out with repeats, so that all run one program."""
            down, across = group
            stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *[settings[i] for i in np.resize(down, shape[0])])
            variants = self.variants(across)
            if len(across) < shape[1]:
                variants = jax.tree.map(lambda part: part[np.arange(shape[1]) % len(across)], variants)
            device, (task, common) = lane = idle.get()
            try:
                with jax.default_device(device):
                    penalty, solver, variants = jax.device_put(in_dtype((*stacked, variants), self.rows.dtype))
                    found = solve_members(task, common, penalty, solver, variants, math.prod(shape), self.evidence)
                    found = Members(*(np.asarray(field)[: len(down), : len(across)] for field in found))
            finally:
                idle.put(lane)
            progress.advance(found.status.size)
            return found

        downs, acrosses = _runs(len(settings), shape[0]), _runs(self.n_variants, shape[1])
        found = iter(map_in_threads(solve_group, list(itertools.product(downs, acrosses)), len(lanes)))
        return _joined([_joined([next(found) for _ in acrosses], axis=1) for _ in downs], axis=0)


def _joined(parts: list[Members], axis: int) -> Members:
    return Members(*(np.concatenate(field, axis) for field in zip(*parts, strict=True)))


def _middle(penalties: list[Penalty]) -> Penalty:
    return sorted(penalties, key=lambda penalty: float(penalty.value(np.ones(1))))[len(penalties) // 2]


def _runs(total: int, size: int) -> list[np.ndarray]:
    return [np.arange(start, min(start + size, total)) for start in range(0, total, size)]


def _copy_to(tree: Any, device: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.device_put(leaf, device) if isinstance(leaf, jax.Array) else leaf, tree)
