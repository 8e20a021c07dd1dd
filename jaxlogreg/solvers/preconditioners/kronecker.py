"""For many classes: H ≈ A ⊗ G + l2, with one K x K matrix of classes and one Gram matrix of features."""

from typing import Any, ClassVar

import numpy as np

from jaxlogreg.arrays import Array, eigh, matmul, pytree, weighted_gram, xp
from jaxlogreg.data.block import Block
from jaxlogreg.objective.likelihoods import Likelihood
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.solvers.preconditioners.base import normal_draws, sum_to_zero
from jaxlogreg.solvers.preconditioners.factor import Factor, factorise, ridge
from jaxlogreg.solvers.problem import Problem


@pytree
class Kronecker:
    classes: Array  # A, with a mean eigenvalue of 1
    features: Array  # G
    l2: Array
    class_basis: Array  # in these two bases M is diagonal,
    feature_basis: Array
    spectrum: Array  # and this is the diagonal, (K, D + 1)
    factor: Factor  # of G + l2

    is_hessian: ClassVar[bool] = False

    @staticmethod
    def sums(problem: Problem, theta: Array) -> Any:
        return problem.data.total(_sums, problem.likelihood, theta, gram=theta.shape[-1])

    @classmethod
    def measure(cls, problem: Problem, theta: Array, error: float, sums: Any = None) -> "Kronecker":
        data, likelihood = problem.data, problem.likelihood
        classes, features = sums or cls.sums(problem, theta)
        hessian, added = _with_penalty(features, problem.penalty)

        def in_basis(basis: Array) -> Array:
            of_rows = data.total(_features_along, likelihood, theta, basis, gram=theta.shape[-1])
            return of_rows + matmul(basis.T * added, basis)

        factor = factorise(hessian, in_basis, float(np.finfo(data.dtype).eps), error)
        return _diagonalised(classes, features, problem.penalty.l2, added, factor)

    @property
    def diagonal(self) -> Array:
        return xp.diagonal(self.classes)[:, None] * xp.diagonal(self.features) + self.l2

    @property
    def inflation(self) -> Array:
        return len(self.classes) * self.factor.inflation

    @property
    def nullity(self) -> Array:
        return self.factor.null.sum()

    def variances(self) -> Array:
        return matmul(self.class_basis**2, matmul(1 / self.spectrum, self.feature_basis.T**2))

    def flat_columns(self) -> Array:
        return self.factor.flat(xp.diagonal(self.features) + self.l2)

    def times(self, step: Array) -> Array:
        return matmul(self.classes, matmul(step, self.features)) + self.l2 * step

    def solve(self, gradient: Array) -> Array:
        return self._from_bases(matmul(self.class_basis.T, matmul(gradient, self.feature_basis)) / self.spectrum)

    def probes(self) -> Array:
        return self._from_bases(normal_draws(2, self.spectrum.shape) / xp.sqrt(self.spectrum))

    def _from_bases(self, coordinates: Array) -> Array:
        return sum_to_zero(matmul(self.class_basis, matmul(coordinates, self.feature_basis.T)), self.spectrum.shape[:1])


def _curvatures(block: Block, likelihood: Likelihood, theta: Array) -> tuple[Array, Array, Array]:
    """(probabilities, each class's own curvature, each row's weighted mean curvature)"""
    z = likelihood.tempered(block.log_odds(theta), block.y)
    own = likelihood.own_curvature(z)
    return likelihood.probabilities(z), own, block.weight * own.sum(0) / (len(z) - 1)


def _sums(block: Block, likelihood: Likelihood, theta: Array) -> tuple[Array, Array]:
    y, own, mean = _curvatures(block, likelihood, theta)
    classes = xp.where(np.eye(len(y), dtype=bool), matmul(own, block.weight), -weighted_gram(y.T, block.weight))
    return classes, block.gram(mean)


def _features_along(block: Block, likelihood: Likelihood, theta: Array, basis: Array) -> Array:
    return weighted_gram(block.times(basis.T).T, _curvatures(block, likelihood, theta)[2])


def _with_penalty(features: Array, penalty: Penalty) -> tuple[Array, Array]:
    added = ridge(penalty, xp.diagonal(features))
    return features + xp.diag(added), added


def _diagonalised(classes: Array, features: Array, l2: Array, added: Array, factor: Factor) -> Kronecker:
    n_classes, root = len(classes), factor.root
    classes = classes * (n_classes - 1) / xp.trace(classes)
    class_values, class_basis = eigh(classes + 1 / n_classes)  # lifts the direction that all classes share
    prior_share, rotation = eigh(matmul(root.T * added, root))
    prior_share = xp.clip(prior_share, 0, 1)
    spectrum = xp.maximum(class_values, 1e-6)[:, None] * (1 - prior_share) + prior_share
    basis = matmul(root, rotation)
    return Kronecker(classes, features, l2, class_basis, basis, spectrum, factor)
