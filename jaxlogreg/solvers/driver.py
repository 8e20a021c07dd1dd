"""The one loop that steps every solver, on every kind of data.

A fit is a series of rounds. In each the solver steps with one preconditioner until it seems to have arrived,
or slows down. Then the preconditioner is measured afresh, and the guards decide whether it has arrived.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, in_dtype, is_traced, put, xp
from jaxlogreg.control import any_member, when, while_loop
from jaxlogreg.data.block import Data, Sample
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.programs import fetch, in_xla
from jaxlogreg.solvers.guards import curvature_collapsed, draw_sample, still_moving
from jaxlogreg.solvers.line_search import LineSearch
from jaxlogreg.solvers.preconditioners.base import Preconditioner
from jaxlogreg.solvers.preconditioners.by_class import ClassBlocks
from jaxlogreg.solvers.problem import Point
from jaxlogreg.solvers.state import Search
from jaxlogreg.solvers.stopping import RUNNING, Findings, StoppingRule, Watch, headway, start_watch, verdict
from jaxlogreg.solvers.task import Task

Observer = Callable[[Search], None]  # called after each step of a solver that is not first-order
_STALE_MARGIN = 0.6  # aim inside the tolerance, so that a fresh preconditioner seldom disagrees


class WorkingSet(NamedTuple):
    columns: np.ndarray
    data: Data  # on those columns


class Start(NamedTuple):
    theta: Array
    sample: "Sample | None"  # None stands for all the rows
    preconditioner: Preconditioner
    scale: Array = np.float32(1)  # see `Solver.init`
    point: Point | None = None  # at theta, if it is known
    pair: tuple[Array, Array] | None = None  # an earlier step, and the change in the gradient along it
    after: "Run | None" = None  # whose count of steps and history go on


class Run(NamedTuple):
    search: Search
    history: Array
    sample: "Sample | None"
    preconditioner: Preconditioner
    watch: Watch
    within: WorkingSet | None = None  # the only columns that the preconditioner knows: see `working_set`


def minimise(task: Task, start: Start, observe: Observer | None = None) -> Run:
    if task.solver.first_order:
        return _minimise_in_xla(task, start)
    search, history = begin(task, start)
    run = Run(
        search,
        history,
        start.sample,
        start.preconditioner,
        start_watch(search.point, task.stopping, task.implied_penalty),
    )
    if task.plan.by_class and not is_traced(run):
        run = _by_class_if_slow(task, run, observe)
    return _in_rounds(task, run, observe)


def begin(task: Task, start: Start) -> tuple[Search, Array]:
    """(the search at its start, the history of it)"""
    point = start.point or task.problem.evaluate(start.theta, task.solver.autodiff)
    history = np.full(task.history[1] + 1, np.nan, point.value.dtype)  # the last place takes what is not kept
    search = task.solver.init(point, start.scale)
    if start.pair and isinstance(task.solver, LineSearch):
        search = task.solver.taught(search, *start.pair, start.preconditioner, task.problem.penalty)
    search = task.solver.aim(search, start.preconditioner, task.problem.penalty)
    search = _pause_if_done(task, search, start.preconditioner)
    if start.after is None:
        return search, put(history, 0, point.value)
    steps = start.after.search.steps
    return search._replace(steps=steps, paused=search.paused | (steps >= task.stopping.max_steps)), start.after.history


def descend(
    task: Task, search: Search, history: Array, preconditioner: Preconditioner, observe: Observer | None = None
) -> tuple[Search, Array]:
    """Step until the solver pauses."""
    problem, solver, stopping, every = task.problem, task.solver, task.stopping, task.history[0]

    def step(state: tuple[Search, Array]) -> tuple[Search, Array]:
        search, history = solver.propose(state[0], problem, stopping.max_steps), state[1]
        found = problem.evaluate(search.trial, solver.autodiff)
        search = solver.step(
            search, found, preconditioner, problem.penalty, stopping.noise(search.point, preconditioner)
        )
        if len(history) > 1:
            place = xp.where(search.steps % every == 0, xp.minimum(search.steps // every, len(history) - 1), -1)
            history = put(history, place, search.point.value)
        if observe:
            observe(search)
        return search if search.paused is np.True_ else _pause_if_done(task, search, preconditioner), history

    return while_loop(lambda state: ~state[0].paused, step, (search, history))


def _in_rounds(task: Task, run: Run, observe: Observer | None) -> Run:
    def one_round(run: Run) -> Run:
        search, history = descend(task, run.search, run.history, run.preconditioner, observe)
        return _review(task, run._replace(search=search, history=history))

    return while_loop(lambda run: run.watch.status == RUNNING, one_round, run)


def _minimise_in_xla(task: Task, start: Start) -> Run:
    """For steps so many and so small that Python would be the cost. The rule's state never leaves the device."""
    dtype = task.problem.data.dtype
    search, history = in_xla(begin, (), *in_dtype((task, start._replace(sample=None)), dtype))
    traced = is_traced(search)
    watch = start_watch(search.point if traced else fetch(search.point), task.stopping, task.implied_penalty)
    run = Run(search, history, start.sample, start.preconditioner, watch)
    if traced:
        return _in_rounds(task, run, None)
    work, run = search.work, run._replace(search=fetch(search._replace(work=None)), history=None)
    while any_member(running := run.watch.status == RUNNING):
        search = in_dtype(run.search._replace(paused=run.search.paused | ~running), dtype)._replace(work=work)
        search, history = in_xla(
            descend, (), in_dtype(task, dtype), search, history, in_dtype(run.preconditioner, dtype)
        )
        work, run = search.work, run._replace(search=fetch(search._replace(work=None)))
        run = when(running, lambda: _review(task, run), run)  # noqa: B023
    return run._replace(history=fetch(history))


