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

USEFUL_HESSIAN = 2048  # and up to here it still saves more passes than it costs
_NULL_EMPHASIS = 30  # among probes: a direction that a sample missed altogether is the one to look for
_INFERENCE_ERROR = 1e-3  # in H⁻¹, for standard errors


@pytree
class Hessian:
    gram: Array  # the rows' part of H, which members can share; None unless there are proximal steps to need it
    l2: Array
    diagonal: Array
    factor: Factor  # of H; for K > 2 classes, with `gauge` added along the direction that all classes share
    gauge: Array  # (M, 1, P); None for two classes

    is_hessian: ClassVar[bool] = True

    @staticmethod
    def sums(problem: Problem, theta: Array) -> Array:
        return problem.data.total(data_hessian, problem.likelihood, theta, gram=theta.size // len(theta))

    @classmethod
    def of(cls, problem: Problem, theta: Array, sums: Array, error: float = STEP_ERROR) -> "Hessian":
        penalty, (outputs, width) = problem.penalty, theta.shape[1:]
        of_rows = diagonal_of(sums).reshape(-1, outputs, width)
        added = penalty_curvature(penalty, of_rows)
        hessian, gauge = sums + as_diagonal(flat(added)), None
        if outputs > 1:
            gauge = nonzero((of_rows + added).mean(1, keepdims=True))  # or an empty column has K flat directions
            hessian = hessian + xp.tile(as_diagonal(gauge / outputs), (1, outputs, outputs))

        def in_basis(basis: Array) -> Array:
            directions = basis.reshape(len(basis), -1, outputs, width)
            rows = (xp.sqrt(added)[:, None] * directions).reshape(basis.shape)
            if outputs > 1:
                rows = xp.concatenate([rows, xp.sqrt(gauge / outputs) * directions.sum(2)], axis=2)
            along = problem.data.total(_gram_along, problem.likelihood, theta, directions, gram=outputs * width)
            return along + matmul_transposed(rows, rows)

        factor = factorise(hessian, in_basis, problem.eps, error)
        gram = None
        if not penalty.is_smooth:
            gram = sums if outputs == 1 else _flat_across_classes(sums, outputs)
        return cls(gram, penalty.l2, of_rows + penalty.l2, factor, gauge)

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
        shape, null = self.diagonal.shape[1:], self.factor.null
        draws = normal_draws(7 if shape[0] == 1 else 3, null.shape[-1]) * xp.where(null, _NULL_EMPHASIS, 1)
        return matmul_transposed(draws, self.factor.root).reshape(len(null), -1, *shape)


def exact_hessian(problem: Problem, theta: Array, error: float = _INFERENCE_ERROR) -> Hessian:
    """Return the true Hessian, which is not tempered as a solver's is. Nearly collinear columns cost a second pass."""
    problem = replace(problem, likelihood=untempered(problem.likelihood))
    return Hessian.of(problem, theta, Hessian.sums(problem, theta), error)


def _gram_along(block: Block, likelihood: Likelihood, theta: Array, directions: Array) -> Array:
    z = likelihood.tempered(block.log_odds(theta), block.y)
    h, change = likelihood.curvature_along(z[:, None], block.times(directions))
    rows = xp.sqrt(block.weight[:, None] * h) * change
    rows = rows.reshape(*rows.shape[:2], -1)
    return matmul_transposed(rows, rows)


def _flat_across_classes(gram: Array, outputs: int) -> Array:
    """Remove the curvature that rounding has left along the direction that all classes share, for proximal steps.

    A sum in float32 is not quite symmetric either, and Cholesky, which reads one triangle, would find it curved again.
    """
    by_class = (gram / 2 + gram.mT / 2).reshape(len(gram), outputs, -1, outputs, gram.shape[-1] // outputs)
    by_class = by_class - by_class.mean(1, keepdims=True)
    return (by_class - by_class.mean(3, keepdims=True)).reshape(gram.shape)
