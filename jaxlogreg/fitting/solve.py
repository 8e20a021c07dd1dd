"""The fit as a pure function."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, Unpack, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, in_dtype, is_traced, stop_gradient, xp
from jaxlogreg.control import may_hold
from jaxlogreg.data.rows import Rows
from jaxlogreg.inputs.request import Request, check_count, takes_a_request
from jaxlogreg.matrix.dense import Dense
from jaxlogreg.members import total
from jaxlogreg.objective.bounds import with_bounds
from jaxlogreg.objective.functions import as_arrays, as_labels, check_shapes, nonsmooth_of, penalty_of
from jaxlogreg.objective.params import Params, from_theta, shift_origin, sum_to_zero
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.placement import Placement
from jaxlogreg.programs import fetch, in_xla
from jaxlogreg.solvers.convergence.stopping import PROMISE
from jaxlogreg.solvers.derivative import as_optimum, without_derivative
from jaxlogreg.solvers.dispatch import find_start, run
from jaxlogreg.solvers.driver import unrolled
from jaxlogreg.solvers.first_order import FirstOrder
from jaxlogreg.solvers.optax_rule import OptaxRule
from jaxlogreg.solvers.planning import make_task
from jaxlogreg.solvers.state import State
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task
from jaxlogreg.types import ArrayLike, Numbers, SolveKeywords


class Solution(NamedTuple):
    params: Params
    status: jax.Array  # a `Status`
    steps: jax.Array
    objective: jax.Array
    history: jax.Array | None  # the objective at the start and after each (k-th) step; NaN after the last


F = TypeVar("F", bound=Callable[..., Solution])


def _with_rank_promotion(function: F) -> F:
    """JAX's own decorator would hide the function's types."""
    return cast(F, jax.numpy_rank_promotion("allow")(function))


@takes_a_request
@_with_rank_promotion
@np.errstate(all="ignore")  # called eagerly, its algebra is NumPy's
def solve(
    X: ArrayLike,
    y: ArrayLike,
    l2: Numbers = 0.0,
    l1: Numbers = 0.0,
    *,
    n_classes: int = 2,
    **keywords: Unpack[SolveKeywords],
) -> Solution:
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
    request = request.on(len(X))  # type: ignore[arg-type]
    task = _task_of(X, y, n_classes, request)
    init, dtype = request.init, task.problem.dtype
    if (
        isinstance(task.solver, FirstOrder)
        and request.every_step
        and is_traced(task, init)
        and not is_traced(request.max_steps)
    ):
        state = in_xla(_unrolled, (-(-int(request.most_steps) // task.solver.stride),), *in_dtype((task, init), dtype))
    else:
        state = _with_an_optimums_derivatives(task, init)

    theta = jnp.asarray(reported(state.point.theta, task.centre, task.problem.penalty), dtype)
    # Far from the origin, the intercept of uncentred rows needs more digits than the fit did.
    rounding = total((task.problem.eps * theta[..., -1:]) ** 2 * state.preconditioner.diagonal[..., -1:])
    status = state.verdict.status
    status = jnp.where((status == Status.CONVERGED) & (rounding > PROMISE), np.int32(Status.STALLED), status)
    objective = jnp.asarray(state.point.value / task.divisor, dtype)
    history = None if state.history is None else jnp.asarray(state.history[0, :, 0])
    return Solution(from_theta(theta[0]), status.squeeze(), jnp.squeeze(state.steps), objective.squeeze(), history)


def reported(theta: Array, centre: Array, penalty: Penalty) -> Array:
    """Return theta for the rows as they were given. Over classes it sums to zero, except where the penalty decides."""
    theta = shift_origin(theta, -centre) if may_hold(centre != 0) else theta
    theta = penalty.project(theta)  # a run in float32 has only kept to rounded bounds
    return theta if theta.shape[-2] == 1 else xp.where(penalty.has_corners, theta, sum_to_zero(theta))


def _task_of(X: Array, y: Array, n_classes: int, request: Request) -> Task:
    X, y, weight, offset = as_arrays(X, y, request.sample_weight, request.offset)
    y = as_labels(y)
    n_classes = max(n_classes, y.shape[1]) if y.ndim == 2 else n_classes
    class_axis = (n_classes,) * (n_classes > 2)
    check_shapes(X, y, weight, offset, class_axis)
    placement = Placement.of_pure_call(X, request.precision)
    rows = Rows(
        Dense(X, request.precision), y, weight, offset, placement, request.fit_intercept, max(class_axis, default=1)
    )
    penalty = penalty_of(
        request.l2, request.l1, request.prior_std, nonsmooth_of(request.penalty, np.arange(X.shape[1]))
    )
    penalty = with_bounds(penalty, request.bounds, X.shape[1])
    return make_task(rows, n_classes, fetch(penalty), replace(request, tol=fetch(stop_gradient(request.tol))))


def _with_an_optimums_derivatives(task: Task, init: Params | None) -> State:
    """They are NaN where the run has not found an optimum, and for the history on the way."""
    (fixed, start), dtype = stop_gradient((task, init)), task.problem.dtype
    if is_traced(fixed, start) or task.plan.resident:
        state = in_xla(_minimised, (), *in_dtype((fixed, start), dtype))
    else:  # all but the rows go to NumPy
        bare = fetch(replace(fixed, problem=replace(fixed.problem, data=None)))  # type: ignore[arg-type]
        state = _minimised(replace(bare, problem=replace(bare.problem, data=fixed.problem.data)), fetch(start))
    point, status = state.point, state.verdict.status
    theta, value = as_optimum(*in_dtype((task.on(None), point.theta, point.value, state.preconditioner), dtype))
    if task.plan.first_order:  # under weight decay the objective is not the one whose optimum this is
        decay = task.implied_penalty.value(theta) - task.problem.penalty.value(theta)
        value = value - (decay - stop_gradient(decay))
    near_one = (status == Status.STALLED) & ~task.stopping.may_separate
    causes, missed = _traced_floats(task, init), (status != Status.CONVERGED) & ~near_one
    theta, value = (without_derivative(part, missed, causes) for part in (theta, value))
    if isinstance(rule := getattr(task.solver, "rule", None), OptaxRule):  # any of its numbers may move the optimum
        theta, value = (without_derivative(part, True, _traced_floats(rule)) for part in (theta, value))
    history = None if state.history is None else without_derivative(in_dtype(state.history, dtype), True, causes)
    return state._replace(point=point._replace(theta=theta, value=value), history=history)


def _traced_floats(*trees: Any) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(trees) if is_traced(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)]


def _minimised(task: Task, init: Params | None) -> State:
    return run(task, find_start(task, init))


def _unrolled(n_turns: int, task: Task, init: Params | None) -> State:
    return unrolled(n_turns, task, find_start(task, init))
