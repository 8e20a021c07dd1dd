"""Under L1 most coefficients stay at zero. So solve on a few likely columns, check the rest, and repeat.

The likely ones are those of the sequential strong rule (Tibshirani et al. 2012). A batch shares one set.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxlogreg.arrays import Array, xp
from jaxlogreg.batched import Batched
from jaxlogreg.data.rows import Rows
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.solvers.driver import Run, Start, minimise
from jaxlogreg.solvers.options import Options
from jaxlogreg.solvers.plan import make_plan
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task, make_solver

_LEAST_COLUMNS = 128  # of X; with fewer, a set saves nothing
_LEAST_GROWTH = 32


def suits_working_sets(task: Task) -> bool:
    """Not for tall data, whose fit takes about as few passes as the checks would."""
    data = task.problem.data
    wide = data.shape[1] > _LEAST_COLUMNS and not task.plan.pilot
    return task.problem.penalty.l1 is not None and isinstance(data, Rows) and wide


def minimise_in_working_sets(
    task: Task, options: Options, theta: Array, start_at: Callable[[Task, Array], Start], gradient: Array | None = None
) -> Run:
    """`gradient` is that at `theta`, or at a fit near it, if one is known. The run's metric is of the last set."""
    l1, n_columns = task.problem.penalty.l1, task.problem.data.shape[1]
    gradient = task.problem.evaluate(theta).gradient if gradient is None else gradient
    held, run = _of_any(((theta != 0) | (l1 == 0))[..., :-1]), None
    while True:
        columns = _choose(task, held, _of_any(_pull(gradient, l1)), _of_any((theta != 0)[..., :-1]))
        if columns is None:
            return minimise(task, start_at(task, theta)._replace(after=run))
        part = restricted(task, columns, options)
        run = minimise(part, start_at(part, of_columns(theta, columns))._replace(after=run))
        theta = _spread(run.search.point.theta, columns, n_columns)
        point = task.problem.evaluate(theta)
        held, gradient = np.isin(np.arange(n_columns), columns), point.gradient
        settled = (run.watch.status == Status.CONVERGED) | (run.watch.status == Status.STALLED)
        valid = xp.isfinite(gradient).all()
        if not _of_any((_pull(gradient, l1) > 1) & ~held & settled & valid).any():
            status = xp.where(valid, run.watch.status, np.int32(Status.INVALID_INPUT))
            search = run.search._replace(point=point._replace(value=run.search.point.value))
            return run._replace(search=search, watch=run.watch._replace(status=status), columns=columns)


def restricted(task: Task, columns: np.ndarray, options: Options) -> Task:
    """With every other coefficient held at zero."""
    rows, penalty = task.problem.data, task.problem.penalty
    assert isinstance(rows, Rows)
    penalty = Penalty(of_columns(penalty.l2, columns), of_columns(penalty.l1, columns))
    problem = replace(task.problem, data=rows.take_columns(columns), penalty=penalty)
    plan = make_plan(problem, options)
    solver = make_solver(options, plan, rows.shape[0])
    return replace(
        task, problem=problem, solver=solver, implied_penalty=penalty, centre=task.centre[columns], plan=plan
    )


def of_columns(theta: Array, columns: np.ndarray) -> Array:
    return xp.take(theta, np.append(columns, theta.shape[-1] - 1), axis=-1)


def _spread(theta: Array, columns: np.ndarray, n_columns: int) -> Array:
    """The inverse of `of_columns`, with zeros."""
    if type(theta) is Batched:
        return Batched(_spread(theta.values, columns, n_columns))
    whole = np.zeros((*theta.shape[:-1], n_columns + 1))
    whole[..., np.append(columns, n_columns)] = theta
    return whole


def _pull(gradient: Array, l1: Array) -> Array:
    """Above 1, a coefficient cannot stay at zero."""
    return (abs(gradient) / l1)[..., :-1]


def _of_any(by_column: Array) -> np.ndarray:
    """The largest over members and classes, passing over NaN."""
    values = by_column.values if type(by_column) is Batched else by_column
    return values if values.ndim == 1 else np.fmax.reduce(values.reshape(-1, values.shape[-1]))


def _choose(task: Task, held: np.ndarray, pull: np.ndarray, nonzero: np.ndarray) -> np.ndarray | None:
    """The columns held, and those most pulled. None if that would save nothing, or not fit in memory."""
    data = task.problem.data
    (n_rows, n_columns), count = data.shape, int(held.sum())
    eased = np.fmax.reduce(pull[nonzero & np.isfinite(pull)], initial=1)  # the last strength over this one
    most = max(_LEAST_GROWTH, count, min(n_columns // 50, n_rows // 2))
    size = count + int(np.clip(np.count_nonzero(~held & (pull > 2 - eased)), _LEAST_GROWTH // 4, most))
    if not data.placement.on_host:  # each size compiles
        size = max(64, 1 << (size - 1).bit_length())
    if size > n_columns / 2 or data.is_dense * n_rows * size * data.dtype.itemsize > data.placement.budget / 2:
        return None
    return np.sort(np.argpartition(np.where(held, -np.inf, -pull), size)[:size]).astype(np.int32)
