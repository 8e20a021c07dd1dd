"""A path: settings walked in order, a stage at a time. Each stage starts where the one before it ended.

A setting is a penalty and a solver. A variant is a fold, a resample or a target. A stage solves a few settings for
some variants, all at once, with a member for each pair.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.control import select, when
from jaxlogreg.data.rows import Rows, as_rows
from jaxlogreg.data.variant import Variant
from jaxlogreg.inference.covariance import log_evidence
from jaxlogreg.inputs.request import Request
from jaxlogreg.members import count_members, stack_members, take_members
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.problem import Point, Totals, penalised
from jaxlogreg.scores.held_out import HeldOut
from jaxlogreg.solvers.dispatch import run
from jaxlogreg.solvers.first_order import FirstOrder
from jaxlogreg.solvers.firth import FirthProblem
from jaxlogreg.solvers.history import curves
from jaxlogreg.solvers.planning import make_task
from jaxlogreg.solvers.preconditioners.hessian import exact_hessian
from jaxlogreg.solvers.state import State, WarmStart
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task


class Setting(NamedTuple):
    penalty: Penalty
    options: Request
    first_order: FirstOrder | None = None  # once its optimiser has been traced

    @property
    def strengths(self) -> tuple[float, float]:
        """The means of l1, or of what stands in its place, and of l2."""
        return float(np.mean(self.penalty.strength)), float(np.mean(self.penalty.l2))


class Results(NamedTuple):
    """What the members found. Each field has the leading axes (settings, variants)."""

    theta: Array
    history: Array  # see `Recording`
    lacking: Array  # (classes,): those that the rows lack, where that leaves no optimum
    status: Array
    steps: Array
    best_step: Array
    objective: Array
    weight: Array  # of the rows in the objective
    collinear: Array
    lost: Array  # its objective left the range of floats, or all but
    log_evidence: Array

    @classmethod
    def joined(cls, parts: Sequence["Results"], axis: int) -> "Results":
        """Return the parts as one. Histories are filled out with NaN to the longest."""
        if len(parts) == 1:
            return parts[0]
        longest = max(part.history.shape[2] for part in parts)
        for_each = (((0, 0), (0, 0), (0, longest - part.history.shape[2]), (0, 0)) for part in parts)
        parts = [
            part._replace(history=np.pad(part.history, ends, constant_values=np.nan)) if ends[2][1] else part
            for part, ends in zip(parts, for_each, strict=True)
        ]
        return cls(*(np.concatenate(field, axis) for field in zip(*parts, strict=True)))

    def curves(self, names: list[str]) -> tuple[np.ndarray, dict[str, np.ndarray] | None]:
        """Return (history, validation history), as far as the longest."""
        return curves(self.history[..., : (~np.isnan(self.history[..., 0])).sum(-1).max(), :], names)


def walking_order(settings: Sequence[Setting]) -> np.ndarray:
    """Return an order from the strongest L1 penalty to the weakest for one L2 penalty, and back again for the next."""
    l1, l2 = np.array([setting.strengths for setting in settings]).T
    turn = np.unique(-l2, return_inverse=True)[1]
    return np.lexsort((np.where(turn % 2, l1, -l1), turn))


@dataclass(frozen=True)
class Path:
    template: Task  # of one setting, on all the rows
    n_variants: int
    rows: Rows  # these four have a member for each variant
    totals: Totals
    spread: np.ndarray | None  # of the columns, under `standardize`
    held_out: HeldOut | None
    evidence: bool

    def walk(self, stages: Sequence[Sequence[Setting]], theta: Array | None) -> Iterator[Results]:
        """Yield each stage's results. The first starts from `theta`, or else from each member's own base rates."""
        ends: list[Point] = []  # of the last two settings, for each variant, with the loss of the rows alone
        state = None
        for settings in stages:
            shape = len(settings), self.n_variants
            of_setting, of_variant = np.divmod(self._places(shape[0] * shape[1]), shape[1])
            task = self._task(settings, of_setting, of_variant)
            start = (
                _after(task, take_members(ends, of_variant))
                if ends
                else WarmStart(task.cold_start() if theta is None else theta)
            )
            if state is not None:
                sample = state.sample if count_members(state.sample) == 1 else None
                start = start._replace(sample=sample, working_set=state.working_set)
            state = run(task, start)
            yield Results(*(_by_setting(part, shape) for part in self._results(task, state)))
            if not task.plan.first_order:  # whose run from zero is itself what is asked for
                by_setting = [_by_setting(part, shape)[-2:] for part in _without_the_penalty(task, state)]
                ends = [*ends, *map(Point, *by_setting)][-2:]

    def _places(self, count: int) -> np.ndarray:
        """Each number of first-order members compiles, so a few numbers serve, filled out with repeats."""
        step = (
            1 << max(0, count.bit_length() - 3, min(count - 1, 3).bit_length()) if self.template.plan.first_order else 1
        )
        return np.arange(-(-count // step) * step) % count

    def _task(self, settings: Sequence[Setting], of_setting: np.ndarray, of_variant: np.ndarray) -> Task:
        variant, totals, spread = take_members((self.rows.variant, self.totals, self.spread), of_variant)
        rows, held_out = replace(self.rows, variant=variant), self.held_out
        if held_out and variant:
            held = as_rows(held_out.rows)
            factors = variant.factors if settings[0].options.score_class_weights else None
            own = replace(held.variant or Variant.of(), index=variant.index, factors=factors)
            held_out = replace(held_out, rows=replace(held, variant=own))
        penalty = stack_members(
            [each.penalty.for_theta(rows.shape[1], rows.intercept) for each in settings], of_setting
        )
        task = make_task(
            rows,
            self.template.problem.likelihood.n_classes,
            penalty if spread is None else penalty.scaled(spread**2, spread),
            settings[0].options,
            totals,
            held_out,
            in_batch=True,
            first_order=stack_members([each.first_order for each in settings], of_setting),
        )
        return replace(task, pooled_totals=self.template.totals)

    def _results(self, task: Task, state: State) -> Results:
        point, nothing = state.point, np.zeros((1, 0, 1))
        log_p = log_evidence(task.problem, point, exact_hessian(task.problem, point.theta)) if self.evidence else np.nan
        numbers = (
            state.verdict.status,
            state.steps,
            state.steps if state.best is None else state.best.step,
            point.value / task.divisor,
            task.totals.weight / task.divisor,
            (state.preconditioner.nullity > 0) & ~(task.implied_penalty.l2[..., :-1] > 0).all(-1, keepdims=True),
            np.isinf(state.gap) & (state.verdict.status == Status.DIVERGED),
            np.where(state.verdict.status == Status.CONVERGED, log_p, np.nan),
        )
        lacking = (task.totals.class_weights == 0) & task.stopping.lacks_a_class
        history = nothing if state.history is None else np.asarray(state.history, float)
        return Results(point.theta, history, lacking[..., 0], *map(np.ravel, numbers))


def _by_setting(array: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return the members' rows as (settings, variants, ...), without any that only filled out the stage."""
    count = shape[0] * shape[1]
    return (array[:count] if len(array) >= count else array.repeat(count, 0)).reshape(*shape, *array.shape[1:])


def _without_the_penalty(task: Task, state: State) -> Point:
    """From that, any setting's point at the same theta costs no pass. Its loss is NaN for a member that failed."""
    (theta, value, gradient), penalty = state.point, task.problem.penalty
    loss = np.where(state.verdict.status == Status.CONVERGED, value - penalty.value(theta), np.nan)
    return Point(theta, loss, gradient - penalty.l2 * theta)


def _after(task: Task, ends: list[Point]) -> WarmStart:
    """Return a start at the last end, with the step to it as L-BFGS's first pair. A variant that failed starts cold."""
    problem, last = task.problem, ends[-1]
    failed = np.isnan(last.value)
    if isinstance(problem, FirthProblem):  # whose penalty is not simply added
        return WarmStart(select(failed, task.cold_start(), last.theta))
    point = when(failed, lambda: problem.evaluate(task.cold_start()), penalised(problem.penalty, *last))
    if len(ends) == 1:
        return WarmStart(point.theta, point)
    step = (last.theta - ends[0].theta) * ~failed
    return WarmStart(point.theta, point, (step, last.gradient - ends[0].gradient + problem.penalty.l2 * step))
