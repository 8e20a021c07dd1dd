"""For very many columns: the diagonal of the Hessian that centred columns would have."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from jaxlogreg.arrays import Array, pytree, xp
from jaxlogreg.data.block import Block
from jaxlogreg.objective.likelihoods import Likelihood
from jaxlogreg.objective.params import Params, from_theta, shift_origin, to_theta
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.solvers.preconditioners.base import normal_draws, sum_to_zero
from jaxlogreg.solvers.problem import Problem


@pytree
class Diagonal:
    mean: Array  # (..., D), weighted by curvature; X itself is never centred, and stays sparse
    centred: Array  # (..., D + 1): the diagonal about that mean

    is_hessian: ClassVar[bool] = False
    nullity: ClassVar[Array] = np.int32(0)

    @staticmethod
    def sums(problem: Problem, theta: Array) -> Any:
        return problem.data.total(_moments, problem.likelihood, theta)

    @classmethod
    def measure(cls, problem: Problem, theta: Array, error: float, sums: Any = None) -> "Diagonal":
        first, second = sums or cls.sums(problem, theta)
        return _about_the_mean(first, second, problem.penalty, float(np.finfo(problem.data.dtype).eps))

    @property
    def diagonal(self) -> Array:
        coef, intercept = from_theta(self.centred)
        return to_theta(Params(coef + intercept[..., None] * self.mean**2, intercept))

    @property
    def inflation(self) -> Array:
        return (self.diagonal / self.centred).sum()

    def variances(self) -> Array:
        return 1 / self.centred

    def flat_columns(self) -> Array:
        return np.zeros(self.centred.shape[-1], bool)

    def times(self, step: Array) -> Array:
        return _shift_gradient(self.centred * shift_origin(step, self.mean), self.mean)

    def solve(self, gradient: Array) -> Array:
        step = shift_origin(_shift_gradient(gradient, -self.mean) / self.centred, -self.mean)
        return sum_to_zero(step, step.shape[:-1])

    def probes(self) -> Array:
        return shift_origin(normal_draws(3, self.centred.shape) / xp.sqrt(self.centred), -self.mean)


def _shift_gradient(gradient: Array, origin: Array) -> Array:
    """The transpose of `shift_origin`."""
    coef, intercept = from_theta(gradient)
    return to_theta(Params(coef + intercept[..., None] * origin, intercept))


def _moments(block: Block, likelihood: Likelihood, theta: Array) -> tuple[Array, Array]:
    h = block.weight * likelihood.own_curvature(likelihood.tempered(block.log_odds(theta), block.y))
    return block.constant * block.X.transposed_times(h), replace(block, X=block.X.squared()).transposed_times(h)


def _about_the_mean(first: Array, second: Array, penalty: Penalty, eps: Array) -> Diagonal:
    squares, total = from_theta(second)
    mean = first / xp.where(total > 0, total, 1)[..., None]
    centred = to_theta(Params(xp.maximum(squares - mean * first, 100 * eps * squares), total)) + penalty.l2
    return Diagonal(mean, xp.where(centred == 0, 1, centred))
