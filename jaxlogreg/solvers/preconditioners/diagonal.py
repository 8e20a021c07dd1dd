"""The diagonal that the Hessian would have if the columns were centred. It suits very many columns."""

from typing import ClassVar

import numpy as np

from jaxlogreg.arrays import Array, nonzero, pytree, xp
from jaxlogreg.data.block import Block
from jaxlogreg.members import total
from jaxlogreg.objective.likelihoods import Likelihood
from jaxlogreg.objective.params import shift_gradient, shift_origin, sum_to_zero
from jaxlogreg.objective.problem import Problem
from jaxlogreg.solvers.preconditioners import normal_draws

_CANCELLATION = 100  # a variance below this many times eps times the mean square may be only rounding error


@pytree
class Diagonal:
    """A preconditioner that is diagonal for centred columns. X itself is never centred, so a sparse X stays sparse."""

    mean: Array  # (M, K, D): the columns' means, weighted by curvature
    centred: Array  # (M, K, P): the Hessian's diagonal for columns centred on those means
    diagonal: Array  # (M, K, P): the Hessian's diagonal for the columns as they are
    inflation: Array

    is_hessian: ClassVar[bool] = False
    sees_collinear_columns: ClassVar[bool] = False
    nullity: ClassVar[Array] = np.zeros((1, 1, 1), np.int32)

    @staticmethod
    def sums(problem: Problem, theta: Array) -> tuple[Array, Array]:
        return problem.data.total(_moments, problem.likelihood, theta)

    @classmethod
    def of(cls, problem: Problem, theta: Array, sums: tuple[Array, Array]) -> "Diagonal":
        first, second = sums
        squares = second[..., :-1]
        weight = second[..., -1:]  # the intercept's column is all ones
        mean = first / nonzero(weight)
        variance = xp.maximum(squares - mean * first, _CANCELLATION * problem.eps * squares)
        centred = xp.concatenate([variance, weight], axis=-1) + problem.penalty.l2
        centred = xp.where(centred == 0, 1, centred)
        diagonal = shift_gradient(centred, mean**2)
        return cls(mean, centred, diagonal, total(diagonal / centred))

    @classmethod
    def of_centred_columns(cls, diagonal: Array) -> "Diagonal":
        """Return the preconditioner that has this diagonal, for columns whose means are taken to be zero."""
        inflation = np.full((len(diagonal), 1, 1), diagonal[0].size, diagonal.dtype)
        return cls(np.zeros(diagonal[..., :-1].shape, diagonal.dtype), diagonal, diagonal, inflation)

    def variances(self) -> Array:
        return 1 / self.centred

    def flat_columns(self) -> Array:
        return np.zeros((1, 1, self.centred.shape[-1]), bool)

    def times(self, steps: Array) -> Array:
        mean = self.mean[:, None]
        return shift_gradient(self.centred[:, None] * shift_origin(steps, mean), mean)

    def solve(self, gradient: Array) -> Array:
        return sum_to_zero(shift_origin(shift_gradient(gradient, -self.mean) / self.centred, -self.mean))

    def whitened(self, gradient: Array) -> Array:
        return shift_gradient(gradient, -self.mean) / xp.sqrt(self.centred)

    def probes(self) -> Array:
        draws = normal_draws(3, *self.centred.shape[1:]) / xp.sqrt(self.centred[:, None])
        return shift_origin(draws, -self.mean[:, None])


def _moments(block: Block, likelihood: Likelihood, theta: Array) -> tuple[Array, Array]:
    """Return Σ h x and Σ h x², with h each row's weighted curvature."""
    h = block.weight * likelihood.curvature(likelihood.tempered(block.log_odds(theta), block.y))
    return block.constant * block.X.transposed_times(h), block.squared().transposed_times(h)
