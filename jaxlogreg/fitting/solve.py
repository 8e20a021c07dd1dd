"""The fit as a pure function."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, Unpack, cast

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxlogreg.arrays import Array, in_dtype, is_sparse_in_jax, is_traced, stop_gradient
from jaxlogreg.data.rows import Rows
from jaxlogreg.fitting.outcome import reported
from jaxlogreg.inputs.request import Request, takes_a_request
from jaxlogreg.inputs.scalars import check_count
from jaxlogreg.interface.types import ArrayLike, Numbers, SolveKeywords
from jaxlogreg.matrix.dense import Dense
from jaxlogreg.members import total
from jaxlogreg.objective.arguments import check_is_matrix, check_per_row, nonsmooth_of, penalty_of
from jaxlogreg.objective.bounds import with_bounds
from jaxlogreg.objective.likelihoods import count_outputs, likelihood_for
from jaxlogreg.objective.params import Params, from_theta
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.problem import Totals
from jaxlogreg.pure.inputs import labels_of_rows, read_params, read_weight
from jaxlogreg.runtime.placement import Placement
from jaxlogreg.runtime.programs import fetch, in_xla
from jaxlogreg.solvers.convergence.stopping import PROMISE
from jaxlogreg.solvers.derivative import as_optimum, without_derivative
from jaxlogreg.solvers.planning import make_task
from jaxlogreg.solvers.pure_fit import End, minimise_purely
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task
from jaxlogreg.training.for_solve import TracedRun, run_to_the_end
from jaxlogreg.training.rules.optax_rule import OptaxRule
from jaxlogreg.training.training_set import TrainingSet


class Solution(NamedTuple):
    params: Params
    status: jax.Array  # a `Status`
    steps: jax.Array
    objective: jax.Array
    history: jax.Array | None  # the objective at the start and after each (k-th) step; NaN after the last


F = TypeVar("F", bound=Callable[..., Solution])


def _with_rank_promotion(function: F) -> F:
    """Return the function with NumPy's broadcasting allowed inside it. JAX's own decorator would hide its types."""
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
    """Fit as `fit` does, but as a pure function that works under `jit`, `vmap` and `grad`.

    `y` is 0, 1 or a proportion; class indices, where `n_classes` > 2; or (N, K) soft labels. Bad values never raise:
    under `vmap`, each fit has its own `status`. A first-order run with `tol=0` has exact derivatives, by unrolling.
    Any other has those of the optimum, which are NaN if it was not reached.

    >>> solution = solve([[0.0], [1.0]], [0.25, 0.75])
    >>> Status(int(solution.status)).name, round(float(solution.params.coef[0]), 3)  # ln 9
    ('CONVERGED', 2.197)
    """
    check_count("n_classes", n_classes, least=2)
    request = Request.of("solve", keywords, l2=l2, l1=l1)
    rows, n_classes = _read_rows(X, y, n_classes, request)
    request = request.for_rows(rows.shape[0])
    request = replace(request, tol=fetch(stop_gradient(request.tol)), init=_read_init(request.init, rows))
    if isinstance(request.history, tuple):
        raise ValueError("solve takes no list of steps as its history: pass history=k, or use fit")
    if request.history and is_traced(request.max_steps):
        raise ValueError("history needs a max_steps that is not traced, because that sets its length")

    nonsmooth = nonsmooth_of(request.penalty, np.arange(rows.shape[1]))
    penalty = with_bounds(
        penalty_of(request.l2, request.l1, request.prior_std, nonsmooth), request.bounds, rows.shape[1]
    )
    return (_trained if request.first_order else _solved)(rows, n_classes, fetch(penalty), request)


def _read_rows(X: Any, y: Any, n_classes: int, request: Request) -> tuple[Rows, int]:
    """Return the rows, with their shapes checked, and the number of classes, which soft labels show by themselves."""
    if is_sparse_in_jax(X) or scipy.sparse.issparse(X):
        raise ValueError("solve needs a dense X: use fit, which keeps X sparse, or pass X.todense()")
    X, y = jnp.asarray(X), jnp.asarray(y)
    check_is_matrix(X)
    n_classes = max(n_classes, y.shape[1]) if y.ndim == 2 else n_classes
    class_axis = (n_classes,) if n_classes > 2 else ()
    placement, outputs = Placement.of_pure_call(X, request.precision), count_outputs(n_classes)
    weight = read_weight(request.sample_weight, X, placement.dtype)
    labels = labels_of_rows(y, weight, X, outputs)
    labels = labels[:, 0] if labels.shape[1] == 1 else labels
    offset = None if request.offset is None else jnp.asarray(request.offset)
    check_per_row("offset", offset, X, class_axis)
    rows = Rows(Dense(X, request.precision), labels, weight, offset, placement, request.fit_intercept, outputs)
    return rows, n_classes


def _read_init(init: Any, rows: Rows) -> Params | None:
    """Return any start as (K, D) and (K,)."""
    if init is None:
        return None
    start = read_params(Params(init.coef, init.intercept), rows.shape[1])
    if len(start.coef) != rows.outputs:
        raise ValueError(f"init has {len(start.coef)} outputs, but n_classes asks for {rows.outputs}")
    return start


def _solved(rows: Rows, n_classes: int, penalty: Penalty, request: Request) -> Solution:
    """Return the solution of an exact solver, with the derivatives of an optimum."""
    task, dtype = make_task(rows, n_classes, penalty, request), rows.dtype
    causes = _traced_floats(task, request.init)
    every = int(request.history) or 1
    end = minimise_purely(*stop_gradient((task, penalty, request.init)), request.n_entries, every)
    theta, value = _with_an_optimums_derivatives(task, end, causes)
    theta = jnp.asarray(reported(theta, task.centre, task.problem.penalty), dtype)
    # Far from the origin, the intercept of uncentred rows needs more digits than the fit did.
    rounding = total((task.problem.eps * theta[..., -1:]) ** 2 * end.intercept_curvature)
    status = jnp.where((end.status == Status.CONVERGED) & (rounding > PROMISE), np.int32(Status.STALLED), end.status)
    objective = jnp.asarray(value / task.divisor, dtype).squeeze()
    entries = None if end.history is None else jnp.asarray(without_derivative(end.history, True, causes))
    return Solution(from_theta(theta[0]), status.squeeze(), jnp.squeeze(end.steps), objective, entries)


def _trained(rows: Rows, n_classes: int, penalty: Penalty, request: Request) -> Solution:
    """Return the end of a training run. It has the derivatives of its steps, or those of an optimum if it found one."""
    training = TrainingSet(rows, n_classes, Totals.of(rows, likelihood_for(n_classes)), init=request.init)
    run = in_dtype(TracedRun.of(rows, training, request, penalty, request.n_entries), rows.dtype)
    if request.takes_every_step and is_traced(run) and not is_traced(request.max_steps):
        end = in_xla(run_to_the_end, (), replace(run, fixed_steps=int(request.most_steps)))
        history = end.history if request.history else None
        return Solution(from_theta(end.theta), end.status, end.steps, jnp.asarray(end.objective), history)

    end = in_xla(run_to_the_end, (), stop_gradient(run))
    config, causes = run.config, _traced_floats(run)
    theta, value = (without_derivative(part, True, causes) for part in (end.theta, end.objective))
    if run.gap_estimator and end.estimate:
        optimum = End(end.theta[None], end.estimate.point.value, end.status, end.steps, end.estimate.preconditioner)
        theta, summed = _with_an_optimums_derivatives(run.gap_estimator, optimum, causes)
        # Under weight decay the objective is not the one whose optimum this is.
        moving = summed.squeeze() / config.divisor - config.rule.implied_l2 * jnp.sum(theta[..., :-1] ** 2) / 2
        theta, value = theta[0], end.objective + (moving - stop_gradient(moving))
        if isinstance(config.rule, OptaxRule):  # any of its numbers may move the optimum
            theta, value = (without_derivative(part, True, _traced_floats(config.rule)) for part in (theta, value))
    history = jnp.asarray(without_derivative(end.history, True, causes)) if request.history else None
    return Solution(from_theta(theta), end.status, end.steps, jnp.asarray(value), history)


def _with_an_optimums_derivatives(task: Task, end: End, causes: list[Array]) -> list[Array]:
    """Return the last theta and value. Their derivatives are NaN where it is not at an optimum."""
    guide = end.span or end.preconditioner
    found = as_optimum(*in_dtype((task.on(None), end.theta, end.value, guide), task.problem.dtype))
    near_an_optimum = (end.status == Status.STALLED) & ~(task.stopping.may_separate | end.misled)
    unknown = (end.status != Status.CONVERGED) & ~near_an_optimum
    return [without_derivative(part, unknown, causes) for part in found]


def _traced_floats(*trees: Any) -> list[Array]:
    """Return the inputs with respect to which a derivative might be taken."""
    return [leaf for leaf in jax.tree.leaves(trees) if is_traced(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)]
