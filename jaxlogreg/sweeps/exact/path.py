"""A sweep of exact fits, in which each fit starts from the optimum of a neighbouring setting.

A member is one setting on one split of the rows. A stage is a few consecutive settings whose members are solved
together. A path is a sequence of stages, each of which starts where the previous one ended.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.checkpoints.saved_stage import Finished, SavedStage
from jaxlogreg.data.block import Data
from jaxlogreg.data.rows import Rows
from jaxlogreg.fitting.outcome import reported
from jaxlogreg.interface.progress_bar import ProgressBar
from jaxlogreg.members import count_members, for_each_member, take_members
from jaxlogreg.objective.problem import Point, Totals, penalised
from jaxlogreg.runtime import costs
from jaxlogreg.runtime.chunks import in_chunks
from jaxlogreg.runtime.control import select, when
from jaxlogreg.runtime.threads import Pool, cpu_cores, map_in_threads, sharing_cores
from jaxlogreg.solvers.dispatch import find_start, minimise
from jaxlogreg.solvers.firth import FirthProblem
from jaxlogreg.solvers.methods.low_rank_newton import LowRankNewton
from jaxlogreg.solvers.results import Results
from jaxlogreg.solvers.start import with_preconditioner
from jaxlogreg.solvers.state import Ending, Observer, WarmStart
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task
from jaxlogreg.solvers.wide import suits_the_span
from jaxlogreg.sweeps.exact.few_rows import trains_on_few_rows
from jaxlogreg.sweeps.exact.isolation import must_be_apart, with_failures_solved_alone
from jaxlogreg.sweeps.exact.stage import Solved, SplitRows, solve_stage
from jaxlogreg.sweeps.exact.stage_shape import stage_shape
from jaxlogreg.sweeps.settings import Setting
from jaxlogreg.sweeps.shared_data import SharedData

Stage = Sequence[Setting]

# A rough fit is only a start. At this tolerance it is nearer to its own optimum than to that of any member.
_ROUGH_TOL = 1e-5
_ROUGH_STEPS = 30

# A path is extrapolated over at most this factor in l2, and at most this many times its last step.
_FURTHEST_EXTRAPOLATION = 10
_MOST_STEPS_EXTRAPOLATED = 10


class _Job(NamedTuple):
    """One path on one group of splits. Jobs are independent, so workers can take them in any order."""

    stages: Sequence[Stage]
    splits: Sequence[int]
    shared_start: Array | None  # a rough fit to all the rows
    starts_from_each_fold: bool  # whether a rough fit to each fold should be tried


class _PathSoFar(NamedTuple):
    """What the earlier stages of a path leave for the next stage. The arrays have an entry for each split."""

    ends: list[Point]  # the optima of the last two settings, with the loss and gradient of the rows alone
    ridges: list[float]  # the strengths of l2 in those two settings
    passes: np.ndarray  # the passes that have led up to the last optimum
    ending: Ending | None  # of the last stage that was solved in this call, and not read from a checkpoint


def solve_exactly(shared_data: SharedData, settings: list[Setting], progress: ProgressBar) -> Results:
    """Return the fit of each setting to each split, in arrays whose leading axes are (settings, splits).

    The settings differ only in the strengths of their penalties, and are in `walking_order`.
    """
    template = shared_data.task(settings[-1], in_sweep=True)
    copies = Pool(_rows_for_each_worker(shared_data, template))
    n_workers = copies.size
    few_rows = trains_on_few_rows(shared_data.splits, template.problem)
    paths, split_groups = _divide_the_work(shared_data, template, settings, n_workers, few_rows)

    fits_roughly = _rough_fit_helps(template, settings[0], few_rows)
    starts_from_each_fold = fits_roughly and shared_data.splits.are_folds
    jobs = []
    for stages in paths:
        shared_start = _fit_to_all_rows(shared_data, template, stages[0], split_groups) if fits_roughly else None
        for splits in split_groups:
            jobs.append(_Job(stages, splits, shared_start, starts_from_each_fold))

    solve_job = functools.partial(_solve_job, shared_data, copies, template.totals, progress)
    with sharing_cores(min(n_workers, len(jobs))):
        by_job = list(map_in_threads(solve_job, jobs, n_workers))
    by_path = [Results.joined(parts, axis=1) for parts in in_chunks(by_job, len(split_groups))]
    results = Results.joined(by_path, axis=0)

    centre = np.asarray(template.centre, float)
    thetas = [
        reported(theta, centre, shared_data.on_theta(setting.penalty))
        for theta, setting in zip(results.theta, settings, strict=True)
    ]
    return results._replace(theta=np.stack(thetas), seconds=results.seconds / n_workers)


# Dividing the work
# -----------------


def _rows_for_each_worker(shared_data: SharedData, template: Task) -> list[Data]:
    """Return the rows of each worker: a copy on each device of a mesh, or the same rows for each of some threads.

    Other passes share themselves among the cores. Newton-CG's products do not, so its splits are shared instead.
    """
    data, n_splits = template.problem.data, shared_data.splits.count
    needs_callers_thread = bool(shared_data.request.callback)
    if needs_callers_thread or not isinstance(data, Rows):
        return [data]
    if shared_data.devices:
        return [data.copied_to(device) for device in shared_data.devices]
    if not isinstance(template.method, LowRankNewton):
        return [data]
    worth_having = math.sqrt(data.work._replace(members=n_splits).seconds() / costs.SECONDS_OF_PYTHON_IN_AN_ITERATION)
    return [data] * max(1, min(cpu_cores(), n_splits, int(worth_having)))


def _divide_the_work(
    shared_data: SharedData, template: Task, settings: list[Setting], n_workers: int, few_rows: bool
) -> tuple[list[Sequence[Stage]], list[Sequence[int]]]:
    """Return (the paths, the groups of splits that are solved together). Each path is solved on each group."""
    n_splits = shared_data.splits.count
    one_split_at_a_time = few_rows or must_be_apart(shared_data, template, settings)
    most_splits = 1 if one_split_at_a_time else shared_data.most_splits
    settings_at_once, splits_at_once = stage_shape(
        template, len(settings), n_splits, n_workers, shared_data.request.max_members, most_splits
    )
    split_groups = in_chunks(range(n_splits), splits_at_once)
    # In a grid that has been extended, the new settings have stages of their own, and the old are not solved again.
    by_progress = itertools.groupby(settings, lambda each: _saved_stage(shared_data, [each], range(n_splits)).has_ended)
    stages = [stage for _, alike in by_progress for stage in in_chunks(list(alike), settings_at_once)]

    # A longer path has more warm starts, so the stages are cut into only as many paths as give every worker a job.
    n_paths = math.ceil(n_workers / len(split_groups))
    paths = in_chunks(stages, math.ceil(len(stages) / n_paths))
    return paths, split_groups


def _solve_job(
    shared_data: SharedData, copies: Pool[Data], totals: Totals, progress: ProgressBar, job: _Job
) -> Results:
    """Return the results of a job, which has one of the `copies` of the rows to itself until it ends."""
    with copies.borrowed() as data, data.placement.arithmetic():
        rows = SplitRows.of(shared_data, data, totals, job.splits)
        rough_theta = job.shared_start
        if job.starts_from_each_fold:
            rough_theta = _fits_to_each_fold(rows, job.stages[0])
        return _solve_path(rows, job.stages, rough_theta, progress)


# One path
# --------


def _solve_path(rows: SplitRows, stages: Sequence[Stage], rough_theta: Array | None, progress: ProgressBar) -> Results:
    """Solve the stages in order, or read them from the checkpoint, and return their results as (settings, splits).

    The first stage starts from `rough_theta`, if there is one. It has a member for each split, or one for them all.
    """
    n_splits = len(rows.splits)
    so_far = _PathSoFar(ends=[], ridges=[], passes=np.zeros(n_splits), ending=None)
    by_stage = []
    for settings in stages:
        with progress.section(len(settings) * n_splits):
            saved = _saved_stage(rows.shared_data, settings, rows.splits)
            finished = saved.finished()
            if finished is None:
                task, start, spent = _prepare_stage(rows, settings, so_far, rough_theta)
                with _saving_each_step(saved, settings, task, start) as (start, saving):
                    solved = solve_stage(rows, settings, task, start, spent, saving)
                finished = _finish_and_save(rows, settings, solved, saved)
                so_far = so_far._replace(ending=solved.ending)
                if solved.widened:  # the later stages would need float64 too
                    rows = replace(rows, data=rows.data.widened())
        by_stage.append(Results(*(_by_setting(field, len(settings), n_splits) for field in finished.results)))
        so_far = _extended_by(so_far, finished, settings, n_splits)
    return Results.joined(by_stage, axis=0)


@contextmanager
def _saving_each_step(
    saved: SavedStage, settings: Stage, task: Task, start: WarmStart
) -> Iterator[tuple[WarmStart, Observer | None]]:
    """Give a stage's start, with any parameters that the checkpoint has, and an observer that saves each step."""
    if settings[0].depends_on_its_start:  # if such a stage is interrupted it must begin again, so nothing is saved yet
        yield start, None
        return
    start = saved.resumed(start)
    with saved.observing(task) as saving:
        yield start, saving


