"""The derivative of an optimum, by the implicit function theorem: H dθ = -dg over the nonzero parameters."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.data.rows import Rows
from jaxlogreg.objective.sums import data_gradient, data_loss
from jaxlogreg.solvers.metrics.base import Metric
from jaxlogreg.solvers.problem import Problem


@jax.custom_jvp
def as_optimum(problem: Problem, theta: Array, value: Array, metric: Metric) -> tuple[Array, Array]:
    """`theta` and `value` as they are, with the derivatives that they have as the minimum of `problem`."""
    return theta, value


@as_optimum.defjvp
def _differentiate(primals: Any, tangents: Any) -> Any:
    problem, metric = primals[0], primals[3]
    theta, value = as_optimum(*primals)
    l1 = problem.penalty.l1
    free = jnp.ones(theta.shape, bool) if l1 is None else (theta != 0) | (l1 == 0)
    units = jnp.sqrt(jnp.where(metric.diagonal > 0, metric.diagonal, 1)).astype(theta.dtype)

    def gauged(step: Array) -> Array:
        """A softmax's parameters sum to zero over classes, except where L1 decides."""
        return step - step.mean(0) * (1 if l1 is None else l1 == 0) if theta.ndim == 2 else step

    def hessian_times(scaled: Array) -> Array:
        return free * jax.jvp(lambda at: _gradient(problem, at), (theta,), (free * scaled / units,))[1] / units

    def precondition(scaled: Array) -> Array:
        return (units * metric.solve(units * scaled)).astype(theta.dtype) if l1 is None else scaled

    push = jax.jvp(lambda problem: _gradient(problem, theta), (problem,), (tangents[0],))[1]
    tol = float(np.finfo(theta.dtype).eps) ** 0.75

    def solve(times: Any, right: Array) -> Array:
        return jax.scipy.sparse.linalg.cg(times, right, tol=tol, maxiter=min(20 * theta.size, 5000), M=precondition)[0]

    scaled = jax.lax.custom_linear_solve(hessian_times, -(free * gauged(push)) / units, solve, symmetric=True)
    value_change = jax.jvp(lambda problem: _objective(problem, theta), (problem,), (tangents[0],))[1]
    return (theta, value), (gauged(free * scaled / units), value_change)


def _whole(problem: Problem) -> Any:
    """Unblocked: the transpose of a loop over blocks would write all of dX for each block."""
    assert isinstance(problem.data, Rows)
    return problem.data.whole()


def _objective(problem: Problem, theta: Array) -> Array:
    return data_loss(_whole(problem), problem.likelihood, theta) + problem.penalty.value(theta)


def _gradient(problem: Problem, theta: Array) -> Array:
    return data_gradient(_whole(problem), problem.likelihood, theta) + problem.penalty.gradient(theta)
