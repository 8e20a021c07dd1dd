"""The Hessian's diagonal blocks, one for each class. They suit many classes whose curvature lies on different rows."""

from typing import ClassVar

import numpy as np

from jaxlogreg.arrays import Array, as_diagonal, diagonal_of, matmul, matmul_transposed, pytree, weighted_gram, xp
from jaxlogreg.data.block import Block, Choice, choose_by_importance
from jaxlogreg.data.rows import Rows, as_rows
from jaxlogreg.members import each_member
from jaxlogreg.objective.likelihoods import Likelihood
from jaxlogreg.objective.params import sum_to_zero
from jaxlogreg.objective.problem import Problem
from jaxlogreg.runtime.programs import fetch
from jaxlogreg.runtime.threads import cpu_cores
from jaxlogreg.solvers.preconditioners import normal_draws
from jaxlogreg.solvers.preconditioners.factor import factorise, penalty_curvature

_ROWS_FOR_A_COLUMN = 8  # with this many sampled rows for each column, a block's error is about a third
_IMPORTANCE_FLOOR = 0.02  # relative to the mean importance; it can be low, since each curvature is known exactly


@pytree
class ClassBlocks:
    """A block-diagonal preconditioner, for penalised fits whose data are `Rows`.

    Each class's block is summed on a sample of rows that are drawn in proportion to their curvature for that class.
    """

    blocks: Array  # (M, K, P, P), with the penalty
    roots: Array  # (M, K, P, P): a block's inverse is root rootᵀ, as in `Factor`
    diagonal: Array
    inflation: Array

    is_hessian: ClassVar[bool] = False
    sees_collinear_columns: ClassVar[bool] = True
    nullity: ClassVar[Array] = np.zeros((1, 1, 1), np.int32)

    @staticmethod
    def sums(problem: Problem, theta: Array) -> None:
        """Return None. Each member draws different rows, so there are no sums to share."""

    @classmethod
    def of(cls, problem: Problem, theta: Array, sums: None) -> "ClassBlocks":
        return each_member(_measure, problem, theta, in_turn=True)

    def variances(self) -> Array:
        return (self.roots**2).sum(3)

    def flat_columns(self) -> Array:
        return np.zeros((1, 1, self.diagonal.shape[-1]), bool)

    def times(self, steps: Array) -> Array:
        return matmul(steps.swapaxes(1, 2), self.blocks).swapaxes(1, 2)

    def solve(self, gradient: Array) -> Array:
        return sum_to_zero(matmul(self.whitened(gradient)[:, :, None], self.roots.mT)[:, :, 0])

    def whitened(self, gradient: Array) -> Array:
        return matmul(gradient[:, :, None], self.roots)[:, :, 0]

    def probes(self) -> Array:
        outputs, width = self.diagonal.shape[1:]
        return matmul(normal_draws(outputs, 2, width), self.roots.mT).swapaxes(1, 2)


def _measure(problem: Problem, theta: Array) -> ClassBlocks:
    """Measure one member's blocks. Each class is treated as a member whose row weights are that class's curvatures."""
    rows = as_rows(problem.data)
    outputs, width = theta.shape[1:]
    curvatures = rows.per_row(_curvatures, problem.likelihood, theta)
    unweighted = Rows(rows.X, rows.y, None, None, rows.placement, rows.intercept, centre=rows.centre)

    def of_class(index: Array, curvatures: Array) -> tuple[Array, Array, Array]:
        """Return one class's (block, root of the inverse, inflation)."""
        choice = rows.compute(_draw, curvatures, index, fixed=(_ROWS_FOR_A_COLUMN * width,))
        sample = unweighted.take(choice)
        gram = sample.total(_gram, None, gram=width)
        added = penalty_curvature(problem.penalty, diagonal_of(gram))

        def in_basis(basis: Array) -> Array:
            return sample.total(_gram, basis, gram=width) + matmul_transposed(basis * added, basis)

        block = gram + as_diagonal(added)
        factor = factorise(block, in_basis, problem.eps)
        return block, factor.root, factor.inflation

    classes = np.arange(outputs, dtype=np.int32).reshape(-1, 1, 1)
    blocks, roots, inflations = each_member(of_class, classes, curvatures, in_turn=True, threads=cpu_cores())
    diagonal = diagonal_of(blocks).swapaxes(0, 1)
    return fetch(ClassBlocks(blocks[None], roots[None], diagonal, inflations.sum(0, keepdims=True)))


def _curvatures(block: Block, likelihood: Likelihood, theta: Array) -> Array:
    """Return each row's weighted curvature for each class, (M, K, n)."""
    return block.weight * likelihood.curvature(likelihood.tempered(block.log_odds(theta), block.y))


def _draw(size: int, curvatures: Array, index: Array) -> Choice:
    """Draw `size` rows by their curvature for the class `index`. Each row's factor includes that curvature."""
    of_class = xp.take(curvatures, index[0, 0], axis=1)
    choice = choose_by_importance(size, _IMPORTANCE_FLOOR, of_class)
    return choice._replace(factor=choice.factor * of_class[0, 0][choice.indices])


def _gram(block: Block, directions: Array | None) -> Array:
    """Return Σ weight x xᵀ, or the same Gram matrix in the basis whose rows are `directions`."""
    return block.gram(block.weight) if directions is None else weighted_gram(block.times(directions).mT, block.weight)
