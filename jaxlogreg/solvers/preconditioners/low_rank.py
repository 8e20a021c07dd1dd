"""One factorisation of X that preconditions every fit to it, whatever its labels, its fold and its ridge.

Suppose that the rows had equal curvature, c in all. Then H = c C + l2, where C is the covariance of the rows. Along a
principal component of variance λ the curvature would be c λ + l2. So the leading components are found once, and each
fit brings only its own c and l2. Across the components C is taken to be diagonal.
"""

from typing import ClassVar

import numpy as np

from jaxlogreg.arrays import Array, as_dtype, matmul, matmul_transposed, nonzero, pytree, xp
from jaxlogreg.data.block import Block
from jaxlogreg.members import total
from jaxlogreg.objective.likelihoods import Likelihood
from jaxlogreg.objective.params import shift_gradient, sum_to_zero
from jaxlogreg.objective.problem import Problem
from jaxlogreg.solvers.preconditioners import normal_draws


@pytree
class LowRank:
    """A preconditioner that is diagonal along some directions, and diagonal across them, for centred columns.

    It serves smooth penalties with a ridge on every column.
    """

    directions: Array  # (R, D), which all the members share
    units: Array  # (M, 1, D), in which the member's ridge is one number
    mean: Array  # (M, K, D): the columns' means, weighted by curvature
    along: Array  # (M, K, R): the curvature along each direction
    across: Array  # (M, K, D)
    of_intercept: Array  # (M, K, 1)
    diagonal: Array  # (M, K, P), for the columns as they are
    inflation: Array

    is_hessian: ClassVar[bool] = False
    sees_collinear_columns: ClassVar[bool] = False
    nullity: ClassVar[Array] = np.zeros((1, 1, 1), np.int32)

    @staticmethod
    def sums(problem: Problem, theta: Array) -> Array:
        return problem.data.total(_curvature_sums, problem.likelihood, theta)

    @classmethod
    def of(cls, problem: Problem, theta: Array, sums: Array) -> "LowRank":
        """Return the preconditioner for the problem's components, given the `curvature_sums` of each member."""
        components, l2 = problem.components, problem.penalty.l2.astype(sums.dtype)
        assert components is not None
        # A fold that is standardised by itself has units of its own. In those it has nearly the same components.
        by_unit = l2[..., :-1] / components.units**2
        ridge = xp.median(by_unit, axis=-1, keepdims=True)
        units = components.units * xp.sqrt(by_unit / ridge)
        curvature = sums[..., -1:]
        mean = sums[..., :-1] / nonzero(curvature)
        along = curvature * components.variances + ridge
        across = curvature * components.variances_across + ridge
        by_column = (curvature * components.column_variances + ridge) * units**2
        of_intercept = nonzero(curvature + l2[..., -1:])
        centred = xp.concatenate([by_column, of_intercept], axis=-1)
        diagonal = shift_gradient(centred, mean**2)
        inflation = total(diagonal / xp.concatenate([xp.minimum(across * units**2, by_column), of_intercept], -1))
        return cls(components.directions, units, mean, along, across, of_intercept, diagonal, inflation)

    def times(self, steps: Array) -> Array:
        raise NotImplementedError("only proximal steps multiply by B, and they never have this preconditioner")

    def variances(self) -> Array:
        return 1 / self.diagonal

    def flat_columns(self) -> Array:
        return np.zeros((1, 1, self.diagonal.shape[-1]), bool)

    def solve(self, gradient: Array) -> Array:
        along, across = self._split(gradient)
        coef = self._joined(along / self.along, across / self.across)
        return sum_to_zero(self._with_intercept(coef, gradient[..., -1:] / self.of_intercept))

    def whitened(self, gradient: Array) -> Array:
        parts = *self._split(gradient), gradient[..., -1:]
        curvatures = self.along, self.across, self.of_intercept
        return xp.concatenate([part / xp.sqrt(own) for part, own in zip(parts, curvatures, strict=True)], axis=-1)

    def probes(self) -> Array:
        curvatures = self.along, self.across, self.of_intercept
        sizes = [each.shape[-1] for each in curvatures]
        draws = normal_draws(3, 1, self.diagonal.shape[1], sum(sizes))
        along, across, intercept = (
            part / xp.sqrt(own)
            for part, own in zip(np.split(draws, np.cumsum(sizes)[:-1], -1), curvatures, strict=True)
        )
        return self._with_intercept(self._joined(along, across), intercept).swapaxes(0, 1)

    def _split(self, gradient: Array) -> tuple[Array, Array]:
        """Return the centred columns' gradient in two parts: its coordinates along the directions, and the rest."""
        coef = (gradient[..., :-1] - gradient[..., -1:] * self.mean) / self.units
        coef = as_dtype(coef, self.directions.dtype)
        along = matmul_transposed(coef, self.directions)
        return along, coef - matmul(along, self.directions)

    def _joined(self, along: Array, across: Array) -> Array:
        """Return the coefficients that have the given coordinates `along` the directions, and the rest of `across`."""
        along, across = (as_dtype(part, self.directions.dtype) for part in (along, across))
        return (across + matmul(along - matmul_transposed(across, self.directions), self.directions)) / self.units

    def _with_intercept(self, coef: Array, centred_intercept: Array) -> Array:
        """Return a step for the columns as they are, given one for the centred columns."""
        return xp.concatenate([coef, centred_intercept - (coef * self.mean).sum(-1, keepdims=True)], axis=-1)


def _curvature_sums(block: Block, likelihood: Likelihood, theta: Array) -> Array:
    """Return Σ h (x, 1), with h each row's weighted curvature."""
    h = block.weight * likelihood.curvature(likelihood.tempered(block.log_odds(theta), block.y))
    return curvature_sums(block, h)


def curvature_sums(block: Block, h: Array) -> Array:
    """Return Σ h (x, 1), (M, K, P). Without an intercept the columns cannot be centred, so their sums are zero."""
    return xp.concatenate([block.constant * block.X.transposed_times(h), h.sum(-1, keepdims=True)], axis=-1)
