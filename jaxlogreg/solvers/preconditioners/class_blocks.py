"""For many classes whose curvature lies on different rows: the Hessian's diagonal blocks, one for each class."""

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

_ROWS_FOR_A_COLUMN = 8  # in a class's sample, which is then within about a third of its block
_IMPORTANCE_FLOOR = 0.02  # of the mean, and low, since a curvature is known exactly


@pytree
class ClassBlocks:
    """Each block is summed on rows drawn by that class's own curvature. It is for fits that have a penalty."""

    blocks: Array  # (M, K, P, P), with the penalty
    roots: Array  # of their inverses, as in `Factor`
    diagonal: Array
    inflation: Array

    is_hessian: ClassVar[bool] = False
    nullity: ClassVar[Array] = np.zeros((1, 1, 1), np.int32)

    @staticmethod
    def sums(problem: Problem, theta: Array) -> None:
        """There are none to share, since each member draws its own rows."""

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
    """Each class is taken as a member of its own, whose weights are its curvatures."""
    rows, (outputs, width) = as_rows(problem.data), theta.shape[1:]
    curvatures = rows.per_row(_curvatures, problem.likelihood, theta)
    unweighted = Rows(rows.X, rows.y, None, None, rows.placement, rows.intercept, centre=rows.centre)

    def of_class(index: Array, curvatures: Array) -> tuple[Array, Array, Array]:
        sample = unweighted.take(rows.compute(_draw, curvatures, index, fixed=(_ROWS_FOR_A_COLUMN * width,)))
        gram = sample.total(_gram, None, gram=width)
        added = penalty_curvature(problem.penalty, diagonal_of(gram))

        def in_basis(basis: Array) -> Array:
            return sample.total(_gram, basis, gram=width) + matmul_transposed(basis * added, basis)

        factor = factorise(block := gram + as_diagonal(added), in_basis, problem.eps)
        return block, factor.root, factor.inflation

    classes = np.arange(outputs, dtype=np.int32).reshape(-1, 1, 1)
    blocks, roots, inflations = each_member(of_class, classes, curvatures, in_turn=True, threads=cpu_cores())
    diagonal = diagonal_of(blocks).swapaxes(0, 1)
    return fetch(ClassBlocks(blocks[None], roots[None], diagonal, inflations.sum(0, keepdims=True)))


def _curvatures(block: Block, likelihood: Likelihood, theta: Array) -> Array:
    return block.weight * likelihood.curvature(likelihood.tempered(block.log_odds(theta), block.y))


def _draw(size: int, curvatures: Array, index: Array) -> Choice:
    """Return rows whose factors hold their curvature."""
    own = xp.take(curvatures, index[0, 0], axis=1)
    choice = choose_by_importance(size, _IMPORTANCE_FLOOR, own)
    return choice._replace(factor=choice.factor * own[0, 0][choice.indices])


def _gram(block: Block, directions: Array | None) -> Array:
    return block.gram(block.weight) if directions is None else weighted_gram(block.times(directions).mT, block.weight)
