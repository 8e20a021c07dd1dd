"""The Hessian itself, H = Σ weight y (1 - y) x xᵀ + l2 I, which is Q x Q."""

from dataclasses import replace
from typing import ClassVar

from jaxlogreg.arrays import (
    Array,
    as_diagonal,
    diagonal_of,
    matmul,
    matmul_transposed,
    nonzero,
    pytree,
    small_product,
    xp,
)
from jaxlogreg.data.block import Block
from jaxlogreg.members import flat, total
from jaxlogreg.objective.likelihoods import Likelihood, untempered
from jaxlogreg.objective.params import sum_to_zero
from jaxlogreg.objective.problem import Problem
from jaxlogreg.objective.sums import data_hessian
from jaxlogreg.solvers.preconditioners import normal_draws
from jaxlogreg.solvers.preconditioners.factor import STEP_ERROR, Factor, factorise, penalty_curvature

USEFUL_HESSIAN = 2048  # up to this many parameters, the Hessian saves more passes than it costs
_NULL_EMPHASIS = 30  # probes stress null directions this much, so that the next sample finds the rows that were missed
_INFERENCE_ERROR = 1e-3  # the relative error in H⁻¹ that standard errors can tolerate


@pytree
class Hessian:
    """The factorised Hessian.

    With more than two classes, adding the same vector to every class's parameters changes no probability. The rows give
    H no curvature along such a shift, so some is added before H is factorised.
    """

    gram: Array  # the rows' part of H, which members can share; None unless proximal steps need it
    l2: Array
    diagonal: Array
    factor: Factor  # the factor of H, including the added curvature
    shift_curvature: Array  # (M, 1, P): the curvature added along a shift of all the classes; None for two classes

    is_hessian: ClassVar[bool] = True
    sees_collinear_columns: ClassVar[bool] = True

    @staticmethod
    def sums(problem: Problem, theta: Array) -> Array:
        return problem.data.total(data_hessian, problem.likelihood, theta, gram=theta.size // len(theta))

    @classmethod
    def of(cls, problem: Problem, theta: Array, sums: Array, error: float = STEP_ERROR) -> "Hessian":
        """Add the penalty to the rows' Hessian `sums`, (M, Q, Q), and factorise it to the relative `error`."""
        penalty = problem.penalty
        outputs, width = theta.shape[1:]
        of_rows = diagonal_of(sums).reshape(-1, outputs, width)
        added = penalty_curvature(penalty, of_rows)
        hessian = sums + as_diagonal(flat(added))
        shift_curvature = None
        if outputs > 1:
            # Without `nonzero`, an empty column would have K flat directions.
            shift_curvature = nonzero((of_rows + added).mean(1, keepdims=True))
            hessian = hessian + xp.tile(as_diagonal(shift_curvature / outputs), (1, outputs, outputs))

        def in_basis(basis: Array) -> Array:
            """Return W H Wᵀ for the basis W, from another pass over the rows."""
            directions = basis.reshape(len(basis), -1, outputs, width)
            rows = (xp.sqrt(added)[:, None] * directions).reshape(basis.shape)
            if outputs > 1:
                rows = xp.concatenate([rows, xp.sqrt(shift_curvature / outputs) * directions.sum(2)], axis=2)
            along = problem.data.total(_gram_along, problem.likelihood, theta, directions, gram=outputs * width)
            return along + matmul_transposed(rows, rows)

        factor = factorise(hessian, in_basis, problem.eps, error)
        gram = None
        if not penalty.is_smooth:
            gram = sums if outputs == 1 else _flat_across_classes(sums, outputs)
        return cls(gram, penalty.l2, of_rows + penalty.l2, factor, shift_curvature)

    @property
    def inflation(self) -> Array:
        return self.factor.inflation

    @property
    def nullity(self) -> Array:
        return total(self.factor.null)

    def variances(self) -> Array:
        return (self.factor.root**2).sum(2).reshape(-1, *self.diagonal.shape[1:])

    def flat_columns(self) -> Array:
        return self.factor.flat(flat(self.diagonal)).reshape(-1, *self.diagonal.shape[1:]).any(1, keepdims=True)

    def times(self, steps: Array) -> Array:
        of_rows = matmul(steps.reshape(*steps.shape[:2], -1), self.gram)
        return of_rows.reshape(-1, *steps.shape[1:]) + self.l2[:, None] * steps

    def solve(self, gradient: Array) -> Array:
        root = self.factor.root
        step = small_product(small_product(flat(gradient), root, axis=-2), root, axis=-1)
        return sum_to_zero(step.reshape(-1, *gradient.shape[1:]))

    def whitened(self, gradient: Array) -> Array:
        return small_product(flat(gradient), self.factor.root, axis=-2)

    def probes(self) -> Array:
        shape = self.diagonal.shape[1:]
        null = self.factor.null
        draws = normal_draws(7 if shape[0] == 1 else 3, null.shape[-1]) * xp.where(null, _NULL_EMPHASIS, 1)
        return matmul_transposed(draws, self.factor.root).reshape(len(null), -1, *shape)


def exact_hessian(problem: Problem, theta: Array, error: float = _INFERENCE_ERROR) -> Hessian:
    """Return the true Hessian at theta. Nearly collinear columns cost a second pass.

    A solver's Hessian differs from this one, because it is tempered: badly misfitted rows keep some curvature.
    """
    problem = replace(problem, likelihood=untempered(problem.likelihood))
    return Hessian.of(problem, theta, Hessian.sums(problem, theta), error)


def _gram_along(block: Block, likelihood: Likelihood, theta: Array, directions: Array) -> Array:
    """Return one block's part of W H Wᵀ, (M, Q, Q), where the rows of W are the `directions`, (M, Q, K, P)."""
    z = likelihood.tempered(block.log_odds(theta), block.y)
    h, change = likelihood.curvature_along(z[:, None], block.times(directions))
    rows = xp.sqrt(block.weight[:, None] * h) * change
    rows = rows.reshape(*rows.shape[:2], -1)
    return matmul_transposed(rows, rows)


def _flat_across_classes(gram: Array, outputs: int) -> Array:
    """Remove the curvature that rounding has left along a shift of all the classes, for proximal steps.

    The matrix is also made symmetric. A sum in float32 is not quite symmetric, and Cholesky reads only one triangle, so
    it would find curvature along the shift again.
    """
    by_class = (gram / 2 + gram.mT / 2).reshape(len(gram), outputs, -1, outputs, gram.shape[-1] // outputs)
    by_class = by_class - by_class.mean(1, keepdims=True)
    return (by_class - by_class.mean(3, keepdims=True)).reshape(gram.shape)
