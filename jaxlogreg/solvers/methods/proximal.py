"""Proximal Newton and L-BFGS, for a penalty h that is not smooth, such as l1 ‖w‖₁.

The direction d minimises the model gᵀd + dᵀBd / 2 + h(θ + d), and so has exact zeros. The gap is the model's fall.
"""

import functools
from typing import ClassVar, NamedTuple, cast

import numpy as np

from jaxlogreg.arrays import Array, as_diagonal, diagonal_of, in_jax, inverse_cholesky, matmul, nonzero, pytree, xp
from jaxlogreg.control import repeat, select, upper_bound, when, while_any
from jaxlogreg.members import dot, each_member, flat, total
from jaxlogreg.objective.params import sum_to_zero
from jaxlogreg.objective.penalty import Nonsmooth
from jaxlogreg.objective.problem import Point
from jaxlogreg.solvers.methods.conjugate_gradients import UNFINISHED, Quadratic, minimise_quadratic
from jaxlogreg.solvers.methods.lbfgs import LBFGS, Pairs
from jaxlogreg.solvers.methods.newton import Newton
from jaxlogreg.solvers.preconditioners import Preconditioner
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal
from jaxlogreg.solvers.preconditioners.hessian import Hessian
from jaxlogreg.solvers.state import State
from jaxlogreg.solvers.task import Task

_BETWEEN_CHECKS = 5  # iterations; an accelerator stops to report at each check
_SMALL_MODEL = 64  # parameters, whose exact step costs mostly the calls of Python
_WORTH_DESCENT = 1000  # members x √parameters, beyond which one descent for them all is the quicker
_FEW_BOUNDS = 32  # coefficients that are on one, or would cross one
_WORTH_ITERATING = 300  # parameters; with fewer, the exact step's factorisations cost less
_WITHIN_BOUNDS = 1e-4  # of its first size, at which the squared residual of conjugate gradients is small enough


@pytree
class ProximalNewton(Newton):
    proximal: ClassVar[bool] = True

    def direction(self, task: Task, state: State) -> tuple[Array, Array]:
        return minimise_model(task, state, Curvature(state.preconditioner))


@pytree
class ProximalLBFGS(LBFGS):
    proximal: ClassVar[bool] = True

    def direction(self, task: Task, state: State) -> tuple[Array, Array]:
        point, penalty, pairs = state.point, task.problem.penalty, state.memory.pairs
        preconditioner = state.preconditioner
        if penalty.selects or in_jax(point, penalty, preconditioner, pairs):
            return minimise_model(task, state, Curvature.corrected(preconditioner, pairs))

        def precondition(residual: Array) -> Array:
            """Return B⁻¹r. Only a bound gives a reason to move all the classes alike."""
            apart = sum_to_zero(residual)
            alike = penalty.has_corners * (residual - apart) / nonzero(preconditioner.diagonal.mean(1, keepdims=True))
            return sum_to_zero(pairs.solve(preconditioner, apart)) + alike

        # Under bounds alone, each one that is met costs conjugate gradients about one iteration.
        unbounded = penalty.project(point.theta - precondition(point.gradient))
        n_met = total(~(penalty.is_free(point.theta) & penalty.is_free(unbounded))).max()
        curvature = Curvature.corrected(preconditioner, pairs)
        if n_met > _FEW_BOUNDS or (preconditioner.is_hessian and point.theta[0].size < _WORTH_ITERATING):
            return minimise_model(task, state, curvature)
        return minimise_quadratic(point, penalty, Quadratic(curvature.times, precondition), _WITHIN_BOUNDS)

    def scale(self, preconditioner: Preconditioner, step: Array, change: Array) -> Array:
        """Only the coefficients that moved count, and a Hessian's inverse says little about so few."""
        if preconditioner.is_hessian:
            return dot(step, preconditioner.times(step[:, None])[:, 0]) / dot(step, change)
        return super().scale(preconditioner, step, sum_to_zero(change * (step != 0)))


class Curvature(NamedTuple):
    """B = preconditioner / scale + Uᵀ diag(signs) U, for a few rows U."""

    preconditioner: Preconditioner
    scale: Array = np.ones((1, 1, 1), np.float32)
    rows: Array | None = None  # (M, r, Q)
    signs: Array | None = None  # (r,)

    @classmethod
    def corrected(cls, preconditioner: Preconditioner, pairs: Pairs) -> "Curvature":
        """Return L-BFGS's B = B₀ + YᵀY - WᵀC⁻¹W, where W = S B₀ + L Y and C = S B₀ Sᵀ + L Lᵀ.

        L_ij is s_i · y_j if pair i is newer than pair j, and otherwise 0.
        """
        size = pairs.inverse.shape[1]
        if not (used := upper_bound(pairs.n_added, size)):
            return cls(preconditioner, pairs.scale)
        age = (pairs.n_added - 1 - np.arange(used, dtype=np.int32)) % size
        steps, changes = (part[:, :used] * (age < pairs.n_added).mT for part in (pairs.steps, pairs.changes))
        products = preconditioner.times(steps.reshape(*steps.shape[:2], *preconditioner.diagonal.shape[1:]))
        products, lower = products.reshape(steps.shape) / pairs.scale, matmul(steps, changes.mT) * (age.mT < age)
        inner = matmul(products, steps.mT) + matmul(lower, lower.mT)
        damping = 100 * np.finfo(inner.dtype).eps * diagonal_of(inner) + (diagonal_of(inner) <= 0)
        removed = matmul(inverse_cholesky(inner + as_diagonal(damping)), products + matmul(lower, changes))
        rows = xp.concatenate([changes, xp.where(xp.isfinite(removed), removed, 0)], axis=1)
        return cls(preconditioner, pairs.scale, rows, np.repeat(np.array([1, -1], np.float32), used))

    def times(self, step: Array) -> Array:
        product = self.preconditioner.times(step[:, None])[:, 0] / self.scale
        if self.rows is None:
            return product
        return product + matmul(matmul(flat(step), self.rows.mT) * self.signs, self.rows).reshape(product.shape)


