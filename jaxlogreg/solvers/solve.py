"""The fit as a pure function."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, constant, in_dtype, is_traced, xp
from jaxlogreg.data.rows import Rows
from jaxlogreg.matrix.dense import Dense
from jaxlogreg.objective.functions import as_arrays, check_shapes, penalty_of
from jaxlogreg.objective.likelihoods import cross_entropy
from jaxlogreg.objective.params import Params, from_theta, shift_origin
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.placement import Placement
from jaxlogreg.programs import fetch, in_xla
from jaxlogreg.solvers.derivative import as_optimum
from jaxlogreg.solvers.options import check_count
from jaxlogreg.solvers.problem import Problem
from jaxlogreg.solvers.request import Request, takes_a_request
from jaxlogreg.solvers.run import run_from
from jaxlogreg.solvers.start import find_start
from jaxlogreg.solvers.state import Run
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.stopping import PROMISE
from jaxlogreg.solvers.task import Task, make_task


class Solution(NamedTuple):
    params: Params
    status: Array  # a `Status`
    steps: Array
    objective: Array
    history: Array | None  # the objective at the start and after each (k-th) step; NaN after the last


@takes_a_request
@np.errstate(all="ignore")  # called eagerly, its algebra is NumPy's
def solve(X: Array, y: Array, l2: Array = 0.0, l1: Array = 0.0, *, n_classes: int = 2, **keywords: Any) -> Solution:
    """Minimise the objective, under `jit`, `vmap` and `grad`. The keywords are those of `fit`.

    `y` is 0, 1 or a proportion, or holds class indices where `n_classes` > 2. Bad values never raise:
    each member of a batch has its own `status`. The derivatives, with respect to X, the strengths,
    the weights and the offsets, are those of the optimum, so they mean nothing unless it is CONVERGED.

    >>> solution = solve([[0.0], [1.0]], [0.25, 0.75])
    >>> Status(int(solution.status)).name, round(float(solution.params.coef[0]), 3)  # ln 9
    ('CONVERGED', 2.197)
    """
    check_count("n_classes", n_classes, least=2)
    request = Request.of("solve", keywords, l2=l2, l1=l1)
    request.check()
    X, y, weight, offset = as_arrays(X, y, request.sample_weight, request.offset)
    class_axis, precision, fit_intercept = cross_entropy(n_classes).class_axis, request.precision, request.fit_intercept
    check_shapes(X, y, weight, offset, class_axis)
    placement = Placement.of_pure_call(X, precision)
    dtype, n_features = placement.dtype, X.shape[1]
    rows = Rows(Dense(X, precision), y, weight, offset, placement, fit_intercept, max(class_axis, default=1))
    penalty, init = penalty_of(l2, l1, request.prior_std), constant(request.init)
    request = replace(request, tol=_on_host(constant(request.tol)))
    task = make_task(constant(rows), n_classes, _on_host(constant(penalty)), request)
    run = in_xla(_minimise, (), task, init) if is_traced(task, init) else _minimise(task, fetch(init))

    # The same problem again, this time with derivatives flowing into it.
    implied = task.implied_penalty.l2 - task.problem.penalty.l2
    penalty = penalty.for_theta(n_features, fit_intercept, dtype)
    problem = Problem(rows.centred(task.centre), task.problem.likelihood, replace(penalty, l2=penalty.l2 + implied))
    point = run.search.point
    theta, objective = as_optimum(*in_dtype((problem, point.theta, point.value, run.preconditioner), dtype))
    theta = jnp.asarray(reported(theta, task.centre, task.problem.penalty, softmax=n_classes > 2))

    # Far from the origin, the intercept of uncentred rows needs more digits than the fit did.
    rounding = (np.finfo(dtype).eps * theta[..., -1]) ** 2 * run.preconditioner.diagonal[..., -1].astype(dtype)
    too_coarse = (run.watch.status == Status.CONVERGED) & (rounding.sum() > PROMISE)
    status = jnp.where(too_coarse, np.int32(Status.STALLED), run.watch.status)
    kept = jnp.asarray(run.history[:-1, 0]) if request.history else None
    return Solution(from_theta(theta), status, jnp.asarray(run.search.steps), jnp.asarray(objective), kept)


def _minimise(task: Task, init: Params | None) -> Run:
    return run_from(task, find_start(task, init))


def _on_host(tree: Any) -> Any:
    """A call that is not traced does its algebra in NumPy."""
    return tree if is_traced(tree) else fetch(tree)


def reported(theta: Array, centre: Array, penalty: Penalty, softmax: bool) -> Array:
    """For the rows as they were given. A softmax's parameters sum to zero over classes, except where L1 decides."""
    theta = shift_origin(theta, -centre)
    if not softmax:
        return theta
    return theta - xp.where(penalty.kinks == 0, theta.mean(-2, keepdims=True), 0)
