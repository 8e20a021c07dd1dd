"""Under L1 most coefficients stay at zero. So solve on a few likely columns, check the rest, and repeat.

The likely ones are those of the sequential strong rule (Tibshirani et al. 2012). A batch shares one set.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np

from jaxlogreg.arrays import Array, put, pytree, xp
from jaxlogreg.batched import Batched
from jaxlogreg.data.rows import Rows
from jaxlogreg.objective.sparsity import Sparsity
from jaxlogreg.solvers.driver import minimise
from jaxlogreg.solvers.options import Options
from jaxlogreg.solvers.plan import make_plan
from jaxlogreg.solvers.problem import Point, Problem
from jaxlogreg.solvers.start import Lead
from jaxlogreg.solvers.state import Run, Start, WorkingSet
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task, make_solver

_LEAST_COLUMNS = 128  # of X; with fewer, a set saves nothing
_LEAST_GROWTH = 32


@pytree
class _Watching(Problem):
    """For a set whose pass would save little. It passes over all the columns, and so checks them as it goes."""

    whole: Problem
    columns: Array

    def evaluate(self, theta: Array, autodiff: bool = False) -> Point:
        found = self.whole.evaluate(_spread(theta, self.columns, self.whole.data.shape[1]))
        return Point(theta, found.value, of_columns(found.gradient, self.columns), found.gradient)


def suits_working_sets(task: Task) -> bool:
    """Not for tall dense data, whose fit takes about as few passes as the checks would."""
    data = task.problem.data
    tall = data.is_dense and data.shape[0] >= 20 * math.prod(task.problem.theta_shape)
    wide = data.shape[1] > _LEAST_COLUMNS and not (tall or task.plan.pilot)
    return not task.problem.penalty.is_smooth and isinstance(data, Rows) and wide


def minimise_in_working_sets(task: Task, options: Options, lead: Lead, start_at: Callable[[Task, Lead], Start]) -> Run:
    """The run's point is on all the columns, and its preconditioner on those of the last set."""
    sparsity, n_columns = task.problem.penalty.sparsity, task.problem.data.shape[1]
    assert sparsity is not None
    point = lead.point or task.problem.evaluate(lead.theta)
    held = _with_companions(sparsity, _of_any(((point.theta != 0) | (sparsity.strength == 0))[..., :-1]))
    pull, run = sparsity.pull(point.gradient)[..., :-1], None
    while True:
        within = _choose(task, held, _of_any(pull), _of_any((point.theta != 0)[..., :-1]), lead.within)
        sample = lead.sample if within is lead.within else None
        if within is None:
            return minimise(task, start_at(task, Lead(point.theta, point, lead.pair, sample))._replace(after=run))
        part, columns = restricted(task, within, options), within.columns
        theta, gradient = of_columns(point.theta, columns), of_columns(point.gradient, columns)
        known = Point(theta, point.value, gradient, point.gradient if isinstance(part.problem, _Watching) else None)
        pair = lead.pair and (of_columns(lead.pair[0], columns), of_columns(lead.pair[1], columns))
        run = minimise(part, start_at(part, Lead(theta, known, pair, sample))._replace(after=run))

        found, status = run.search.point, run.watch.status
        theta = _spread(found.theta, columns, n_columns)
        gradient = task.problem.evaluate(theta).gradient if found.beyond is None else found.beyond
        point, pull = Point(theta, found.value, gradient), sparsity.pull(gradient)[..., :-1]
        inside = put(np.zeros(n_columns, bool), columns, True)
        held, lacking = _with_companions(sparsity, inside), _with_companions(sparsity, ~inside)
        wanted = lacking & ((pull > 1) | (theta[..., :-1] != 0))
        if not _of_any(wanted & ((status == Status.CONVERGED) | (status == Status.STALLED))).any():
            status = xp.where(xp.isfinite(gradient).all(), status, np.int32(Status.INVALID_INPUT))
            watch = run.watch._replace(status=status)
            return run._replace(search=run.search._replace(point=point), watch=watch, within=within)


def restricted(task: Task, within: WorkingSet, options: Options) -> Task:
    """With every other coefficient held at zero."""
    whole, (columns, part) = task.problem, within
    assert isinstance(whole.data, Rows) and isinstance(part, Rows)
    rows = part if part.variant is whole.data.variant else replace(part, variant=whole.data.variant)
    penalty = jax.tree.map(lambda by_column: of_columns(by_column, columns), whole.penalty)
    problem = Problem(rows, whole.likelihood, penalty)
    if rows.work.seconds() > whole.data.work.seconds() / 2:
        problem = _Watching(rows, whole.likelihood, penalty, whole, columns)
    plan = make_plan(problem, options, task.plan.batched)
    solver = make_solver(options, plan, rows, whole.likelihood.class_axis)
    history = task.history
    if history.held_out:
        assert isinstance(history.held_out.rows, Rows)
        history = history.on(history.held_out.rows.take_columns(columns))
    return Task(problem, solver, task.stopping, task.totals, penalty, task.centre[columns], task.divisor, history, plan)


def of_columns(theta: Array, columns: np.ndarray) -> Array:
    return xp.concatenate([theta[..., columns], theta[..., -1:]], axis=-1)


def _spread(theta: Array, columns: np.ndarray, n_columns: int) -> Array:
    """The inverse of `of_columns`, with zeros."""
    if type(theta) is Batched:
        return Batched(_spread(theta.values, columns, n_columns))
    whole = np.zeros((*theta.shape[:-1], n_columns + 1))
    whole[..., columns], whole[..., -1] = theta[..., :-1], theta[..., -1]
    return whole


def _with_companions(sparsity: Sparsity, columns: np.ndarray) -> np.ndarray:
    return sparsity.with_companions(np.append(columns, False))[:-1]


def _of_any(by_column: Array) -> np.ndarray:
    """The largest over members and classes, passing over NaN."""
    values = by_column.values if type(by_column) is Batched else by_column
    return values if values.ndim == 1 else np.fmax.reduce(values.reshape(-1, values.shape[-1]))


def _choose(
    task: Task, held: np.ndarray, pull: np.ndarray, nonzero: np.ndarray, last: WorkingSet | None
) -> WorkingSet | None:
    """The columns held, the likely ones and some to spare. None if that would save nothing, or not fit in memory."""
    rows = task.problem.data
    assert isinstance(rows, Rows)
    (n_rows, n_columns), count = rows.shape, int(np.count_nonzero(held))
    eased = np.fmax.reduce(pull[nonzero & np.isfinite(pull)], initial=1)  # the last strength over this one
    likely = held | (pull > 2 - eased)
    if last is not None and likely[last.columns].sum() == likely.sum():
        return last
    most = max(_LEAST_GROWTH, count, min(n_columns // 50, n_rows // 2))
    spare = _LEAST_GROWTH // 4 if rows.work.seconds() < 1e-3 else _LEAST_GROWTH + count // 2  # a new set is then dear
    size = int(count + min(likely.sum() - count + spare, most))
    if not rows.placement.on_host:  # each size compiles
        size = max(64, 1 << (size - 1).bit_length())
    if size > n_columns / 2 or rows.is_dense * n_rows * size * rows.dtype.itemsize > rows.placement.budget / 2:
        return None
    columns = np.sort(np.argpartition(np.where(held, -np.inf, -pull), size)[:size]).astype(np.int32)
    return WorkingSet(columns, rows.take_columns(columns))