def _by_class_if_slow(task: Task, run: Run, observe: Observer | None) -> Run:
    """The fits that slow down before they arrive are finished with a block for each class."""
    stopping, penalty, running = task.stopping, task.problem.penalty, run.watch.status == RUNNING
    state = run.search, run.history
    search, history = when(running, lambda: descend(task, *state, run.preconditioner, observe), state)
    run = run._replace(search=search, history=history)

    def by_class() -> Run:
        finer = replace(task, plan=replace(task.plan, preconditioner=ClassBlocks, sample_size=None))
        preconditioner = finer.measure(None, search.point.theta)
        start = Start(search.point.theta, None, preconditioner, point=search.point, after=run)
        found = _in_rounds(finer, Run(*begin(finer, start), None, preconditioner, run.watch), observe)
        return found._replace(sample=run.sample, preconditioner=run.preconditioner)

    slow = (
        running
        & ~stopping.reached(search, run.preconditioner, penalty)
        & (search.steps < stopping.max_steps)
        & ~stopping.may_separate
    )
    return when(slow & (search.gap > 1e3 * stopping.floor(search.point, run.preconditioner)), by_class, run)


def _review(task: Task, run: Run) -> Run:
    """Of a search that has paused: a fresh preconditioner if that is called for, and a verdict."""
    plan, stopping, penalty, search = task.plan, task.stopping, task.problem.penalty, run.search
    theta = search.point.theta
    needs = _needs(stopping, penalty, search, run.preconditioner, run.watch, np.bool_(plan.cheap_preconditioner))
    remeasure = needs.preconditioner
    if not plan.cheap_preconditioner:
        remeasure = when(
            needs.check, lambda: curvature_collapsed(task.on(run.sample), theta, run.preconditioner), remeasure
        )

    def remeasured() -> tuple[Search, "Sample | None", Preconditioner]:
        if run.sample is None:
            sample, preconditioner = None, task.measure(None, theta)
        else:
            sample, preconditioner = _measure_on_sample(
                task, theta, run.sample, run.preconditioner, redraw=needs.sample
            )
        aimed = task.solver.aim(search, preconditioner, penalty)
        return aimed._replace(paused=xp.isnan(aimed.gap)), sample, preconditioner

    search, sample, preconditioner = when(remeasure, remeasured, (search, run.sample, run.preconditioner))
    if (watch := headway(run.watch, stopping, search)) and not task.solver.first_order:
        return Run(search, run.history, sample, preconditioner, watch)
    findings = _inspect(task, search, sample, preconditioner, fresh=np.True_ if sample is None else needs.sample)
    watch = verdict(run.watch, stopping, search, preconditioner, findings, np.bool_(task.solver.first_order))
    return Run(search, run.history, sample, preconditioner, watch)


