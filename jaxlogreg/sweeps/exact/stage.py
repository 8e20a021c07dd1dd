"""One stage of a sweep of exact fits: a few settings on some splits, solved at once, with a member for each pair."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.checkpoints.saved_stage import Finished
from jaxlogreg.data.block import Data
from jaxlogreg.data.rows import Rows
from jaxlogreg.fitting.recorder import Recorder
from jaxlogreg.inference.covariance import log_evidence
from jaxlogreg.members import stack_members, take_members
from jaxlogreg.objective.problem import Point, Totals
from jaxlogreg.runtime.timing import running_seconds
from jaxlogreg.scores.curves import tables_of
from jaxlogreg.scores.held_out import HeldOut
from jaxlogreg.solvers.convergence.second_attempt import continued_if_needed, leaving_steps_in_reserve
from jaxlogreg.solvers.dispatch import minimise
from jaxlogreg.solvers.planning import make_task
from jaxlogreg.solvers.preconditioners.hessian import exact_hessian
from jaxlogreg.solvers.results import Results
from jaxlogreg.solvers.start import initial_theta
from jaxlogreg.solvers.state import Ending, Observer, WarmStart
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task
from jaxlogreg.sweeps.exact.few_rows import only_the_rows_in_use
from jaxlogreg.sweeps.settings import Setting
from jaxlogreg.sweeps.shared_data import SharedData


@dataclass(frozen=True)
class SplitRows:
    """The rows of some consecutive splits. The arrays have a member for each split."""

    shared_data: SharedData
    splits: Sequence[int]
    data: Data
    totals: Totals
    pooled_totals: Totals  # of the rows on which the splits measure the first preconditioner that they share
    spread: np.ndarray | None
    held_out: HeldOut | None

    @classmethod
    def of(cls, shared_data: SharedData, rows: Data, all_totals: Totals, splits: Sequence[int]) -> "SplitRows":
        """Return the splits of `rows`, a worker's copy of the shared rows, whose totals are `all_totals`."""
        data, totals, spread = shared_data.split(rows, splits)
        held_out = shared_data.held_out(splits, data)
        if held_out and isinstance(held_out.rows, Rows):
            held_out = replace(held_out, rows=held_out.rows.copied_to(rows.placement.device))
        data = only_the_rows_in_use(data) or data
        return cls(shared_data, splits, data, totals, all_totals if len(splits) > 1 else totals, spread, held_out)

    def only(self, index: int) -> "SplitRows":
        """Return the split at one index among these."""
        data, totals, spread, held_out = take_members((self.data, self.totals, self.spread, self.held_out), [index])
        return SplitRows(self.shared_data, [self.splits[index]], data, totals, totals, spread, held_out)

    def split_of_each_member(self, settings: Sequence[Setting]) -> np.ndarray:
        """Return the index of each member's split among these. Splits change faster than settings do."""
        return np.tile(np.arange(len(self.splits)), len(settings))

    def task(self, settings: Sequence[Setting]) -> Task:
        """Return the task of a stage."""
        of_setting = np.arange(len(settings)).repeat(len(self.splits))
        penalty = stack_members([self.shared_data.on_theta(setting.penalty) for setting in settings], of_setting)
        data, totals, spread = take_members((self.data, self.totals, self.spread), self.split_of_each_member(settings))
        penalty = penalty if spread is None else penalty.scaled(spread**2, spread)
        n_classes, components = self.shared_data.n_classes, self.shared_data.components_for(settings)
        task = make_task(data, n_classes, penalty, settings[0].options, totals, in_sweep=True, components=components)
        return replace(task, pooled_totals=self.pooled_totals)

    def own_start(self, task: Task) -> WarmStart:
        """Return a stage's start at `init`, for the members that it suits, and otherwise at their own base rates."""
        return WarmStart(initial_theta(task, self.shared_data.init)[0])


@dataclass(frozen=True)
class Solved:
    """A stage in which every member has a status."""

    finished: Finished
    ending: Ending
    widened: bool  # whether it went on in float64
    stopped_by_callback: bool  # whether a callback stopped one of its members


def solve_stage(
    rows: SplitRows,
    settings: Sequence[Setting],
    task: Task,
    start: WarmStart,
    spent: np.ndarray,
    saving: Observer | None = None,
) -> Solved:
    """Return the stage once each member has a verdict. Their histories count from the passes `spent` on the start."""
    shared_data, began = rows.shared_data, running_seconds()
    labels = [setting.label(split) for setting in settings for split in rows.splits]
    options = settings[0].options
    history = options.new_history(shared_data.score_names, labels)
    observer = saving
    if history:
        held_out = take_members(rows.held_out, rows.split_of_each_member(settings))
        observer = Recorder(task, history, held_out, options.record)
        observer.add_passes(spent)

    def in_float64() -> Task:
        return replace(task, problem=replace(task.problem, data=task.problem.data.widened()))

    with task.problem.data.placement.arithmetic():
        ending = minimise(leaving_steps_in_reserve(task), start, observer)
    last_task, ending = continued_if_needed(task, ending, observer, in_float64)
    with last_task.problem.data.placement.arithmetic():
        results = _results(last_task, ending, shared_data.evidence, running_seconds() - began)
    results = results._replace(history=tables_of(history, len(labels), options.columns(shared_data.score_names)))
    finished = Finished(results, _without_the_penalty(last_task, ending), spent + results.steps)
    finished = jax.tree.map(lambda part: part if len(part) > 1 else part.repeat(len(labels), 0), finished)
    return Solved(finished, ending, last_task is not task, bool(history and history.stopped_by_callback.any()))


def _results(task: Task, ending: Ending, evidence: bool, seconds: float) -> Results:
    """Return what a stage's members found, along one axis. They share its `seconds` by the passes that each took."""
    point, status, steps = ending.point, ending.status, ending.steps
    log_p: Array = np.nan
    if evidence:
        log_p = log_evidence(task.problem, point, exact_hessian(task.problem, point.theta))
    has_a_ridge = (task.problem.penalty.l2[..., :-1] > 0).all(-1, keepdims=True)
    numbers = {
        "status": status,
        "steps": steps,
        "best_step": steps,
        "objective": point.value / task.divisor,
        "weight": task.totals.weight / task.divisor,
        "collinear": (ending.curvature.nullity > 0) & ~has_a_ridge,
        "blown_up": np.zeros(1, bool),
        "log_evidence": np.where(status == Status.CONVERGED, log_p, np.nan),
        "seconds": seconds * (steps + 1) / (steps + 1).sum(),
    }
    lacking = (task.totals.class_weights == 0) & task.stopping.lacks_a_class
    return Results(point.theta, None, lacking[..., 0], **{name: np.ravel(part) for name, part in numbers.items()})


def _without_the_penalty(task: Task, ending: Ending) -> Point:
    """Return the loss of the rows and its gradient at the last theta, or a NaN loss for a member that failed.

    The next stage starts there, and needs only to add its own penalty, which costs no pass.
    """
    (theta, value, gradient), penalty = ending.point, task.problem.penalty
    loss = np.where(ending.status == Status.CONVERGED, value - penalty.value(theta), np.nan)
    return Point(theta, loss, gradient - penalty.l2 * theta)
