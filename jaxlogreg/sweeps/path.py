"""A batch of exact fits. Settings are walked in order, a stage at a time, and each starts where the last one ended.

A stage solves a few settings on some splits, all at once, with a member for each pair.
"""

import functools
import itertools
import queue
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.control import select, when
from jaxlogreg.data.block import Data
from jaxlogreg.data.rows import Rows
from jaxlogreg.fitting.outcome import reported
from jaxlogreg.fitting.recorder import Recorder
from jaxlogreg.inference.covariance import log_evidence
from jaxlogreg.members import count_members, for_each_member, stack_members, take_members
from jaxlogreg.objective.problem import Point, penalised
from jaxlogreg.progress import Progress
from jaxlogreg.scores.curves import History
from jaxlogreg.scores.held_out import HeldOut
from jaxlogreg.solvers.convergence.precision import float64_would_go_further
from jaxlogreg.solvers.dispatch import find_start, minimise
from jaxlogreg.solvers.firth import FirthProblem
from jaxlogreg.solvers.planning import make_task
from jaxlogreg.solvers.preconditioners.hessian import exact_hessian
from jaxlogreg.solvers.start import initial_theta, with_preconditioner
from jaxlogreg.solvers.state import Ending, WarmStart
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task
from jaxlogreg.solvers.wide import suits_the_span
from jaxlogreg.sweeps.batch import Batch, in_runs
from jaxlogreg.sweeps.few_rows import only_the_rows_in_use, trains_on_few_rows
from jaxlogreg.sweeps.saved_stage import SavedStage
from jaxlogreg.sweeps.settings import Results, Setting, stacked_histories
from jaxlogreg.sweeps.stages import stage_shape
from jaxlogreg.threads import map_in_threads
from jaxlogreg.timing import running_seconds

Stage = Sequence[Setting]
_ROUGH = {"tol": 1e-5, "max_steps": 30}  # closer than any split is to it


