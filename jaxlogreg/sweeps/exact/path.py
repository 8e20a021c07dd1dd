"""A batch of exact fits. Settings are walked in order, a stage at a time, and each starts where the last one ended."""

import itertools
import queue
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.checkpoints.saved_stage import SavedStage
from jaxlogreg.data.block import Data
from jaxlogreg.data.rows import Rows
from jaxlogreg.fitting.outcome import reported
from jaxlogreg.interface.progress_bar import ProgressBar
from jaxlogreg.members import count_members, for_each_member, take_members
from jaxlogreg.objective.problem import Point, penalised
from jaxlogreg.runtime import costs
from jaxlogreg.runtime.control import select, when
from jaxlogreg.runtime.threads import map_in_threads
from jaxlogreg.solvers.dispatch import find_start, minimise
from jaxlogreg.solvers.firth import FirthProblem
from jaxlogreg.solvers.results import Results
from jaxlogreg.solvers.start import with_preconditioner
from jaxlogreg.solvers.state import Ending, WarmStart
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task
from jaxlogreg.solvers.wide import suits_the_span
from jaxlogreg.sweeps.exact.few_rows import trains_on_few_rows
from jaxlogreg.sweeps.exact.isolation import must_be_apart, with_failures_solved_alone
from jaxlogreg.sweeps.exact.stage import SplitRows, solve_stage
from jaxlogreg.sweeps.exact.stage_shape import stage_shape
from jaxlogreg.sweeps.settings import Setting
from jaxlogreg.sweeps.shared_data import SharedData, in_chunks

Stage = Sequence[Setting]
_ROUGH_TOL, _ROUGH_STEPS = 1e-5, 30  # of a rough fit, which is then nearer its optimum than any member is


