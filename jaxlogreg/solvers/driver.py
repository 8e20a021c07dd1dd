"""The loop that steps Newton, L-BFGS and their proximal forms, on every kind of data.

A fit is a series of rounds. In each the solver steps with one preconditioner until it seems to have arrived,
or slows down. Then the preconditioner is measured afresh, and the guards decide whether it has arrived.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxlogreg.arrays import Array, is_traced
from jaxlogreg.control import when, while_loop
from jaxlogreg.solvers.line_search import LineSearch
from jaxlogreg.solvers.preconditioners.base import Preconditioner
from jaxlogreg.solvers.preconditioners.by_class import ClassBlocks
from jaxlogreg.solvers.review import pause_if_done, review
from jaxlogreg.solvers.state import Run, Search, Start
from jaxlogreg.solvers.status import RUNNING
from jaxlogreg.solvers.stopping import start_watch
from jaxlogreg.solvers.task import Task

Observer = Callable[[Search], None]  # called after each step


def minimise(task: Task, start: Start, observe: Observer | None = None) -> Run:
    search, history = begin(task, start)
    watch = start_watch(search.point, task.stopping, task.implied_penalty)
    run = Run(search, history, start.sample, start.preconditioner, watch)
    if task.plan.by_class and not is_traced(run):
        run = _by_class_if_slow(task, run, observe)
    return _in_rounds(task, run, observe)


def begin(task: Task, start: Start) -> tuple[Search, Array]:
    """(the search at its start, the history of it)"""
    solver, penalty, preconditioner = task.solver, task.problem.penalty, start.preconditioner
    assert isinstance(solver, LineSearch)
    search = solver.init(start.point or task.problem.evaluate(start.theta), start.scale)
    if start.pair:
        search = solver.taught(search, *start.pair, preconditioner, penalty)
    search = pause_if_done(task, solver.aim(search, preconditioner, penalty), preconditioner)
    if start.after is None:
        return search, _recorded(task, search, task.history.blank(search.point.value.dtype))
    steps = start.after.search.steps
    return search._replace(steps=steps, paused=search.paused | (steps >= task.stopping.max_steps)), start.after.history


def descend(
    task: Task, search: Search, history: Array, preconditioner: Preconditioner, observe: Observer | None = None
) -> tuple[Search, Array]:
    """Step until the solver pauses. A step is one pass, and a rejected trial is a step too."""
    problem, solver = task.problem, task.solver
    assert isinstance(solver, LineSearch)

    def step(state: tuple[Search, Array]) -> tuple[Search, Array]:
        search, history = state
        noise = task.stopping.noise(search.point, preconditioner)
        search = solver.step(search, problem.evaluate(search.trial), preconditioner, problem.penalty, noise)
        if observe:
            observe(search)
        search = search if search.paused is np.True_ else pause_if_done(task, search, preconditioner)
        return search, _recorded(task, search, history)

    return while_loop(lambda state: ~state[0].paused, step, (search, history))


def _recorded(task: Task, search: Search, record: Array) -> Array:
    def with_the_entry() -> Array:
        return task.history.with_entries(record, search.steps, task.history.entry(search.point, task.divisor))

    return when(search.steps % task.history.every == 0, with_the_entry, record) if task.history.length else record


def _in_rounds(task: Task, run: Run, observe: Observer | None) -> Run:
    def one_round(run: Run) -> Run:
        search, history = descend(task, run.search, run.history, run.preconditioner, observe)
        return review(task, run._replace(search=search, history=history))

    return while_loop(lambda run: run.watch.status == RUNNING, one_round, run)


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
