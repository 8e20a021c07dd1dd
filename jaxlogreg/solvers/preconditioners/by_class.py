"""For many classes whose curvature lies on different rows: the Hessian's diagonal blocks, one for each class."""

from typing import Any, ClassVar

import numpy as np

from jaxlogreg.arrays import Array, matmul, pytree, weighted_gram, xp
from jaxlogreg.batched import each_member
from jaxlogreg.data.block import Block
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.sampling import choose_by_importance
from jaxlogreg.objective.likelihoods import Likelihood
from jaxlogreg.programs import fetch
from jaxlogreg.solvers.preconditioners.base import normal_draws, sum_to_zero
from jaxlogreg.solvers.preconditioners.factor import Factor, factorise, ridge
from jaxlogreg.solvers.problem import Problem
from jaxlogreg.threads import cpu_cores, map_in_threads

_ROWS_FOR_A_COLUMN = 8


@pytree
class ClassBlocks:
    """Each block is summed on rows drawn by that class's own curvature. It is for fits that have a penalty."""

    blocks: Array  # (K, D + 1, D + 1), with the penalty
    roots: Array  # of their inverses, as in `Factor`
    diagonal: Array
    inflation: Array

    is_hessian: ClassVar[bool] = False
    nullity: ClassVar[Array] = np.int32(0)

    @staticmethod
    def sums(problem: Problem, theta: Array) -> None:
        """There are none to share, since each fit draws its own rows."""

    @classmethod
    def measure(cls, problem: Problem, theta: Array, error: float, sums: Any = None) -> "ClassBlocks":
        return each_member(lambda problem, theta: _measure(problem, theta, error), problem, theta)

    def variances(self) -> Array:
        return (self.roots**2).sum(2)

    def flat_columns(self) -> Array:
        return np.zeros(self.diagonal.shape[-1], bool)

    def times(self, step: Array) -> Array:
        return matmul(self.blocks, step[:, :, None])[:, :, 0]

    def solve(self, gradient: Array) -> Array:
        whitened = matmul(gradient[:, None, :], self.roots)[:, 0]
        return sum_to_zero(self._from_whitened(whitened), gradient.shape[:1])

    def probes(self) -> Array:
        return xp.stack([self._from_whitened(draw) for draw in normal_draws(2, self.diagonal.shape)])

    def _from_whitened(self, whitened: Array) -> Array:
        return matmul(self.roots, whitened[:, :, None])[:, :, 0]


def _measure(problem: Problem, theta: Array, error: float) -> ClassBlocks:
    rows, width = problem.data, theta.shape[-1]
    assert isinstance(rows, Rows)
    curvatures, size = rows.per_row(_curvatures, problem.likelihood, theta), _ROWS_FOR_A_COLUMN * width

    def of_class(index: int) -> tuple[Array, Factor]:
        choice = rows.compute(_draw, curvatures, np.int32(index), fixed=(size,))
        sample = Rows(rows.X, rows.y, None, None, rows.placement, rows.intercept, centre=rows.centre, choice=choice)
        gram = sample.total(_gram, None, gram=width)
        added = ridge(problem.penalty, np.diagonal(gram))

        def in_basis(basis: Array) -> Array:
            return sample.total(_gram, basis.T, gram=width) + (basis.T * added) @ basis

        block = gram + np.diag(added)
        return block, factorise(block, in_basis, float(np.finfo(rows.dtype).eps), error)

    found = map_in_threads(of_class, range(len(theta)), cpu_cores())
    blocks, roots = np.stack([block for block, _ in found]), np.stack([factor.root for _, factor in found])
    inflation = sum(factor.inflation for _, factor in found)
    return fetch(ClassBlocks(blocks, roots, blocks.diagonal(0, 1, 2).copy(), inflation))


def _curvatures(block: Block, likelihood: Likelihood, theta: Array) -> Array:
    return block.weight * likelihood.own_curvature(likelihood.tempered(block.log_odds(theta), block.y))


def _draw(size: int, curvatures: Array, index: Array) -> Any:
    """Rows whose factors hold their curvature."""
    own = curvatures[index]
    choice = choose_by_importance(own, size, floor=0.02)
    return choice._replace(factor=choice.factor * own[choice.indices])


def _gram(block: Block, directions: Array | None) -> Array:
    return block.gram(block.weight) if directions is None else weighted_gram(block.times(directions).T, block.weight)
