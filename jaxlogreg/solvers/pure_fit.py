"""The exact fit that `solve` makes.

The fit is one compiled loop if any input is traced, if it keeps a history, or if it is large and on an accelerator.
Otherwise the fit is a loop in Python.
"""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, in_dtype, is_traced, nonzero, xp
from jaxlogreg.data.one_block import OneBlock
from jaxlogreg.data.rows import Rows
from jaxlogreg.members import dot
from jaxlogreg.objective.params import Params, from_theta, shift_origin, to_theta
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.problem import Problem, penalised
from jaxlogreg.objective.sums import loss_and_gradient
from jaxlogreg.runtime.programs import fetch, in_xla
from jaxlogreg.solvers.convergence.stopping import ALL_BUT_FITTED, PROMISE
from jaxlogreg.solvers.convergence.wide_separation import checked_status, with_separation_found
from jaxlogreg.solvers.dispatch import find_start
from jaxlogreg.solvers.methods.newton_cg import NewtonCG
from jaxlogreg.solvers.preconditioners import Preconditioner
from jaxlogreg.solvers.runners.host import Host
from jaxlogreg.solvers.runners.resident import traced_to_the_end
from jaxlogreg.solvers.span import Span
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task
from jaxlogreg.solvers.wide import in_a_traced_span, minimise_in_the_span, suits_a_traced_span, suits_the_span


class End(NamedTuple):
    """The result of the fit, with what `solve` needs to differentiate it."""

    theta: Array  # on all the columns
    value: Array
    status: Array
    steps: Array
    preconditioner: Preconditioner
    span: Span | None = None  # if the fit was solved in a span, the preconditioner is on the span's coordinates
    history: Array | None = None
    misled: Array = np.False_  # whether the rounding of the span may have left the fit far from the optimum

    @property
    def intercept_curvature(self) -> Array:
        return self.preconditioner.diagonal[..., -1:]


def minimise_purely(task: Task[Rows], stated: Penalty, init: Params | None, n_entries: int, every: int) -> End:
    """Return the end of the fit, with `n_entries` of its history. `stated` is the penalty as the user gave it."""
    if not (is_traced(task, init) or task.plan.runner.compiles or n_entries):
        return _from_python(task, fetch(init))
    task, init, l2 = in_dtype((task, init, stated.l2), task.problem.dtype)
    if suits_a_traced_span(task.problem.data, stated):
        return in_xla(_in_the_span, (n_entries, every), task, init, l2)
    return in_xla(_in_one_loop, (n_entries, every), task, init)


def _from_python(task: Task[Rows], init: Params | None) -> End:
    """Solve the task with a loop in Python. The rows stay on their device, and everything else goes to NumPy."""
    without_rows = fetch(replace(task, problem=replace(task.problem, data=None)))  # type: ignore[arg-type]
    task = replace(without_rows, problem=replace(without_rows.problem, data=task.problem.data))
    start, _ = find_start(task, init)
    ending = None
    if task.problem.penalty.is_smooth and suits_the_span(task):
        ending = minimise_in_the_span(task, start, None)
    if ending is None:
        ending = with_separation_found(task, Host().minimise(task, start))
    assert ending.preconditioner is not None
    return End(ending.point.theta, ending.point.value, ending.status, ending.steps, ending.preconditioner, ending.span)


def _in_one_loop(n_entries: int, every: int, task: Task[Rows], init: Params | None) -> End:
    """Solve the task in one traced loop."""
    rows = task.problem.data
    if isinstance(task.method, NewtonCG) or (OneBlock.suits(rows) and not task.plan.sample_size):
        task = replace(task, problem=replace(task.problem, data=OneBlock.of(rows)))  # type: ignore[arg-type]
    state, values = traced_to_the_end(task, find_start(task, init)[0], n_entries, every)
    history = None if values is None else (values / task.divisor).ravel()
    value = jnp.where(state.verdict.status == Status.INVALID_INPUT, jnp.nan, state.point.value)
    status = state.verdict.status
    if not isinstance(task.method, NewtonCG):  # the steps of NewtonCG already reveal separation
        status = checked_status(task, state.point.theta, status, state.steps)[0]
    return End(state.point.theta, value, status, state.steps, state.preconditioner, None, history)


def _in_the_span(n_entries: int, every: int, task: Task[Rows], init: Params | None, l2: Array) -> End:
    """Solve the task in one traced loop in the span of its rows, and check the result on all the columns."""
    narrow, span = in_a_traced_span(task, l2)
    if init is not None:
        init = from_theta(span.narrowed(shift_origin(to_theta(init), task.centre))[0])
    end = _in_one_loop(n_entries, every, narrow, init)
    end = end._replace(theta=span.widened(end.theta), span=span)
    return _checked_on_all_the_columns(task, end)


def _checked_on_all_the_columns(task: Task[Rows], end: End) -> End:
    """Replace a status by STALLED if the rounding of the basis may have caused it.

    That happens where rows or huge columns depend on each other, and the ridge is too weak to hide the rounding. The
    objective and the gradient on all the columns then reveal the error. Rounding can also imitate a few separated rows,
    which that check does not reveal. So SEPARATED stands only if the loss is near zero, or if a class has no rows.
    """
    stopping = task.stopping
    n_features = task.problem.data.shape[1]
    tol = n_features * stopping.tol + 100 * task.problem.eps  # a diagonal may overstate a gap, and sums are rounded
    misled = ~(_error_on_all_the_columns(task.problem, end) <= xp.maximum(PROMISE, tol * end.value))
    separates_all = ~misled & (end.value < ALL_BUT_FITTED * stopping.null_loss)
    false_separation = (end.status == Status.SEPARATED) & ~(separates_all | stopping.lacks_a_class)
    stalled = false_separation | ((end.status == Status.CONVERGED) & misled)
    return end._replace(status=jnp.where(stalled, np.int32(Status.STALLED), end.status), misled=misled)


def _error_on_all_the_columns(problem: Problem[Rows], end: End) -> Array:
    """Return the error in the end's objective, plus the gap Σ g² / 2h.

    A column's curvature h is taken to be the intercept's, times the column's mean square.
    """
    block = problem.data.whole()
    penalty = problem.penalty
    _, value, gradient = penalised(penalty, end.theta, *loss_and_gradient(block, problem.likelihood, end.theta))
    shares = block.weight[0].T / block.weight.sum()
    mean_squares = (shares * block.to_array() ** 2).sum(0)
    curvatures = nonzero(end.intercept_curvature * mean_squares + penalty.l2)
    return abs(value - end.value) + dot(gradient, gradient / curvatures) / 2
