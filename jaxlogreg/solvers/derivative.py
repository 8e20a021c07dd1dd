"""The derivative of an optimum, by the implicit function theorem: H dθ = -dg over the free parameters."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxlogreg.arrays import Array, nonzero
from jaxlogreg.data.rows import as_rows
from jaxlogreg.objective.params import sum_to_zero
from jaxlogreg.objective.problem import Problem
from jaxlogreg.objective.sums import loss_and_gradient
from jaxlogreg.solvers.preconditioners import Preconditioner


@jax.custom_jvp
def as_optimum(problem: Problem, theta: Array, value: Array, preconditioner: Preconditioner) -> tuple[Array, Array]:
    """Return `theta` and `value` as they are, with the derivatives that they have as the minimum of `problem`."""
    return theta, value


@as_optimum.defjvp
def _differentiate(primals: Any, tangents: Any) -> Any:
    problem, preconditioner = primals[0], primals[3]
    theta, value = as_optimum(*primals)
    free, units = problem.penalty.is_free(theta), jnp.sqrt(nonzero(preconditioner.diagonal)).astype(theta.dtype)

    def gauged(step: Array) -> Array:
        """A softmax's parameters sum to zero over classes, except where the penalty decides."""
        return jnp.where(problem.penalty.has_corners, step, sum_to_zero(step))

    def hessian_times(scaled: Array) -> Array:
        _, change = jax.jvp(lambda at: _objective_and_gradient(problem, at)[1], (theta,), (free * scaled / units,))
        return free * change / units

    def precondition(scaled: Array) -> Array:
        return (
            (units * preconditioner.solve(units * scaled)).astype(theta.dtype) if problem.penalty.is_smooth else scaled
        )

    def with_the_held_in_place(problem: Problem) -> tuple[Array, Array, Array]:
        """A coefficient that a corner holds moves only with the corner."""
        held = problem.penalty.project(theta)
        return held, *_objective_and_gradient(problem, held)

    _, (held_change, value_change, push) = jax.jvp(with_the_held_in_place, (problem,), (tangents[0],))
    tol = float(np.finfo(theta.dtype).eps) ** 0.75

    def solve(times: Any, right: Array) -> Array:
        return jax.scipy.sparse.linalg.cg(times, right, tol=tol, maxiter=min(20 * theta.size, 5000), M=precondition)[0]

    scaled = jax.lax.custom_linear_solve(hessian_times, -(free * gauged(push)) / units, solve, symmetric=True)
    return (theta, value), (gauged(free * scaled / units) + held_change, value_change)


@jax.custom_jvp
def without_derivative(value: Array, unknown: Array, causes: list[Array]) -> Array:
    """Return `value`. Where `unknown` holds, its derivative with respect to anything behind `causes` is NaN."""
    return value


@functools.partial(without_derivative.defjvp, symbolic_zeros=True)
def _spoil(primals: Any, tangents: Any) -> Any:
    value = jnp.asarray(without_derivative(*primals))
    own = jnp.zeros_like(value) if isinstance(tangents[0], SymbolicZero) else tangents[0]
    changes = [change.sum().astype(value.dtype) for change in tangents[2] if not isinstance(change, SymbolicZero)]
    return value, own + jnp.where(primals[1], jnp.nan, 0).astype(value.dtype) * sum(changes) if changes else own


def _objective_and_gradient(problem: Problem, theta: Array) -> tuple[Array, Array]:
    """This takes no blocks: the transpose of a loop over blocks would write all of dX for each block."""
    loss, gradient = loss_and_gradient(as_rows(problem.data).whole(), problem.likelihood, theta)
    return loss + problem.penalty.value(theta), gradient + problem.penalty.gradient(theta)
