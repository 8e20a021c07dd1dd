"""Settings walked in order, a stage at a time. Each stage starts where the one before it ended."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxlogreg.arrays import Array, xp
from jaxlogreg.batched import Batched, batch_of, by_member, stacked
from jaxlogreg.control import select
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.variant import Variant
from jaxlogreg.inference.covariance import log_evidence
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.solvers.driver import Run
from jaxlogreg.solvers.metrics.full import exact_hessian
from jaxlogreg.solvers.plan import make_plan
from jaxlogreg.solvers.problem import Tally
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task, assemble, make_solver
from jaxlogreg.sweeps.members import Members, Pool, Setting, solve_together


def walking_order(penalties: Sequence[Penalty]) -> np.ndarray:
    """From the strongest L1 penalty to the weakest, for each L2 penalty in turn, and back again for the next."""
    l1, l2 = (
        np.array([np.mean(getattr(p, name) if p.l1 is not None else p.l2) for p in penalties]) for name in ("l1", "l2")
    )
    turn = np.unique(-l2, return_inverse=True)[1]
    return np.lexsort((np.where(turn % 2, l1, -l1), turn))


@dataclass(frozen=True)
class Path:
    """For some of the variants."""

    template: Task
    pool: Pool
    variants: Variant | None  # `index` and `factors` have a row for each; None is the rows as they are
    tallies: Tally  # each part has a row for each
    evidence: bool

    def walk(self, stages: Sequence[Sequence[Setting]], theta: Array | None) -> Iterator[Members]:
        """`theta` is where every member of the first stage starts. None is each one's own base rates."""
        n_variants, gradient = len(self.tallies.class_weights), None
        thetas = None if theta is None else np.broadcast_to(theta, (n_variants, *theta.shape))
        for settings in stages:
            found, gradients = self._solve(settings, thetas, gradient)
            yield found
            if not self.template.solver.first_order:  # whose run is itself what is asked for
                sound = (found.status[-1] == Status.CONVERGED).reshape(
                    -1, *[1] * len(self.template.problem.theta_shape)
                )
                thetas, gradient = np.where(sound, found.theta[-1], np.nan), gradients[-1] if sound.all() else None

    def _solve(
        self, settings: Sequence[Setting], thetas: Array | None, gradient: Array | None
    ) -> tuple[Members, Array]:
        """Every setting with every variant, and their gradients. A NaN in `thetas` asks for a cold start."""
        shape = len(settings), len(self.tallies.class_weights)
        count = size = shape[0] * shape[1]
        if self.template.solver.first_order:  # each size compiles, so a few serve, filled out with repeats
            step = 1 << max(0, count.bit_length() - 3, min(count - 1, 3).bit_length())
            size = -(-count // step) * step
        down, across = np.divmod(np.arange(size) % count, shape[1])

        def of_variants(tree: Any) -> Any:
            return jax.tree.map(lambda part: part[0] if shape[1] == 1 else Batched(part[across]), tree)

        with batch_of(size):
            task = self._task(settings, down, of_variants)
            theta = task.cold_start()
            if thetas is not None:
                theta = select(xp.isnan(warm := of_variants(thetas)).any(), theta, warm)
            theta = Batched(np.array(by_member(theta))) if size > 1 else theta
            run = solve_together(task, settings[0].options, self.pool, theta, of_variants(gradient))
            found = self._members(task, run), run.search.point.gradient
            return jax.tree.map(lambda part: by_member(part)[:count].reshape(*shape, *np.shape(part)), found)

    def _task(self, settings: Sequence[Setting], down: np.ndarray, of_variants: Any) -> Task:
        template, rows = self.template, self.template.problem.data
        assert isinstance(rows, Rows)
        if self.variants is not None:
            index, factors = of_variants((self.variants.index, self.variants.factors))
            rows = replace(rows, variant=replace(self.variants, index=index, factors=factors))
        if template.solver.first_order:  # its passes are traced, and cannot see how many members there are
            rows = replace(rows, outputs=rows.outputs * len(down))
        penalties = [penalty.for_theta(rows.shape[1], rows.intercept, rows.dtype) for penalty, _ in settings]
        problem = replace(template.problem, data=rows, penalty=stacked(penalties, down))
        plan = make_plan(problem, settings[0].options, batched=len(down) > 1)
        solver = stacked([make_solver(options, plan, rows.shape[0]) for _, options in settings], down)
        return assemble(
            problem, solver, template.goal, template.centre, plan, template.history, of_variants(self.tallies)
        )

    def _members(self, task: Task, run: Run) -> Members:
        point, log_p = run.search.point, np.nan
        if self.evidence:
            log_p = log_evidence(point, exact_hessian(task.problem, point.theta), np.bool_(task.problem.data.intercept))
        status, collinear = run.watch.status, run.metric.nullity > 0
        return Members(point.theta, status, run.search.steps, point.value, run.history, collinear, log_p)
