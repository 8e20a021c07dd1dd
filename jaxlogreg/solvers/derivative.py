"""The derivative of an optimum, by the implicit function theorem: H dθ = -dg over the free parameters.

H and g are always those of the problem on all the columns, so the basis of a span needs no derivative of its own.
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
from jaxlogreg.data.rows import as_rows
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
def as_optimum(problem: Problem, theta: Array, value: Array, guide: Preconditioner | Span) -> tuple[Array, Array]:
    """Return `theta` and `value` as they are, with the derivatives that they have as the minimum of `problem`.

    The `guide` is what the fit has left that makes it cheap to solve with H: its preconditioner, or its span.
    """
    return theta, value


@functools.partial(as_optimum.defjvp, symbolic_zeros=True)
def _differentiate(primals: Any, tangents: Any) -> Any:
    problem, guide = primals[0], primals[3]
    theta, value = as_optimum(*primals)
    penalty, free = problem.penalty, problem.penalty.is_free(theta)
    hessian = _hessian_at(problem, theta, guide)

    def with_the_held_in_place(problem: Problem) -> tuple[Array, Array, Array]:
        """A coefficient that is held at zero by L1, or at a bound, moves only if the bound does."""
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

    def solve(times: Callable[[Array], Array], force: Array) -> Array:
        if isinstance(guide, Span):
            return _solve_in_the_span(guide, hessian, force)
        # Where columns are collinear a preconditioner magnifies rounding, and so cannot judge the residual.
        diagonal = nonzero(guide.diagonal)
        if penalty.is_smooth:
            return _solve(Quadratic(times, guide.solve), _between_classes(force), diagonal)
        return _solve(Quadratic(times, lambda residual: residual / diagonal), force)

    held_change, value_change, push = _changes(with_the_held_in_place, problem, tangents[0])
    change = jax.lax.custom_linear_solve(hessian_times, -identified(push), solve, symmetric=True)
    return (theta, value), (identified(change) + held_change, value_change)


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


def _changes(function: Callable[[Problem], Any], problem: Problem, tangent: Problem) -> Any:
    """Return the tangents of `function(problem)`. The parts of the problem that do not change cost no work."""
    leaves, structure = jax.tree.flatten(problem)
    changes = {at: leaf for at, leaf in enumerate(jax.tree.leaves(tangent)) if not isinstance(leaf, SymbolicZero)}

    def of_the_changing(changing: dict[int, Array]) -> Any:
        return function(jax.tree.unflatten(structure, [changing.get(at, leaf) for at, leaf in enumerate(leaves)]))

    return jax.jvp(of_the_changing, ({at: leaves[at] for at in changes},), (changes,))[1]


def _objective_and_gradient(problem: Problem, theta: Array) -> tuple[Array, Array]:
    """This takes no blocks: the transpose of a loop over blocks would write all of dX for each block."""
    loss, gradient = loss_and_gradient(as_rows(problem.data).whole(), problem.likelihood, theta)
    return loss + problem.penalty.value(theta), gradient + problem.penalty.gradient(theta)


def _hessian_at(problem: Problem, theta: Array, guide: Preconditioner | Span) -> HessianProduct:
    """A design in one array is worth forming only for the many products that are taken outside a span."""
    rows = as_rows(problem.data)
    block = rows.whole()
    if OneBlock.suits(rows) and not isinstance(guide, Span):
        block = WithDesign.of(block)
    return HessianProduct.at(block, untempered(problem.likelihood), block.log_odds(theta), problem.penalty.l2)


def _solve_in_the_span(span: Span, hessian: HessianProduct, force: Array) -> Array:
    """Return H⁻¹ force. Outside the span of the rows, H is the ridge alone."""
    block = WithDesign.of(replace(hessian.block, X=Dense(span.coordinates)))
    narrow = hessian._replace(block=block, l2=span.ridge(hessian.l2))
    model = Quadratic(narrow.times, inverse_of(narrow.diagonal()))
    inside, outside = span.split_gradient(force)
    strength = narrow.l2[..., :1]  # with none, the objective is flat outside the span, and the fit stays in it
    return span.widened(_solve(model, _between_classes(inside)), jnp.where(strength > 0, outside / strength, 0))


def _solve(model: Quadratic, force: Array, diagonal: Array | None = None) -> Array:
    """Return H⁻¹ force, to three quarters of the dtype's digits; or NaN, if conjugate gradients do not get there."""
    reduction = float(np.finfo(force.dtype).eps) ** 1.5
    step, _, solved = solve_linear(model, force, reduction, _MOST_ITERATIONS, diagonal)
    return jnp.where(solved, step, jnp.nan)


def _between_classes(force: Array) -> Array:
    """Return the force less what all the classes share, along which H is flat and conjugate gradients would diverge.

    The first subtraction is exact. Without it, a force that is the same for each class would leave its rounding error.
    """
    return force if force.shape[1] == 1 else sum_to_zero(force - force[:, :1])