def minimise_model(task: Task, state: State, curvature: Curvature) -> tuple[Array, Array]:
    """Return (the direction, the gap). Where B is an array in NumPy, the penalty's exact step is tried first.

    Accelerated proximal gradient descent needs only products with B. So it serves every preconditioner, can be
    compiled, and takes all the members at once, which is the quicker way for hundreds of small ones.
    """
    point, penalty = state.point, task.problem.penalty.nonsmooth
    assert penalty is not None
    descend = functools.partial(_by_descent, point, penalty, curvature, task.problem.eps)
    n_members, n_parameters = len(point.theta), point.theta[0].size
    many_and_small = n_parameters < _SMALL_MODEL and n_members * n_parameters**0.5 > _WORTH_DESCENT
    if many_and_small or not isinstance(curvature.preconditioner, Hessian) or in_jax(point, penalty, curvature):
        return descend()
    step = each_member(_exactly, point, penalty, curvature)
    found = step, abs(_fall(point, penalty, step, curvature.times(step)))
    return when(xp.isnan(found[1]) & xp.isfinite(point.value), descend, found)


def _fall(point: Point, penalty: Nonsmooth, step: Array, product: Array) -> Array:
    """Return the model's fall along a step, given its `product` with B."""
    return -dot(point.gradient + product / 2, step) - penalty.change(point.theta, step)


def _exactly(point: Point, penalty: Nonsmooth, curvature: Curvature) -> Array:
    hessian, (scale, rows, signs) = cast(Hessian, curvature.preconditioner), curvature[1:]
    matrix = hessian.gram[0] / scale[0]
    matrix.flat[:: len(matrix) + 1] += np.broadcast_to(hessian.l2 / scale, point.theta.shape).ravel()
    if rows is not None:
        matrix += (rows[0].T * signs) @ rows[0]
    return penalty.exact_step(point.theta.astype(float), point.gradient, matrix).reshape(point.theta.shape)


class _Iterate(NamedTuple):
    step: Array
    product: Array  # B step
    ahead: Array  # the step, carried on by momentum
    product_ahead: Array
    momentum: Array
    lipschitz: Array  # a bound on B, in units of its diagonal
    least_move: Array  # the least squared size of a move so far


def _by_descent(point: Point, penalty: Nonsmooth, curvature: Curvature, eps: float) -> tuple[Array, Array]:
    """This is FISTA (Beck and Teboulle 2009), with the restarts of O'Donoghue and Candès (2015)."""
    theta, gradient = point.theta, point.gradient
    diagonal = nonzero(curvature.preconditioner.diagonal / curvature.scale)
    most = int(np.clip(1e7 / theta[0].size, 50, 3000))  # iterations, which for a huge model cost more than passes
    reduction = 1e-4 if isinstance(curvature.preconditioner, Diagonal) else 1e-6  # a rough model deserves less

    def proximal_move(start: Array, slope: Array, bound: Array) -> Array:
        return penalty.proximal_step(theta, start - slope / bound, bound)

    def iterate(at: _Iterate) -> _Iterate:
        step = proximal_move(at.ahead, gradient + at.product_ahead, at.lipschitz * diagonal)
        product, move, advance = curvature.times(step), step - at.ahead, step - at.step
        size, overshot = dot(move, diagonal * move), dot(diagonal * move, advance) < 0
        momentum = xp.where(overshot, 1, (1 + xp.sqrt(1 + 4 * at.momentum**2)) / 2)
        carry = xp.where(overshot, 0, (at.momentum - 1) / momentum)
        ahead = step + carry * advance, product + carry * (product - at.product)
        moved = _Iterate(
            step, product, *ahead, momentum, at.lipschitz, xp.minimum(at.lipschitz**2 * size, at.least_move)
        )
        too_long = dot(move, product - at.product_ahead) > at.lipschitz * size
        return select(too_long, at._replace(lipschitz=1.5 * at.lipschitz), moved)

    zero, one = 0 * gradient, 1 + 0 * point.value
    first_move = proximal_move(zero, gradient, diagonal)
    first_size = dot(first_move, diagonal * first_move)
    # A smaller move is lost in the rounding of the slope, and along a flat direction such moves would never end.
    enough = xp.maximum(reduction * first_size, eps**2 * abs(point.value))
    _, last = while_any(
        lambda state: (state[0] < most) & (state[1].least_move > enough),
        (np.int32(0), _Iterate(zero, zero, zero, zero, one, one, first_size)),
        lambda state: (state[0] + _BETWEEN_CHECKS, repeat(_BETWEEN_CHECKS, iterate, state[1])),
    )
    unfinished = last.least_move > enough
    return last.step, abs(_fall(point, penalty, last.step, last.product)) * xp.where(unfinished, UNFINISHED, 1)
