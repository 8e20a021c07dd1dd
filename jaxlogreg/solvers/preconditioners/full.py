"""The Hessian itself, P x P."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from jaxlogreg.arrays import Array, matmul, pytree, xp
from jaxlogreg.data.block import Block
from jaxlogreg.objective.likelihoods import Likelihood
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.sums import data_hessian
from jaxlogreg.solvers.preconditioners.base import normal_draws, sum_to_zero
from jaxlogreg.solvers.preconditioners.factor import Factor, factorise, ridge
from jaxlogreg.solvers.problem import Problem

_NULL_EMPHASIS = 30  # a direction that a sample missed altogether is the one to look for


@pytree
class Hessian:
    gram: Array  # the rows' part of H, kept apart from the penalty so that a batch can share it
    l2: Array
    diagonal: Array
    factor: Factor  # of H; for a softmax, of H + `gauge` on the direction that all classes share
    gauge: Array  # (D + 1,)

    is_hessian: ClassVar[bool] = True

    @staticmethod
    def sums(problem: Problem, theta: Array) -> Any:
        return problem.data.total(_gram, problem.likelihood, theta, gram=theta.size)

    @classmethod
    def measure(cls, problem: Problem, theta: Array, error: float, sums: Any = None) -> "Hessian":
        data, likelihood = problem.data, problem.likelihood
        gram = cls.sums(problem, theta) if sums is None else sums
        hessian, diagonal, added, gauge = _with_penalty(gram, problem.penalty, theta)

        def in_basis(basis: Array) -> Array:
            directions = _as_thetas(basis, theta)
            of_rows = data.total(_gram_along, likelihood, theta, directions, gram=theta.size)
            return _plus_penalty_along(of_rows, directions, added, gauge)

        factor = factorise(hessian, in_basis, float(np.finfo(data.dtype).eps), error)
        return cls(gram, problem.penalty.l2, diagonal, factor, gauge)

    @property
    def inflation(self) -> Array:
        return self.factor.inflation

    @property
    def nullity(self) -> Array:
        return self.factor.null.sum()

    def variances(self) -> Array:
        return (self.factor.root**2).sum(1).reshape(self.diagonal.shape)

    def flat_columns(self) -> Array:
        return self.factor.flat(self.diagonal.ravel()).reshape(-1, len(self.l2)).any(0)

    def times(self, step: Array) -> Array:
        classes = step.shape[:-1]
        of_rows = matmul(sum_to_zero(step, classes).ravel(), self.gram).reshape(step.shape)
        return sum_to_zero(of_rows, classes) + self.l2 * step

    def to_array(self) -> Array:
        """The matrix by which `times` multiplies."""
        shape, gram = self.diagonal.shape, self.gram
        if shape[:-1]:
            by_class = gram.reshape(*shape, *shape)
            by_class = by_class - by_class.mean(0)
            gram = (by_class - by_class.mean(2, keepdims=True)).reshape(gram.shape)
        return gram + xp.diag(xp.broadcast_to(self.l2, shape).ravel()) if self.l2.any() else gram

    def solve(self, gradient: Array) -> Array:
        root = self.factor.root
        return sum_to_zero(matmul(root, matmul(gradient.ravel(), root)).reshape(gradient.shape), gradient.shape[:-1])

    def probes(self) -> Array:
        shape, null = self.diagonal.shape, self.factor.null
        draws = normal_draws(3 if shape[:-1] else 7, null.shape) * xp.where(null, _NULL_EMPHASIS, 1)
        return matmul(draws, self.factor.root.T).reshape(-1, *shape)


def exact_hessian(problem: Problem, theta: Array, error: float = 1e-3) -> Hessian:
    """Not tempered, as a solver's is. It takes one blocked pass; two where columns are nearly collinear."""
    untempered = replace(problem.likelihood, worst_misfit=np.inf)
    return Hessian.measure(replace(problem, likelihood=untempered), theta, error)


def _gram(block: Block, likelihood: Likelihood, theta: Array) -> Array:
    return data_hessian(block, likelihood, likelihood.tempered(block.log_odds(theta), block.y))


def _gram_along(block: Block, likelihood: Likelihood, theta: Array, directions: Array) -> Array:
    h, change = likelihood.spread(likelihood.tempered(block.log_odds(theta), block.y), block.times(directions))
    rows = (xp.sqrt(block.weight * h) * change).reshape(len(directions), -1)
    return matmul(rows, rows.T)


def _as_thetas(basis: Array, theta: Array) -> Array:
    return basis.T.reshape(-1, *theta.shape)


def _with_penalty(gram: Array, penalty: Penalty, theta: Array) -> tuple[Array, Array, Array, Array]:
    of_rows = xp.diagonal(gram).reshape(theta.shape)
    added = ridge(penalty, of_rows)
    hessian, gauge = gram + xp.diag(added.ravel()), 0 * penalty.l2
    if theta.ndim == 2:
        gauge = (of_rows + added).mean(0)
        hessian = hessian + xp.tile(xp.diag(gauge / len(theta)), (len(theta), len(theta)))
    return hessian, of_rows + penalty.l2, added, gauge


def _plus_penalty_along(of_rows: Array, directions: Array, added: Array, gauge: Array) -> Array:
    rows = (xp.sqrt(added) * directions).reshape(len(directions), -1)
    if added.ndim == 2:
        rows = xp.concatenate([rows, xp.sqrt(gauge / len(added)) * directions.sum(1)], axis=1)
    return of_rows + matmul(rows, rows.T)
