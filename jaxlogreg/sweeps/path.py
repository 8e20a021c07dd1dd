"""Settings walked in order, a stage at a time. Each stage starts where the one before it ended."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlogreg.arrays import Array, xp
from jaxlogreg.batched import Batched, batch_of, by_member, is_batched, stacked
from jaxlogreg.control import select, when
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.variant import Variant
from jaxlogreg.inference.covariance import log_evidence
from jaxlogreg.inputs.strengths import standardized
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.solvers.firth import FirthProblem
from jaxlogreg.solvers.plan import is_small, make_plan
from jaxlogreg.solvers.preconditioners.full import exact_hessian
from jaxlogreg.solvers.problem import Totals, penalised
from jaxlogreg.solvers.start import Lead
from jaxlogreg.solvers.state import Run
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task, assemble, make_solver
from jaxlogreg.sweeps.members import Members, Pool, Setting, solve_together


def walking_order(penalties: Sequence[Penalty]) -> np.ndarray:
    """From the strongest L1 penalty to the weakest, for each L2 penalty in turn, and back again for the next."""
    l1, l2 = np.array([(np.mean(each.kinks), np.mean(each.l2)) for each in penalties]).T
    turn = np.unique(-l2, return_inverse=True)[1]
    return np.lexsort((np.where(turn % 2, l1, -l1), turn))


class _Visited(NamedTuple):
    """A theta, with the loss and gradient of the rows alone. From those, any setting's point there costs no pass."""

    theta: Array
    loss: Array
    gradient: Array


@dataclass(frozen=True)
class Path:
    """For some of the variants."""

    template: Task
    pool: Pool
    variants: Variant | None  # `index` and `factors` have a row for each; None is the rows as they are
    totals: Totals  # each part has a row for each
    spreads: np.ndarray | None  # of the columns, likewise, under `standardize`
    evidence: bool

    def walk(self, stages: Sequence[Sequence[Setting]], theta: Array | None) -> Iterator[Members]:
        """`theta` is where every member of the first stage starts. None is each one's own base rates."""
        trail: list[_Visited] = []  # the last two settings' ends, each with a row for each variant
        run = None
        for settings in stages:
            found, ends, run = self._solve(settings, theta, trail, run)
            yield found
            if not self.template.solver.first_order:  # whose run is itself what is asked for
                trail = [*trail, *(_Visited(*parts) for parts in zip(*ends, strict=True))][-2:]
                sound = found.status[-1] == Status.CONVERGED
                trail[-1] = trail[-1]._replace(loss=np.where(sound, trail[-1].loss, np.nan))

    def _solve(
        self, settings: Sequence[Setting], theta: Array | None, trail: list[_Visited], last: Run | None
    ) -> tuple[Members, _Visited, Run]:
        """Every setting with every variant."""
        shape = len(settings), len(self.totals.class_weights)
        count = size = shape[0] * shape[1]
        if self.template.solver.first_order:  # each size compiles, so a few serve, filled out with repeats
            step = 1 << max(0, count.bit_length() - 3, min(count - 1, 3).bit_length())
            size = -(-count // step) * step
        down, across = np.divmod(np.arange(size) % count, shape[1])

        def of_variants(tree: Any) -> Any:
            return jax.tree.map(lambda part: part[0] if shape[1] == 1 else Batched(part[across]), tree)

        with batch_of(size):
            task = self._task(settings, down, of_variants)
            lead = _lead(task, of_variants(trail)) if trail else Lead(task.cold_start() if theta is None else theta)
            if size > 1:
                lead = lead._replace(theta=Batched(np.array(by_member(lead.theta))))
                lead = lead._replace(point=lead.point and lead.point._replace(theta=lead.theta))
            if last is not None:
                lead = lead._replace(sample=None if is_batched(last.sample) else last.sample, within=last.within)
            run = solve_together(task, settings[0].options, self.pool, lead)
            point, penalty = run.search.point, task.problem.penalty
            gradient = point.gradient - penalty.smooth_gradient(point.theta)
            found = self._members(task, run), _Visited(point.theta, point.value - penalty.value(point.theta), gradient)
            members, ends = jax.tree.map(lambda part: by_member(part)[:count].reshape(*shape, *np.shape(part)), found)
        return members, ends, run

    def _task(self, settings: Sequence[Setting], down: np.ndarray, of_variants: Any) -> Task:
        template, rows = self.template, self.template.problem.data
        assert isinstance(rows, Rows)
        if self.variants is None:
            rows = replace(rows, variant=self.pool.variant)
        else:
            index, factors = of_variants((self.variants.index, self.variants.factors))
            rows = replace(rows, variant=replace(self.variants, index=index, factors=factors))
        history, members = template.history, len(down) if template.solver.first_order else 1
        rows = replace(rows, outputs=rows.outputs * members)  # traced passes cannot see how many members there are
        if history.held_out:
            held, own = history.held_out.rows, rows.variant
            assert isinstance(held, Rows) and own is not None
            variant = replace(held.variant or Variant(own.index), index=own.index, factors=own.factors)
            history = history.on(replace(held, variant=variant, outputs=rows.outputs))
        penalties = [penalty.for_theta(rows.shape[1], rows.intercept, rows.dtype) for penalty, _ in settings]
        penalty = stacked(penalties, down)
        if self.spreads is not None:
            penalty = standardized(penalty, of_variants(np.pad(self.spreads, [(0, 0), (0, 1)], constant_values=1)))
        problem = replace(template.problem, data=rows, penalty=penalty)
        plan = make_plan(problem, settings[0].options, batched=len(down) > 1 or not is_small(problem))
        solver = stacked(
            [make_solver(options, plan, rows, problem.likelihood.class_axis) for _, options in settings], down
        )
        return assemble(
            problem,
            solver,
            settings[0].options.reduction,
            template.stopping,
            template.centre,
            plan,
            history,
            of_variants(self.totals),
        )

    def _members(self, task: Task, run: Run) -> Members:
        point = run.search.point
        log_p: Array = np.nan
        if self.evidence:
            log_p = log_evidence(point, exact_hessian(task.problem, point.theta), np.bool_(task.problem.data.intercept))
        status, collinear = run.watch.status, run.preconditioner.nullity > 0
        steps, best_step = run.search.steps, run.search.steps if run.best_step is None else run.best_step
        objective, weight = point.value / task.divisor, task.totals.class_weights.sum() / task.divisor
        lacking = (task.totals.class_weights == 0) & task.stopping.lacks_a_class
        return Members(point.theta, status, steps, objective, run.history, best_step, weight, collinear, log_p, lacking)


def _lead(task: Task, trail: list[_Visited]) -> Lead:
    """From the last end, with the step to it as a first lesson. A variant that failed there starts cold."""
    problem, last = task.problem, trail[-1]
    failed = xp.isnan(last.loss)
    if isinstance(problem, FirthProblem):  # whose penalty is not simply added
        return Lead(select(failed, task.cold_start(), last.theta))
    point = when(failed, lambda: problem.evaluate(task.cold_start()), penalised(problem.penalty, *last))
    if len(trail) == 1:
        return Lead(point.theta, point)
    step = (last.theta - trail[0].theta) * ~failed
    return Lead(point.theta, point, (step, last.gradient - trail[0].gradient + problem.penalty.smooth_gradient(step)))
