"""The fit as a pure function."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, constant, in_dtype, is_traced, xp
from jaxlogreg.data.rows import Rows
from jaxlogreg.matrix.dense import Dense
from jaxlogreg.objective.functions import as_arrays, as_labels, check_shapes, penalty_of, sparsity_of
from jaxlogreg.objective.likelihoods import cross_entropy
from jaxlogreg.objective.params import Params, from_theta, shift_origin
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.placement import Placement
from jaxlogreg.programs import fetch, in_xla
from jaxlogreg.solvers.derivative import as_optimum, without_derivative
from jaxlogreg.solvers.first_order.loop import unrolled
from jaxlogreg.solvers.first_order.optax_rule import OptaxRule
from jaxlogreg.solvers.options import check_count
from jaxlogreg.solvers.plan import runs_every_step
from jaxlogreg.solvers.request import Request, takes_a_request
from jaxlogreg.solvers.run import run_from
from jaxlogreg.solvers.start import find_start
from jaxlogreg.solvers.state import Run
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.stopping import PROMISE
from jaxlogreg.solvers.task import DEFAULT_MAX_STEPS, Task, make_task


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

    `y` is 0, 1 or a proportion; class indices, where `n_classes` > 2; or (N, K) soft labels. Bad values never raise:
    each member of a batch has its own `status`. A first-order run with `tol=0` has exact derivatives, by unrolling.
    Any other has those of the optimum, which are NaN if it was not reached.

    >>> solution = solve([[0.0], [1.0]], [0.25, 0.75])
    >>> Status(int(solution.status)).name, round(float(solution.params.coef[0]), 3)  # ln 9
    ('CONVERGED', 2.197)
    """
    check_count("n_classes", n_classes, least=2)
    request = Request.of("solve", keywords, l2=l2, l1=l1)
    request.check()
    X, y, weight, offset = as_arrays(X, y, request.sample_weight, request.offset)
    y = as_labels(y)
    n_classes = max(n_classes, y.shape[1]) if y.ndim == 2 else n_classes
    class_axis, precision = cross_entropy(n_classes).class_axis, request.precision
    check_shapes(X, y, weight, offset, class_axis)
    placement = Placement.of_pure_call(X, precision)
    rows = Rows(Dense(X, precision), y, weight, offset, placement, request.fit_intercept, max(class_axis, default=1))
    penalty = penalty_of(l2, l1, request.prior_std, sparsity_of(request.penalty, np.arange(X.shape[1])))

    request = replace(request, tol=_on_host(constant(request.tol)))
    task, init = make_task(rows, n_classes, _on_host(penalty), request), request.init
    if runs_every_step(request) and is_traced(task, init) and not is_traced(request.max_steps):
        max_steps = DEFAULT_MAX_STEPS if request.max_steps is None else int(request.max_steps)
        run = in_xla(unrolled, (max_steps,), *in_dtype((task, init), placement.dtype))
    else:
        run = _with_an_optimums_derivatives(task, init)

    theta = jnp.asarray(reported(run.search.point.theta, task.centre, task.problem.penalty, softmax=n_classes > 2))
    # Far from the origin, the intercept of uncentred rows needs more digits than the fit did.
    rounding = (np.finfo(theta.dtype).eps * theta[..., -1]) ** 2 * run.preconditioner.diagonal[..., -1].astype(
        theta.dtype
    )
    too_coarse = (run.watch.status == Status.CONVERGED) & (rounding.sum() > PROMISE)
    status = jnp.where(too_coarse, np.int32(Status.STALLED), run.watch.status)
    objective = jnp.asarray(run.search.point.value / task.divisor, placement.dtype)
    history = jnp.asarray(run.history[:-1, 0]) if request.history else None
    return Solution(from_theta(theta), status, jnp.asarray(run.search.steps), objective, history)


def _with_an_optimums_derivatives(task: Task, init: Params | None) -> Run:
    """NaN where the run has not found one, and for the history on the way."""
    fixed, start = constant((task, init))
    if is_traced(fixed, start):
        run = in_xla(_minimise, (), fixed, start)
    else:  # all but the rows go to NumPy
        bare = fetch(replace(fixed, problem=replace(fixed.problem, data=None)))  # type: ignore[arg-type]
        run = _minimise(replace(bare, problem=replace(bare.problem, data=fixed.problem.data)), fetch(start))
    point, dtype = run.search.point, task.problem.data.dtype
    theta, value = as_optimum(*in_dtype((task.on(None), point.theta, point.value, run.preconditioner), dtype))
    # Under weight decay the objective is not the one whose optimum this is.
    decayed = task.implied_penalty.value(theta) - task.problem.penalty.value(theta) if task.solver.first_order else 0
    value = value - (decayed - constant(decayed))
    near_one = (run.watch.status == Status.STALLED) & ~task.stopping.may_separate
    causes, missed = _traced_floats(task, init), (run.watch.status != Status.CONVERGED) & ~near_one
    theta, value = (without_derivative(part, missed, causes) for part in (theta, value))
    if isinstance(rule := getattr(task.solver, "rule", None), OptaxRule):  # any of its numbers may move the optimum
        theta, value = (without_derivative(part, True, _traced_floats(rule)) for part in (theta, value))
    history = without_derivative(in_dtype(run.history, dtype), True, causes)
    return run._replace(search=run.search._replace(point=point._replace(theta=theta, value=value)), history=history)


def _traced_floats(*trees: Any) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(trees) if is_traced(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)]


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
