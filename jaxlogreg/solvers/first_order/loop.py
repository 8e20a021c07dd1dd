"""The loop of a first-order run. Its steps are so many and so small that it is always compiled.

From the host it runs in slices of a fraction of a second, between which Python reports progress and hears Ctrl-C.
"""

import functools
import time
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg import progress
from jaxlogreg.arrays import Array, constant, in_dtype, is_traced, xp
from jaxlogreg.batched import Batched, each_member
from jaxlogreg.control import any_member, in_type_of, select, when, while_loop
from jaxlogreg.objective.params import Params
from jaxlogreg.programs import fetch, in_xla
from jaxlogreg.solvers.first_order.early import Best, back_at
from jaxlogreg.solvers.first_order.solver import FirstOrder
from jaxlogreg.solvers.preconditioners.base import Preconditioner
from jaxlogreg.solvers.review import pause_if_done, review
from jaxlogreg.solvers.start import find_start, initial_theta
from jaxlogreg.solvers.state import Run, Search, Start
from jaxlogreg.solvers.status import RUNNING, Status
from jaxlogreg.solvers.stopping import start_watch
from jaxlogreg.solvers.task import Task
from jaxlogreg.threads import stop_if_abandoned

_SLICE_SECONDS = 0.25
_LOGGED_TURNS = 256  # the most in a slice, where a history is kept
_LOG_LOSS = 1  # its place in an entry


class _Log(NamedTuple):
    """A row for each turn. Its members write side by side, which their own histories would not allow."""

    steps: Array  # -1 where there was no turn
    entries: Array


def follow(task: Task, start: Start) -> Run:
    """Until there is a verdict."""
    if is_traced(task, start):
        return _traced(task, start)
    dtype, keeps = task.problem.data.dtype, task.history.length > 0
    compiled = in_dtype(replace(task, history=replace(task.history, length=int(keeps))), dtype)
    search, log = in_xla(_begin, (), compiled, *in_dtype((start.theta, start.preconditioner), dtype))
    work, (search, best, log) = search.work, _fetched(search, log)
    run, logs, turns = _run_at(task, search, start), [log], 1

    while any_member(running := run.watch.status == RUNNING):
        began, length = time.perf_counter(), _LOGGED_TURNS * keeps
        search = in_dtype(run.search._replace(paused=run.search.paused | ~running), dtype)._replace(work=work)
        preconditioner = in_dtype(run.preconditioner, dtype)
        search, log = in_xla(_advance, (length,), compiled, search, preconditioner, np.int32(turns))
        work, (search, best, log) = search.work, _fetched(search, log)
        run, logs = run._replace(search=search), logs + [log] * keeps
        turns = int(np.clip(turns * min(_SLICE_SECONDS / (time.perf_counter() - began), 16), 1, length or 2**30))
        stop_if_abandoned()
        steps = search.steps.values if type(search.steps) is Batched else search.steps
        progress.reach(float(steps.max() / max(task.stopping.max_steps, 1)))
        if not any_member(~search.paused):
            run = when(running, lambda: _judged(task, run, best), run)  # noqa: B023
    run = run if best is None else back_at(best, run, task.stopping.null_loss)
    whole = _Log(*(xp.concatenate(list(parts)) for parts in zip(*logs, strict=True)))
    return run._replace(history=each_member(task.history.with_entries, task.history.blank(float), *whole))


def _fetched(search: Search, log: _Log) -> tuple[Search, Best | None, _Log]:
    """The rule's state stays on the device."""
    return fetch((search._replace(work=None), search.work.best, log))


def _judged(task: Task, run: Run, best: Best | None) -> Run:
    assert isinstance(task.solver, FirstOrder)
    if best is None:
        return review(task, run)
    stopped = run._replace(watch=run.watch._replace(status=np.int32(Status.STOPPED_EARLY)))
    return when(run.search.steps - best.step < task.solver.patience, lambda: review(task, run), stopped)