def _finish_and_save(rows: SplitRows, settings: Stage, solved: Solved, saved: SavedStage) -> Finished:
    """Return a stage's results, once any fold that failed has been solved alone, and give them to the checkpoint."""
    results = with_failures_solved_alone(rows, settings, solved.finished.results)
    finished = solved.finished._replace(results=results)
    if not solved.stopped_by_callback:  # a later call may have a callback that lets the stage go on
        saved.finish(finished)
    return finished


def _prepare_stage(
    rows: SplitRows, settings: Stage, so_far: _PathSoFar, rough_theta: Array | None
) -> tuple[Task, WarmStart, np.ndarray]:
    """Return (a stage's task, its start, the passes that each member has spent to reach that start)."""
    split_of_member = rows.split_of_each_member(settings)
    spent = so_far.passes[split_of_member]
    with rows.data.placement.arithmetic():
        task = rows.task(settings)
        if not rows.data.in_memory:
            task, start, passes = _start_on_a_stream(rows.shared_data, task)
            spent = np.ravel(passes) + spent
        elif so_far.ends:
            start = _start_after_stage(task, take_members(so_far.ends, split_of_member), so_far.ending)
            if isinstance(task.method, LowRankNewton) and start.pair:
                start = _further_along_the_path(start, so_far.ridges, settings, len(rows.splits))
        elif rough_theta is not None:
            start = WarmStart(take_members(rough_theta, split_of_member))
        else:
            start = rows.own_start(task)
    return task, start, spent