def solve_exactly(shared_data: SharedData, settings: list[Setting], progress: ProgressBar) -> Results:
    """Return the fits of settings that differ only in their strengths, which are in `walking_order`."""
    template = shared_data.task(settings[-1], in_sweep=True)
    data, n_splits = template.problem.data, shared_data.splits.count
    # A callback is called in the caller's thread.
    copies = (
        [data.copied_to(device) for device in shared_data.devices]
        if isinstance(data, Rows) and not shared_data.request.callback
        else []
    )
    n_workers = len(copies) or 1
    few_rows = trains_on_few_rows(shared_data.splits, template.problem)
    most_splits = 1 if few_rows or must_be_apart(shared_data, template, settings) else shared_data.most_splits
    width, at_once = stage_shape(
        template, len(settings), n_splits, n_workers, shared_data.request.max_members, most_splits
    )
    split_groups, stages = in_chunks(range(n_splits), at_once), in_chunks(settings, width)
    paths_for_a_group = -(-n_workers // len(split_groups))  # so that every worker has one to walk
    paths = in_chunks(stages, -(-len(stages) // paths_for_a_group))
    # A rough fit would show in a curve or an early stop. It would cost more than it saves splits that have few rows,
    # or that are solved in their span.
    fits_roughly = data.in_memory and not (settings[0].depends_on_its_start or few_rows or suits_the_span(template))
    shared_starts = [
        _fit_to_all_rows(shared_data, template, first, split_groups) if fits_roughly else None for first, *_ in paths
    ]
    idle: queue.SimpleQueue[Data] = queue.SimpleQueue()
    for worker in range(n_workers):
        idle.put(copies[worker] if copies else data)

    def walk(job: tuple[int, Sequence[int]]) -> Results:
        (path, splits), worker_rows, found = job, idle.get(), []
        try:
            with worker_rows.placement.arithmetic():
                rows, theta = SplitRows.of(shared_data, worker_rows, template.totals, splits), shared_starts[path]
                if fits_roughly and shared_data.splits.are_folds:
                    theta = _fits_to_each_fold(rows, paths[path][0])
                walking = _walk(rows, paths[path], theta)
                for stage in paths[path]:
                    with progress.part(len(stage) * len(splits)):
                        found.append(next(walking))
        finally:
            idle.put(worker_rows)
        return Results.joined(found, axis=0)

    found = list(map_in_threads(walk, list(itertools.product(range(len(paths)), split_groups)), n_workers))
    results = Results.joined([Results.joined(parts, axis=1) for parts in in_chunks(found, len(split_groups))], axis=0)
    centre, by_setting = np.asarray(template.centre, float), zip(results.theta, settings, strict=True)
    thetas = [reported(theta, centre, shared_data.on_theta(setting.penalty)) for theta, setting in by_setting]
    return results._replace(theta=np.stack(thetas), seconds=results.seconds / n_workers)


def _walk(rows: SplitRows, stages: Sequence[Stage], rough: Array | None) -> Iterator[Results]:
    """Yield each stage's results. The first starts from any `rough` theta: one for each split, or one for all."""
    shared_data, splits = rows.shared_data, rows.splits
    ends: list[Point] = []  # of the last two settings, for each split, with the loss of the rows alone
    ending, passes = None, np.zeros(len(splits))  # that have led up to the last of them
    for settings in stages:
        shape, of_split = (len(settings), len(splits)), rows.split_of_each_member(settings)
        saved = _saved(shared_data, settings, splits)
        if (finished := saved.finished()) is None:
            spent: Array = 0.0
            with rows.data.placement.arithmetic():
                task = rows.task(settings)
                if not rows.data.in_memory:
                    task, start, spent = _on_a_stream(shared_data, task)
                elif ends:
                    start = _after(task, take_members(ends, of_split), ending)
                else:
                    start = rows.own_start(task) if rough is None else WarmStart(take_members(rough, of_split))
            spent, saving = np.ravel(spent) + passes[of_split], None
            if not settings[0].depends_on_its_start:  # any other stage begins again if it was interrupted
                start, saving = saved.resumed(start), saved.observer(task)
            solved = solve_stage(rows, settings, task, start, spent, saving)
            finished, ending = solved.finished, solved.ending
            finished = finished._replace(results=with_failures_solved_alone(rows, settings, finished.results))
            if solved.widened:  # the later stages would need float64 too
                rows = replace(rows, data=rows.data.widened())
            if not solved.called_off:  # another call may have another callback
                saved.finish(finished)
        yield Results(*(_by_setting(part, shape) for part in finished.results))
        ends = [*ends, *map(Point, *(_by_setting(part, shape)[-2:] for part in finished.ends))][-2:]
        passes = _by_setting(finished.passes, shape)[-1]


def _saved(shared_data: SharedData, settings: Stage, splits: Sequence[int]) -> SavedStage:
    return SavedStage(shared_data.checkpoint, [setting.run_key(split) for setting in settings for split in splits])


def _on_a_stream(shared_data: SharedData, task: Task) -> tuple[Task, WarmStart, Array]:
    """Return a stage's task, its start, and the passes which that has cost.

    Members cannot each hold a sample of a stream. So one serves for the start, and any review reads all the rows.
    """
    start, passes = find_start(task, shared_data.init)
    start = with_preconditioner(task, start._replace(theta=for_each_member(start.theta, count_members(task))))
    return replace(task, plan=replace(task.plan, sample_size=None)), start._replace(sample=None), passes


def _fit_to_all_rows(
    shared_data: SharedData, template: Task, stage: Stage, split_groups: list[Sequence[int]]
) -> Array | None:
    """Return a rough fit to all the rows, for a first stage that is of those rows or of their resamples."""
    middle = stage[len(stage) // 2]
    from_zero = middle.penalty.selects and shared_data.splits.count == 1 and len(stage) > 1  # as a path begins
    if (
        not shared_data.splits.near_all_rows
        or from_zero
        or all(_saved(shared_data, stage, splits).has_begun for splits in split_groups)
    ):
        return None
    solver = middle.options.solver if template.plan.runner.compiles else "lbfgs"  # so that the refit's programs serve
    options = replace(middle.options, solver=solver, tol=_ROUGH_TOL, max_steps=_ROUGH_STEPS)
    task = shared_data.task(middle._replace(options=options))
    theta, usable = _fitted_roughly(task, find_start(task, shared_data.init)[0])
    return theta if usable else None


def _fits_to_each_fold(rows: SplitRows, stage: Stage) -> Array | None:
    """Return a rough fit of a first stage's middle setting to each fold, if enough settings share it to repay it."""
    middle = stage[len(stage) // 2]
    compiles = not rows.data.placement.on_host  # a program for each number of members
    if (
        len(stage) < costs.SETTINGS_WORTH_A_ROUGH_FIT
        or compiles
        or _saved(rows.shared_data, stage, rows.splits).has_begun
    ):
        return None
    options = replace(middle.options, tol=_ROUGH_TOL, max_steps=_ROUGH_STEPS)
    task = rows.task([middle._replace(options=options)])
    start = rows.own_start(task)
    theta, usable = _fitted_roughly(task, start)
    return select(usable, theta, start.theta)


def _fitted_roughly(task: Task, start: WarmStart) -> tuple[Array, Array]:
    """Return (theta, whether it is at an optimum or on its way to one)."""
    ending = minimise(replace(task, plan=task.plan.without_class_blocks()), start)
    on_its_way = (ending.status == Status.MAX_STEPS) & ~task.stopping.may_separate
    return ending.point.theta, on_its_way | (ending.status == Status.CONVERGED)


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


def _by_setting(array: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return the members' entries as (settings, splits, ...)."""
    return array.reshape(*shape, *array.shape[1:])