def unrolled(max_steps: int, task: Task, init: Params | None) -> Run:
    """A traced run of fixed length, as a scan, which autodiff can follow. It keeps the state after each turn."""
    assert isinstance(task.solver, FirstOrder)
    fixed = constant(task)
    start = find_start(fixed, constant(init))
    search, first = _begin(task, initial_theta(task, init)[0], start.preconditioner)
    run = _run_at(fixed, constant(search), start)
    valid = run.watch.status == RUNNING

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def turn(search: Search, _: None) -> tuple[Search, _Log | None]:
        search, row = _turn(task, search, start.preconditioner)
        return search, row if task.history.length else None

    turns = -(-max_steps // task.solver.stride)
    search, log = jax.lax.scan(turn, search._replace(paused=search.paused | ~valid), length=turns)
    history = task.history.with_entries(task.history.blank(search.gap.dtype), *first)
    history = history if log is None else task.history.with_entries(history, *log)
    watch = select(valid, review(fixed, run._replace(search=constant(search))).watch, run.watch)
    status = jnp.where(watch.status == RUNNING, np.int32(Status.DIVERGED), watch.status)  # it paused on a NaN
    return run._replace(search=search, history=history, watch=watch._replace(status=status))


def _traced(task: Task, start: Start) -> Run:
    search, log = _begin(task, start.theta, start.preconditioner)
    run = _run_at(task, search, start)

    def one_round(run: Run) -> Run:
        search, log = _advance(_logged_turns(task), task, run.search, run.preconditioner, np.int32(2**31 - 1))
        return review(task, run._replace(search=search, history=task.history.with_entries(run.history, *log)))

    run = run._replace(history=task.history.with_entries(task.history.blank(search.gap.dtype), *log))
    return while_loop(lambda run: run.watch.status == RUNNING, one_round, run)


def _run_at(task: Task, search: Search, start: Start) -> Run:
    watch = start_watch(search.point, task.stopping, task.implied_penalty)
    return Run(search, None, start.sample, start.preconditioner, watch)


def _logged_turns(task: Task) -> int:
    assert isinstance(task.solver, FirstOrder)
    return task.history.length * task.history.every // task.solver.stride


def _begin(task: Task, theta: Array, preconditioner: Preconditioner) -> tuple[Search, _Log]:
    assert isinstance(task.solver, FirstOrder)
    search = task.solver.aim(task.solver.init(task.problem, theta), preconditioner, task.problem.penalty)
    entry = task.history.entry(search.point, task.divisor)
    if task.solver.patience is not None:
        search = search._replace(work=search.work._replace(best=Best.at(search, entry[_LOG_LOSS])))
    return pause_if_done(task, search, preconditioner), _Log(jnp.zeros(1, np.int32), entry[None])


def _turn(task: Task, search: Search, preconditioner: Preconditioner) -> tuple[Search, _Log]:
    """A search that has paused stands still."""
    assert isinstance(task.solver, FirstOrder)
    solver, history, max_steps = task.solver, task.history, task.stopping.max_steps
    moved = pause_if_done(task, solver.turn(search, task.problem, max_steps, preconditioner), preconditioner)

    due = np.True_
    if solver.stride % history.every:
        due = ~search.paused & ((moved.steps % history.every == 0) | (moved.steps >= max_steps))
    skipped: Array = jnp.zeros(history.width, moved.gap.dtype)
    entry = when(due, lambda: history.entry(moved.point, task.divisor), skipped)
    if solver.patience is not None:
        best = select(due, moved.work.best.after(moved, entry[_LOG_LOSS]), moved.work.best)
        moved = moved._replace(
            paused=moved.paused | (due & (moved.steps - best.step >= solver.patience)),
            work=moved.work._replace(best=best),
        )
    row = _Log(jnp.where(search.paused, -1, moved.steps), entry)
    return in_type_of(search, select(search.paused, search, moved)), row


def _advance(
    length: int, task: Task, search: Search, preconditioner: Preconditioner, turns: Array
) -> tuple[Search, _Log]:
    """Up to `turns`, or until every member has paused. The log has `length` rows."""

    def going(state: tuple[Array, Search, _Log]) -> Array:
        return (state[0] < turns) & any_member(~state[1].paused)

    def turn(state: tuple[Array, Search, _Log]) -> tuple[Array, Search, _Log]:
        count, search, log = state
        search, row = _turn(task, search, preconditioner)
        if length:
            log = jax.tree.map(lambda rows, new: jax.lax.dynamic_update_index_in_dim(rows, new, count, 0), log, row)
        return count + 1, search, log

    blank = _Log(np.full(length, -1, np.int32), np.zeros((length, task.history.width), search.point.value.dtype))
    start: tuple[Array, Search, _Log] = np.int32(0), search, blank
    return jax.lax.while_loop(going, turn, start)[1:]
