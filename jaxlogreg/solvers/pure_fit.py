"""The exact fit that `solve` makes: one compiled loop if anything is traced, and otherwise Python's loop."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp

from jaxlogreg.arrays import Array, in_dtype, is_traced
from jaxlogreg.data.one_block import OneBlock
from jaxlogreg.data.rows import Rows, as_rows
from jaxlogreg.objective.params import Params, from_theta, shift_origin, to_theta
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.programs import fetch, in_xla
from jaxlogreg.solvers.dispatch import find_start
from jaxlogreg.solvers.methods.newton_cg import NewtonCG
from jaxlogreg.solvers.preconditioners import Preconditioner
from jaxlogreg.solvers.runners.host import Host
from jaxlogreg.solvers.runners.resident import traced_to_the_end
from jaxlogreg.solvers.span import Span
from jaxlogreg.solvers.task import Task
from jaxlogreg.solvers.wide import in_a_traced_span, minimise_in_the_span, suits_a_traced_span, suits_the_span


class End(NamedTuple):
    """Where the fit ended, on all the columns."""

    theta: Array
    value: Array
    status: Array
    steps: Array
    guide: Preconditioner | Span  # for the derivative: see `as_optimum`
    curvatures: Array  # the diagonal of the Hessian
    history: Array | None = None


def minimise_purely(task: Task, stated: Penalty, init: Params | None, n_entries: int, every: int) -> End:
    """Return the end of the fit, with `n_entries` of its history. `stated` is the penalty as the user gave it."""
    if not (is_traced(task, init) or task.plan.runner.compiles or n_entries):
        return _from_python(task, fetch(init))
    task, init, l2 = in_dtype((task, init, stated.l2), task.problem.dtype)
    if suits_a_traced_span(as_rows(task.problem.data), stated):
        return in_xla(_in_the_span, (n_entries, every), task, init, l2)
    return in_xla(_in_one_loop, (n_entries, every), task, init)


def _from_python(task: Task, init: Params | None) -> End:
    """All but the rows go to NumPy."""
    bare = fetch(replace(task, problem=replace(task.problem, data=None)))  # type: ignore[arg-type]
    task = replace(bare, problem=replace(bare.problem, data=task.problem.data))
    start = find_start(task, init)[0]
    in_the_span = task.problem.penalty.is_smooth and suits_the_span(task)
    ending = (in_the_span and minimise_in_the_span(task, start, None)) or Host().minimise(task, start)
    (theta, value, _), preconditioner = ending.point, ending.preconditioner
    assert preconditioner is not None
    end = End(theta, value, ending.status, ending.steps, preconditioner, preconditioner.diagonal)
    return end if ending.span is None else _on_all_the_columns(task, end, ending.span)


def _in_the_span(n_entries: int, every: int, task: Task, init: Params | None, l2: Array) -> End:
    narrow, span = in_a_traced_span(task, l2)
    if init is not None:
        init = from_theta(span.narrowed(shift_origin(to_theta(init), task.centre))[0])
    end = _in_one_loop(n_entries, every, narrow, init)
    return _on_all_the_columns(task, end._replace(theta=span.widened(end.theta)), span)


def _on_all_the_columns(task: Task, end: End, span: Span) -> End:
    """Return an end in the span with each column's curvature, roughly: the intercept's times its mean square."""
    rows = as_rows(task.problem.data)
    return end._replace(guide=span, curvatures=end.curvatures[..., -1:] * rows.compute(_mean_squares, rows))


def _in_one_loop(n_entries: int, every: int, task: Task, init: Params | None) -> End:
    rows = as_rows(task.problem.data)
    if isinstance(task.method, NewtonCG) or (OneBlock.suits(rows) and not task.plan.sample_size):
        task = replace(task, problem=replace(task.problem, data=OneBlock.of(rows)))  # type: ignore[arg-type]
    state, values = traced_to_the_end(task, find_start(task, init)[0], n_entries, every)
    history = None if values is None else (values / task.divisor).ravel()
    (theta, value, _), preconditioner = state.point, state.preconditioner
    value = jnp.where(jnp.isinf(value), jnp.nan, value)  # a start that made no sense was never reached
    return End(theta, value, state.verdict.status, state.steps, preconditioner, preconditioner.diagonal, history)


def _mean_squares(rows: Rows) -> Array:
    block = rows.whole()
    return block.squared().transposed_times(block.weight / block.weight.sum())