def _extended_by(so_far: _PathSoFar, stage: Finished, settings: Stage, n_splits: int) -> _PathSoFar:
    """Return the path with the optima and the passes of one more stage."""
    n_settings, ridges = len(settings), [setting.strengths[1] for setting in settings[-2:]]
    thetas, losses, gradients = (_by_setting(part, n_settings, n_splits) for part in stage.ends)
    latest = list(map(Point, thetas[-2:], losses[-2:], gradients[-2:]))
    passes = _by_setting(stage.passes, n_settings, n_splits)[-1]
    return so_far._replace(ends=[*so_far.ends, *latest][-2:], ridges=[*so_far.ridges, *ridges][-2:], passes=passes)


def _saved_stage(shared_data: SharedData, settings: Stage, splits: Sequence[int]) -> SavedStage:
    """Return what the checkpoint holds of a stage. Without a checkpoint, the result holds and saves nothing."""
    if shared_data.checkpoint is None:
        return SavedStage(None, [])
    keys = [setting.run_key(split) for setting in settings for split in splits]
    return SavedStage(shared_data.checkpoint, keys)


def _by_setting(array: np.ndarray, n_settings: int, n_splits: int) -> np.ndarray:
    """Return an array of a stage's members, (M, ...), as (settings, splits, ...)."""
    return array.reshape(n_settings, n_splits, *array.shape[1:])


# The start of a stage
# --------------------


def _start_after_stage(task: Task, ends: list[Point], last: Ending | None) -> WarmStart:
    """Return a start at the previous setting's optimum, with the `last` stage's sample, working set and span."""
    start = _start_at_last_optimum(task, ends)
    if last is None:
        return start
    sample = last.sample if count_members(last.sample) == 1 else None
    return start._replace(sample=sample, working_set=last.working_set, span=last.span)


def _start_at_last_optimum(task: Task, ends: list[Point]) -> WarmStart:
    """Return a start at the previous setting's optimum, whose objective and gradient are known without a pass.

    The step between the last two optima is L-BFGS's first pair. A split whose previous fit failed starts cold.
    """
    problem = task.problem
    last = ends[-1]
    failed = np.isnan(last.value)
    if isinstance(problem, FirthProblem):  # Firth's penalty depends on the rows, so it cannot simply be added
        return WarmStart(select(failed, task.cold_start(), last.theta))
    point = when(failed, lambda: problem.evaluate(task.cold_start()), penalised(problem.penalty, *last))
    if len(ends) == 1:
        return WarmStart(point.theta, point)
    step = (last.theta - ends[0].theta) * ~failed
    gradient_change = last.gradient - ends[0].gradient + problem.penalty.l2 * step
    return WarmStart(point.theta, point, (step, gradient_change))