def solve_exactly(batch: Batch, settings: list[Setting], progress: Progress) -> Results:
    """Return the fits of settings that differ only in their strengths, which are in `walking_order`."""
    template = batch.task(settings[-1], in_batch=True)
    data, n_splits = template.problem.data, batch.splits.count
    # A callback is called in the caller's thread.
    copies = (
        [data.copied_to(device) for device in batch.devices]
        if isinstance(data, Rows) and not batch.request.callback
        else []
    )
    n_workers = len(copies) or 1
    apart = trains_on_few_rows(batch.splits, template.problem)
    width, at_once = stage_shape(
        template, len(settings), n_splits, n_workers, batch.request.max_members, 1 if apart else batch.most_splits
    )
    # A fit to all the rows would cost more than it saves splits that have few, or that are solved in their span.
    batch = replace(batch, alike=batch.alike and not apart and not suits_the_span(template))
    runs, stages = in_runs(range(n_splits), at_once), in_runs(settings, width)
    paths_for_a_run = -(-n_workers // len(runs))  # so that every worker has one to walk
    paths = in_runs(stages, -(-len(stages) // paths_for_a_run))
    starts = [
        (None, 0.0) if not data.in_memory or _has_begun(batch, first, runs) else _first_theta(batch, template, first)
        for first, *_ in paths
    ]
    idle: queue.SimpleQueue[Data] = queue.SimpleQueue()
    for worker in range(n_workers):
        idle.put(copies[worker] if copies else data)

    def walk(job: tuple[int, Sequence[int]]) -> Results:
        (path, splits), rows, found = job, idle.get(), []
        try:
            with rows.placement.arithmetic():
                walking = _walk(batch, template, rows, splits, paths[path], starts[path])
                for stage in paths[path]:
                    with progress.part(len(stage) * len(splits)):
                        found.append(next(walking))
        finally:
            idle.put(rows)
        return Results.joined(found, axis=0)

    found = list(map_in_threads(walk, list(itertools.product(range(len(paths)), runs)), n_workers))
    results = Results.joined([Results.joined(parts, axis=1) for parts in in_runs(found, len(runs))], axis=0)
    centre, by_setting = np.asarray(template.centre, float), zip(results.theta, settings, strict=True)
    thetas = [reported(theta, centre, batch.on_theta(setting.penalty)) for theta, setting in by_setting]
    return results._replace(theta=np.stack(thetas), seconds=results.seconds / n_workers)


def _walk(
    batch: Batch,
    template: Task,
    rows: Data,
    splits: Sequence[int],
    stages: Sequence[Stage],
    first_theta: tuple[Array | None, Array],
) -> Iterator[Results]:
    """Yield each stage's results. The first starts from `first_theta`, or else from each member's own base rates."""
    own, totals, spread = batch.split(rows, splits)
    held_out = batch.held_out(splits, own)
    if held_out and isinstance(held_out.rows, Rows):
        held_out = replace(held_out, rows=held_out.rows.copied_to(rows.placement.device))
    few = only_the_rows_in_use(own)
    own, pooled_totals = (own, template.totals) if few is None else (few, totals)
    ends: list[Point] = []  # of the last two settings, for each split, with the loss of the rows alone
    ending, passes = None, np.zeros(len(splits))  # that have led up to the last of them
    for settings in stages:
        shape, began = (len(settings), len(splits)), running_seconds()
        of_setting, of_split = np.divmod(np.arange(shape[0] * shape[1]), shape[1])
        saved = SavedStage(batch.checkpoint, [batch.key(setting, split) for setting in settings for split in splits])
        if saved.finished is None:
            penalty = stack_members([batch.on_theta(setting.penalty) for setting in settings], of_setting)
            data, own_totals, own_spread = take_members((own, totals, spread), of_split)
            penalty = penalty if own_spread is None else penalty.scaled(own_spread**2, own_spread)
            task = make_task(data, batch.n_classes, penalty, settings[0].options, own_totals, in_batch=True)
            task = replace(task, pooled_totals=pooled_totals)
            with own.placement.arithmetic():
                if not data.in_memory:
                    task, start, spent = _on_a_stream(batch, task)
                elif ends:
                    start, spent = _after(task, take_members(ends, of_split), ending), 0.0
                else:
                    theta, spent = first_theta
                    start = WarmStart(task.cold_start() if theta is None else theta)
            spent, start = np.ravel(spent) + passes[of_split], saved.resumed(start)
            attempt = functools.partial(_solved, batch, settings, splits, take_members(held_out, of_split), saved)
            ending, histories = attempt(task, start, spent)
            if float64_would_go_further(task, ending):  # and so it would in the stages to come
                own = own.widened()
                task = replace(task, problem=replace(task.problem, data=task.problem.data.widened()))
                # A history is of one run, so a stage that keeps them begins again.
                again = WarmStart(start.theta) if any(histories) else WarmStart(ending.point.theta, steps=ending.steps)
                ending, histories = attempt(task, again, spent)
            with task.problem.data.placement.arithmetic():
                results = _results(task, ending, batch.evidence, running_seconds() - began)
            results = results._replace(history=stacked_histories(histories, len(batch.score_names)))
            saved.finish(results, _without_the_penalty(task, ending), spent + results.steps)
        assert saved.finished is not None
        results, points, spent = saved.finished
        yield Results(*(_by_setting(part, shape) for part in results))
        ends = [*ends, *map(Point, *(_by_setting(part, shape)[-2:] for part in points))][-2:]
        passes = _by_setting(spent, shape)[-1]


def _solved(
    batch: Batch,
    settings: Stage,
    splits: Sequence[int],
    held_out: HeldOut | None,
    saved: SavedStage,
    task: Task,
    start: WarmStart,
    spent: np.ndarray,
) -> tuple[Ending, list[History | None]]:
    """Return a stage's ending and its members' histories, which count from the passes that were `spent` before."""
    histories = [setting.history(batch.score_names, split) for setting in settings for split in splits]
    kept = [history for history in histories if history]
    recorder = Recorder(task, kept, held_out) if kept else None
    if recorder:
        recorder.charge(spent)
    with task.problem.data.placement.arithmetic():
        return minimise(task, start, saved.observer(task, recorder)), histories


def _on_a_stream(batch: Batch, task: Task) -> tuple[Task, WarmStart, Array]:
    """Return a stage's task, its start, and the passes which that has cost.

    Members cannot each hold a sample of a stream. So one serves for the start, and any review reads all the rows.
    """
    start, passes = find_start(task, batch.init)
    start = with_preconditioner(task, start._replace(theta=for_each_member(start.theta, count_members(task))))
    return replace(task, plan=replace(task.plan, sample_size=None)), start._replace(sample=None), passes


def _has_begun(batch: Batch, stage: Stage, runs: list[Sequence[int]]) -> bool:
    """Return whether a checkpoint holds the stage, for all the splits."""
    checkpoint = batch.checkpoint
    return checkpoint is not None and all(checkpoint.saved(batch.key(stage[0], splits[0])) for splits in runs)


def _first_theta(batch: Batch, template: Task, stage: Stage) -> tuple[Array | None, Array]:
    """Return the start of a first stage, and its passes. One rough fit to all the rows serves, if that saves work."""
    middle = stage[len(stage) // 2]
    passes: Array = 0.0
    from_zero = middle.penalty.selects and batch.splits.count == 1 and len(stage) > 1  # as a path begins
    if batch.alike and not from_zero:
        solver = (
            middle.options.solver if template.plan.runner.compiles else "lbfgs"
        )  # so that the refit's programs serve
        task = batch.task(middle._replace(options=replace(middle.options, solver=solver, **_ROUGH)))  # type: ignore[arg-type]
        task = replace(task, plan=replace(task.plan, class_blocks=False))
        start, passes = find_start(task, batch.init)
        ending = minimise(task, start)
        passes = passes + ending.steps + 1
        on_its_way = (ending.status == Status.MAX_STEPS) & ~task.stopping.may_separate
        if on_its_way or ending.status == Status.CONVERGED:
            return ending.point.theta, passes
    return None if batch.init is None else initial_theta(template, batch.init)[0], passes


def _after(task: Task, ends: list[Point], last: Ending | None) -> WarmStart:
    """Return a start at the last end, with whatever else the `last` stage has left that saves work."""
    start = _at_the_last_end(task, ends)
    if last is None:
        return start
    sample = last.sample if count_members(last.sample) == 1 else None
    return start._replace(sample=sample, working_set=last.working_set, span=last.span)


def _at_the_last_end(task: Task, ends: list[Point]) -> WarmStart:
    """Return a start at the last end, with the step to it as L-BFGS's first pair. A split that failed starts cold."""
    problem, last = task.problem, ends[-1]
    failed = np.isnan(last.value)
    if isinstance(problem, FirthProblem):  # whose penalty is not simply added
        return WarmStart(select(failed, task.cold_start(), last.theta))
    point = when(failed, lambda: problem.evaluate(task.cold_start()), penalised(problem.penalty, *last))
    if len(ends) == 1:
        return WarmStart(point.theta, point)
    step = (last.theta - ends[0].theta) * ~failed
    return WarmStart(point.theta, point, (step, last.gradient - ends[0].gradient + problem.penalty.l2 * step))


def _results(task: Task, ending: Ending, evidence: bool, seconds: float) -> Results:
    """Return what a stage's members found, along one axis. They share its `seconds` by the passes that each took."""
    point, status, steps = ending.point, ending.status, ending.steps
    log_p = log_evidence(task.problem, point, exact_hessian(task.problem, point.theta)) if evidence else np.nan
    numbers = (
        status,
        steps,
        steps,
        point.value / task.divisor,
        task.totals.weight / task.divisor,
        (ending.curvature.nullity > 0) & ~(task.problem.penalty.l2[..., :-1] > 0).all(-1, keepdims=True),
        np.zeros(1, bool),
        np.where(status == Status.CONVERGED, log_p, np.nan),
        seconds * (steps + 1) / (steps + 1).sum(),
    )
    lacking = (task.totals.class_weights == 0) & task.stopping.lacks_a_class
    return Results(point.theta, None, lacking[..., 0], *map(np.ravel, numbers))


def _by_setting(array: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return the members' rows, or the one that they share, as (settings, splits, ...)."""
    count = shape[0] * shape[1]
    return (array if len(array) == count else array.repeat(count, 0)).reshape(*shape, *array.shape[1:])


def _without_the_penalty(task: Task, ending: Ending) -> Point:
    """Return the point from which any setting's, at the same theta, costs no pass. A member that failed has NaN."""
    (theta, value, gradient), penalty = ending.point, task.problem.penalty
    loss = np.where(ending.status == Status.CONVERGED, value - penalty.value(theta), np.nan)
    return Point(theta, loss, gradient - penalty.l2 * theta)
