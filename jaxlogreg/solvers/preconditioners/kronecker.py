"""For many classes: H ≈ A ⊗ G + l2, with one K x K matrix A of classes and one Gram matrix G of features."""

from typing import ClassVar

import numpy as np

from jaxlogreg.arrays import Array, as_diagonal, diagonal_of, eigh, matmul, matmul_transposed, pytree, weighted_gram, xp
from jaxlogreg.data.block import Block
from jaxlogreg.members import total
from jaxlogreg.objective.likelihoods import Likelihood, over_classes
from jaxlogreg.objective.params import sum_to_zero
from jaxlogreg.objective.problem import Problem
from jaxlogreg.solvers.preconditioners import normal_draws
from jaxlogreg.solvers.preconditioners.factor import STEP_ERROR, Factor, factorise, penalty_curvature

_LEAST_CLASS_CURVATURE = 1e-6  # relative to the mean; a class with no curvature would take an infinite step


@pytree
class Kronecker:
    """The preconditioner A ⊗ G + l2, which is inverted in a basis of classes and a basis of features."""

    classes: Array  # A, with a mean eigenvalue of 1
    features: Array  # G
    l2: Array
    class_basis: Array  # (M, K, K)
    feature_basis: Array  # (M, P, P)
    spectrum: Array  # (M, K, P): the preconditioner is diagonal in those two bases, and this is the diagonal
    factor: Factor  # the factor of G + l2
    diagonal: Array

    is_hessian: ClassVar[bool] = False
    sees_collinear_columns: ClassVar[bool] = True

    @staticmethod
    def sums(problem: Problem, theta: Array) -> tuple[Array, Array]:
        return problem.data.total(_sums, problem.likelihood, theta, gram=theta.shape[-1])

    @classmethod
    def of(cls, problem: Problem, theta: Array, sums: tuple[Array, Array], error: float = STEP_ERROR) -> "Kronecker":
        """Find the bases in which the summed A and G, and the penalty, are all diagonal."""
        classes, features = sums
        n_classes, width = theta.shape[1:]
        l2 = problem.penalty.l2
        added = penalty_curvature(problem.penalty, diagonal_of(features))

        def in_basis(basis: Array) -> Array:
            of_rows = problem.data.total(_features_along, problem.likelihood, theta, basis, gram=width)
            return of_rows + matmul_transposed(basis * added, basis)

        classes = classes * (n_classes - 1) / total(diagonal_of(classes))
        class_values, class_basis = eigh(classes + 1 / n_classes)  # gives a shift of all the classes some curvature
        # Adding zero puts the factorisations in order. Under `vmap`, two at once can deadlock JAX 0.10 on two cores.
        factor = factorise(features + as_diagonal(added) + 0 * total(class_values), in_basis, problem.eps, error)
        penalty_share, rotation = eigh(matmul(factor.root.mT * added, factor.root))
        penalty_share = xp.clip(penalty_share, 0, 1)
        spectrum = xp.maximum(class_values.mT, _LEAST_CLASS_CURVATURE) * (1 - penalty_share) + penalty_share
        diagonal = diagonal_of(classes).mT * diagonal_of(features) + l2
        return cls(classes, features, l2, class_basis, matmul(factor.root, rotation), spectrum, factor, diagonal)

    @property
    def inflation(self) -> Array:
        return self.classes.shape[-1] * self.factor.inflation

    @property
    def nullity(self) -> Array:
        return total(self.factor.null)

    def variances(self) -> Array:
        return matmul(self.class_basis**2, matmul(1 / self.spectrum, self.feature_basis.mT**2))

    def flat_columns(self) -> Array:
        return self.factor.flat(diagonal_of(self.features) + self.l2)

    def times(self, steps: Array) -> Array:
        return matmul(self.classes[:, None], matmul(steps, self.features[:, None])) + self.l2[:, None] * steps

    def solve(self, gradient: Array) -> Array:
        return sum_to_zero(self._from_bases(self.whitened(gradient) / xp.sqrt(self.spectrum)))

    def whitened(self, gradient: Array) -> Array:
        return matmul(self.class_basis.mT, matmul(gradient, self.feature_basis)) / xp.sqrt(self.spectrum)

    def probes(self) -> Array:
        draws = normal_draws(2, *self.spectrum.shape[1:]) / xp.sqrt(self.spectrum[:, None])
        return matmul(self.class_basis[:, None], matmul(draws, self.feature_basis.mT[:, None]))

    def _from_bases(self, coordinates: Array) -> Array:
        return matmul(self.class_basis, matmul(coordinates, self.feature_basis.mT))


def _curvatures(block: Block, likelihood: Likelihood, theta: Array) -> tuple[Array, Array, Array]:
    """Return (the probabilities, each class's curvature, each row's weighted mean curvature)."""
    z = likelihood.tempered(block.log_odds(theta), block.y)
    by_class = likelihood.curvature(z)
    return likelihood.probabilities(z), by_class, block.weight * over_classes(by_class) / (likelihood.outputs - 1)


def _sums(block: Block, likelihood: Likelihood, theta: Array) -> tuple[Array, Array]:
    """Return one block's part of A, (M, K, K), before it is normalised, and of G, (M, P, P)."""
    y, by_class, mean = _curvatures(block, likelihood, theta)
    same_class = np.eye(likelihood.outputs, dtype=bool)
    return xp.where(same_class, matmul(block.weight, by_class.mT), -weighted_gram(y.mT, block.weight)), block.gram(mean)


def _features_along(block: Block, likelihood: Likelihood, theta: Array, basis: Array) -> Array:
    """Return one block's part of W G Wᵀ for the basis W."""
    return weighted_gram(block.times(basis).mT, _curvatures(block, likelihood, theta)[2])