def _further_along_the_path(start: WarmStart, ridges: list[float], settings: Stage, n_splits: int) -> WarmStart:
    """Return a start that continues the step between the last two optima, as if they were linear in the log of l2.

    L-BFGS takes that step as its first pair. Newton-CG has no pairs, and this saves it a fifth of its products.
    """
    assert start.pair is not None
    earlier, last = ridges
    own = np.repeat([setting.strengths[1] for setting in settings], n_splits)[:, None, None]
    distance = np.log(np.minimum(last / own, _FURTHEST_EXTRAPOLATION))
    multiple = np.nan_to_num(distance / np.log(earlier / last), posinf=0).clip(0, _MOST_STEPS_EXTRAPOLATED)
    return WarmStart(start.theta + 0.9 * multiple * start.pair[0])


def _start_on_a_stream(shared_data: SharedData, task: Task) -> tuple[Task, WarmStart, Array]:
    """Return (the task of a stage on a stream, its start, the passes that finding the start has cost).

    The members cannot each hold a sample of a stream. So one sample serves for the start, and any later measurement of
    the preconditioner reads all the rows.
    """
    start, passes = find_start(task, shared_data.init)
    start = start._replace(theta=for_each_member(start.theta, count_members(task)))
    start = with_preconditioner(task, start)
    without_sampling = replace(task, plan=replace(task.plan, sample_size=None))
    return without_sampling, start._replace(sample=None), passes


# Rough fits, from which a path's first stage starts
# --------------------------------------------------


def _rough_fit_helps(template: Task, setting: Setting, few_rows: bool) -> bool:
    """Return whether the first stage of a path may start from a rough fit."""
    if not template.problem.data.in_memory:
        return False
    if setting.depends_on_its_start:  # the rough fit would show in a history, or in a fit that stops early
        return False
    # A rough fit costs more than it saves if the splits have few rows, or are solved in the span of their rows.
    return not (few_rows or suits_the_span(template) or template.problem.components)


def _fit_to_all_rows(
    shared_data: SharedData, template: Task, stage: Stage, split_groups: list[Sequence[int]]
) -> Array | None:
    """Return a rough fit of the stage's middle setting to all the rows, or None if the stage should not start there."""
    if not shared_data.splits.may_start_from_all_rows:
        return None
    middle = stage[len(stage) // 2]
    if middle.penalty.selects and shared_data.splits.count == 1 and len(stage) > 1:  # a lasso path begins near zero
        return None
    if all(_saved_stage(shared_data, stage, splits).has_begun for splits in split_groups):
        return None
    # Where solvers are compiled, the setting's own solver is kept, so that the refit can use the same programs.
    solver = middle.options.solver if template.plan.runner.compiles else "lbfgs"
    task = shared_data.task(_rough_setting(middle, solver))
    start, _ = find_start(task, shared_data.init)
    theta, usable = _fit_roughly(task, start)
    return theta if usable else None


def _fits_to_each_fold(rows: SplitRows, stage: Stage) -> Array | None:
    """Return a rough fit of the stage's middle setting to each fold, or None if that would not save work."""
    if len(stage) < costs.SETTINGS_WORTH_A_ROUGH_FIT:
        return None
    if not rows.data.placement.on_host:  # a device would compile another program for this number of members
        return None
    if _saved_stage(rows.shared_data, stage, rows.splits).has_begun:
        return None
    middle = stage[len(stage) // 2]
    task = rows.task([_rough_setting(middle, middle.options.solver)])
    start = rows.own_start(task)
    theta, usable = _fit_roughly(task, start)
    return select(usable, theta, start.theta)


def _rough_setting(setting: Setting, solver: Any) -> Setting:
    """Return the setting with the given solver, a loose tolerance and few steps."""
    options = replace(setting.options, solver=solver, tol=_ROUGH_TOL, max_steps=_ROUGH_STEPS)
    return setting._replace(options=options)


def _fit_roughly(task: Task, start: WarmStart) -> tuple[Array, Array]:
    """Return (theta, whether each member is at an optimum or on its way to one)."""
    plan = task.plan.without_class_blocks()
    ending = minimise(replace(task, plan=plan), start)
    on_its_way = (ending.status == Status.MAX_STEPS) & ~task.stopping.may_separate
    return ending.point.theta, on_its_way | (ending.status == Status.CONVERGED)
