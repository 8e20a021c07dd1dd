"""The derivative of an optimum, by the implicit function theorem: H dθ = -dg over the nonzero parameters."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxlogreg.arrays import Array
from jaxlogreg.data.rows import Rows
from jaxlogreg.objective.sums import loss_and_gradient
from jaxlogreg.solvers.preconditioners.base import Preconditioner
from jaxlogreg.solvers.problem import Problem


@jax.custom_jvp
def as_optimum(problem: Problem, theta: Array, value: Array, preconditioner: Preconditioner) -> tuple[Array, Array]:
    """`theta` and `value` as they are, with the derivatives that they have as the minimum of `problem`."""
    return theta, value


@as_optimum.defjvp
def _differentiate(primals: Any, tangents: Any) -> Any:
    problem, preconditioner = primals[0], primals[3]
    theta, value = as_optimum(*primals)
    smooth = problem.penalty.kinks == 0
    free = (theta != 0) | smooth
    units = jnp.sqrt(jnp.where(preconditioner.diagonal > 0, preconditioner.diagonal, 1)).astype(theta.dtype)

    def gauged(step: Array) -> Array:
        """A softmax's parameters sum to zero over classes, except where L1 decides."""
        return step - step.mean(0) * smooth if theta.ndim == 2 else step

    def hessian_times(scaled: Array) -> Array:
        _, change = jax.jvp(lambda at: _objective_and_gradient(problem, at)[1], (theta,), (free * scaled / units,))
        return free * change / units

    def precondition(scaled: Array) -> Array:
        return (
            (units * preconditioner.solve(units * scaled)).astype(theta.dtype) if problem.penalty.is_smooth else scaled
        )

    _, (value_change, push) = jax.jvp(lambda of: _objective_and_gradient(of, theta), (problem,), (tangents[0],))
    tol = float(np.finfo(theta.dtype).eps) ** 0.75

    def solve(times: Any, right: Array) -> Array:
        return jax.scipy.sparse.linalg.cg(times, right, tol=tol, maxiter=min(20 * theta.size, 5000), M=precondition)[0]

    scaled = jax.lax.custom_linear_solve(hessian_times, -(free * gauged(push)) / units, solve, symmetric=True)
    return (theta, value), (gauged(free * scaled / units), value_change)


@jax.custom_jvp
def without_derivative(value: Array, unknown: Array, causes: list[Array]) -> Array:
    """`value`. Where `unknown` holds, its derivative with respect to anything behind `causes` is NaN."""
    return value


@functools.partial(without_derivative.defjvp, symbolic_zeros=True)
def _spoil(primals: Any, tangents: Any) -> Any:
    value = jnp.asarray(without_derivative(*primals))
    own = jnp.zeros_like(value) if isinstance(tangents[0], SymbolicZero) else tangents[0]
    changes = [change.sum().astype(value.dtype) for change in tangents[2] if not isinstance(change, SymbolicZero)]
    return value, own + jnp.where(primals[1], jnp.nan, 0).astype(value.dtype) * sum(changes) if changes else own


def _objective_and_gradient(problem: Problem, theta: Array) -> tuple[Array, Array]:
    """Unblocked: the transpose of a loop over blocks would write all of dX for each block."""
    assert isinstance(problem.data, Rows)
    loss, gradient = loss_and_gradient(problem.data.whole(), problem.likelihood, theta)
    return loss + problem.penalty.value(theta), gradient + problem.penalty.gradient(theta)