def _measure_on_sample(
    task: Task, theta: Array, sample: Sample, old: Preconditioner, redraw: Array
) -> tuple[Sample, Preconditioner]:
    """With `redraw`, a second turn measures on rows drawn by what the first found. As a loop, it is compiled once."""

    def turn(state: tuple[Array, Sample, Preconditioner]) -> tuple[Array, Sample, Preconditioner]:
        count, sample, preconditioner = state
        sample = when(
            count > 0, lambda: draw_sample(task.on(None), theta, preconditioner, task.plan.sample_size or 0), sample
        )
        return count + 1, sample, task.measure(sample, theta)

    return while_loop(lambda state: (state[0] == 0) | ((state[0] == 1) & redraw), turn, (np.int32(0), sample, old))[1:]


def _inspect(
    task: Task, search: Search, sample: "Sample | None", preconditioner: Preconditioner, fresh: Array
) -> Findings:
    theta, stopping = search.point.theta, task.stopping
    signs = _signs(stopping, task.problem.penalty, search, preconditioner)

    def moves() -> Array:
        return still_moving(task.on(sample), theta, search.direction, preconditioner, stopping.may_separate)

    def has_lost_rank() -> Array:
        return preconditioner.nullity > task.measure(None, task.cold_start()).nullity

    # Each default is a flag of the batch's shape: a fit that is not near is moving, and one that is not flat has rank.
    moving = when(signs.near, moves, otherwise=~signs.near)
    lost_rank = when(signs.flat, has_lost_rank, otherwise=signs.flat)
    return Findings(signs.reached, signs.hides_little, moving, lost_rank, fresh)


def _pause_if_done(task: Task, search: Search, preconditioner: Preconditioner) -> Search:
    reached = task.stopping.reached(search, preconditioner, task.problem.penalty, _STALE_MARGIN)
    return search._replace(
        paused=search.paused | reached | (search.steps >= task.stopping.max_steps) | xp.isnan(search.gap)
    )


class _Needs(NamedTuple):
    preconditioner: Array  # a fresh one,
    sample: Array  # on fresh rows;
    check: Array  # or else a look at whether the old preconditioner will do


def _needs(
    stopping: StoppingRule, penalty: Penalty, search: Search, preconditioner: Preconditioner, watch: Watch, cheap: Array
) -> _Needs:
    in_trouble = ~stopping.reached(search, preconditioner, penalty) | watch.doubt
    wanted, matters = in_trouble | cheap | stopping.may_separate, ~xp.isinf(search.gap) & (stopping.tol >= 0)
    return _Needs(wanted & matters, in_trouble & (search.steps < stopping.max_steps), ~wanted & matters)


class _Signs(NamedTuple):
    reached: Array  # the goal seems so,
    near: Array  # or near enough for the guards to matter,
    flat: Array  # and the preconditioner has no curvature somewhere
    hides_little: Array  # see `StoppingRule.hides_little`


def _signs(stopping: StoppingRule, penalty: Penalty, search: Search, preconditioner: Preconditioner) -> _Signs:
    reached = stopping.reached(search, preconditioner, penalty)
    near = reached | ((search.gap <= 1e-7 * stopping.null_loss) & (stopping.tol >= 0))
    flat = near & stopping.may_separate & (preconditioner.nullity > 0)
    return _Signs(reached, near, flat, stopping.hides_little(search, preconditioner, penalty))
