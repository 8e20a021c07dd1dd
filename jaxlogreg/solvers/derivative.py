"""The derivative of an optimum, by the implicit function theorem: H dθ = -dg over the free parameters.

H and g are always the Hessian and the gradient of the problem on all the columns, so the basis of a span needs no
derivative.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxlogreg.arrays import Array, nonzero
from jaxlogreg.data.block import WithDesign
from jaxlogreg.data.one_block import OneBlock
from jaxlogreg.data.rows import Rows
from jaxlogreg.matrix.dense import Dense
from jaxlogreg.objective.hessian_product import HessianProduct, inverse_of
from jaxlogreg.objective.likelihoods import untempered
from jaxlogreg.objective.params import sum_to_zero
from jaxlogreg.objective.problem import Problem
from jaxlogreg.objective.sums import loss_and_gradient
from jaxlogreg.solvers.methods.conjugate_gradients import Quadratic, solve_linear
from jaxlogreg.solvers.preconditioners import Preconditioner
from jaxlogreg.solvers.span import Span

_MOST_ITERATIONS = 5000


@jax.custom_jvp
def as_optimum(problem: Problem[Rows], theta: Array, value: Array, guide: Preconditioner | Span) -> tuple[Array, Array]:
    """Return `theta` and `value` unchanged, with the derivatives that they have as the minimum of `problem`.

    The `guide` makes it cheap to solve with H. It is the fit's last preconditioner, or the span in which the fit was
    solved.
    """
    return theta, value


@functools.partial(as_optimum.defjvp, symbolic_zeros=True)
def _differentiate(primals: Any, tangents: Any) -> Any:
    """Return the optimum and its tangents, from one linear solve with the Hessian."""
    problem, _, _, guide = primals
    theta, value = as_optimum(*primals)
    penalty = problem.penalty
    free = penalty.is_free(theta)
    hessian = _hessian_at(problem, theta, guide)

    def at_fixed_free_parameters(problem: Problem[Rows]) -> tuple[Array, Array, Array]:
        """Return (theta, objective, gradient). A coefficient held at zero or at a bound moves only with its bound."""
        held = problem.penalty.project(theta)
        return held, *_objective_and_gradient(problem, held)

    def identified(step: Array) -> Array:
        """Return the part of a step that is free, and that sums to zero over classes unless the penalty decides."""
        if penalty.is_smooth:
            return sum_to_zero(step)
        return free * jnp.where(penalty.has_corners, step, sum_to_zero(step))

    def hessian_times(step: Array) -> Array:
        if penalty.nonsmooth is None:
            return hessian.times(step)
        _, of_the_penalty = jax.jvp(penalty.nonsmooth.gradient, (theta,), (free * step,))
        return free * (hessian.times(free * step) + of_the_penalty)

    def solve(times: Callable[[Array], Array], rhs: Array) -> Array:
        if isinstance(guide, Span):
            return _solve_in_the_span(guide, hessian, rhs)
        # Where columns are collinear a preconditioner magnifies rounding, and so cannot judge the residual.
        diagonal = nonzero(guide.diagonal)
        if penalty.is_smooth:
            return _solve(Quadratic(times, guide.solve), _between_classes(rhs), diagonal)
        return _solve(Quadratic(times, lambda residual: residual / diagonal), rhs)

    held_change, value_change, gradient_change = _changes(at_fixed_free_parameters, problem, tangents[0])
    change = jax.lax.custom_linear_solve(hessian_times, -identified(gradient_change), solve, symmetric=True)
    return (theta, value), (identified(change) + held_change, value_change)


@jax.custom_jvp
def without_derivative(value: Array, unknown: Array, causes: list[Array]) -> Array:
    """Return `value`. Where `unknown` holds, its derivative with respect to anything behind `causes` is NaN."""
    return value


@functools.partial(without_derivative.defjvp, symbolic_zeros=True)
def _nan_where_unknown(primals: Any, tangents: Any) -> Any:
    """Return the value and its tangent, which is NaN where `unknown` holds and any of the causes has a tangent."""
    value = jnp.asarray(without_derivative(*primals))
    tangent_of_value = jnp.zeros_like(value) if isinstance(tangents[0], SymbolicZero) else tangents[0]
    changes = [change.sum().astype(value.dtype) for change in tangents[2] if not isinstance(change, SymbolicZero)]
    if not changes:
        return value, tangent_of_value
    return value, tangent_of_value + jnp.where(primals[1], jnp.nan, 0).astype(value.dtype) * sum(changes)


def _changes(function: Callable[[Problem[Rows]], Any], problem: Problem[Rows], tangent: Problem[Rows]) -> Any:
    """Return the tangents of `function(problem)`. The parts of the problem that do not change cost no work."""
    leaves, structure = jax.tree.flatten(problem)
    changes = {index: leaf for index, leaf in enumerate(jax.tree.leaves(tangent)) if not isinstance(leaf, SymbolicZero)}

    def of_the_changing(changing: dict[int, Array]) -> Any:
        return function(jax.tree.unflatten(structure, [changing.get(index, leaf) for index, leaf in enumerate(leaves)]))

    return jax.jvp(of_the_changing, ({index: leaves[index] for index in changes},), (changes,))[1]


def _objective_and_gradient(problem: Problem[Rows], theta: Array) -> tuple[Array, Array]:
    """Return the objective and its gradient at theta, from all the rows as one block.

    The transpose of a loop over blocks would write all of dX for each block.
    """
    loss, gradient = loss_and_gradient(problem.data.whole(), problem.likelihood, theta)
    return loss + problem.penalty.value(theta), gradient + problem.penalty.gradient(theta)


def _hessian_at(problem: Problem[Rows], theta: Array, guide: Preconditioner | Span) -> HessianProduct:
    """Return the operator that multiplies by the true Hessian at theta.

    The design [X, 1] is formed as one array only outside a span, where there are enough products to repay the copy.
    """
    rows = problem.data
    block = rows.whole()
    if OneBlock.suits(rows) and not isinstance(guide, Span):
        block = WithDesign.of(block)
    return HessianProduct.at(block, untempered(problem.likelihood), block.log_odds(theta), problem.penalty.l2)


def _solve_in_the_span(span: Span, hessian: HessianProduct, rhs: Array) -> Array:
    """Return H⁻¹ rhs. Outside the span of the rows, H is the ridge alone."""
    block = WithDesign.of(replace(hessian.block, X=Dense(span.coordinates)))
    narrow = hessian._replace(block=block, l2=span.ridge(hessian.l2))
    model = Quadratic(narrow.times, inverse_of(narrow.diagonal()))
    inside, outside = span.split_gradient(rhs)
    strength = narrow.l2[..., :1]  # with none, the objective is flat outside the span, and the fit stays in it
    return span.widened(_solve(model, _between_classes(inside)), jnp.where(strength > 0, outside / strength, 0))


def _solve(model: Quadratic, rhs: Array, diagonal: Array | None = None) -> Array:
    """Return H⁻¹ rhs, to three quarters of the dtype's digits; or NaN, if conjugate gradients do not get there."""
    reduction = float(np.finfo(rhs.dtype).eps) ** 1.5
    step, _, solved = solve_linear(model, rhs, reduction, _MOST_ITERATIONS, diagonal)
    return jnp.where(solved, step, jnp.nan)


def _between_classes(rhs: Array) -> Array:
    """Return `rhs` less the part that all the classes share. H is flat there, and conjugate gradients would diverge.

    The first subtraction is exact. Without it, a vector that is the same for each class would leave its rounding error.
    """
    return rhs if rhs.shape[1] == 1 else sum_to_zero(rhs - rhs[:, :1])
