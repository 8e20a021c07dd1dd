"""Preconditioners: approximations B to the Hessian that are cheap to invert.

A preconditioner scales the steps, and gives the estimate gᵀB⁻¹g / 2 of the gap. A member has Q = K P parameters, for K
outputs and P = D + 1 columns.
"""

import functools
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from jaxlogreg.arrays import Array, pytree, static
from jaxlogreg.members import any_of
from jaxlogreg.objective.problem import Problem

# A column with a larger variance inflation is nearly collinear with others. Under L1, `penalty_curvature` limits the
# inflation of identical columns to 500, so this threshold must be lower than that.
_NEARLY_COLLINEAR = 100


class Preconditioner(Protocol):
    """An approximation B to the Hessian, measured at one theta."""

    is_hessian: ClassVar[bool]  # whether B is the Hessian of the rows on which it was measured
    sees_collinear_columns: ClassVar[bool]  # whether B has as little curvature as H, where columns are nearly alike

    @staticmethod
    def sums(problem: Problem, theta: Array) -> Any:
        """Return the sums over rows that B needs, from one pass. Members that differ only in penalty can share them."""

    @classmethod
    def of(cls, problem: Problem, theta: Array, sums: Any) -> Self:
        """Add the penalty to `sums`, factorise the result, and return the preconditioner."""

    @property
    def diagonal(self) -> Array:
        """The diagonal of B, (M, K, P)."""

    @property
    def inflation(self) -> Array:
        """Σ B_jj (B⁻¹)_jj, by which B⁻¹ magnifies rounding error."""

    @property
    def nullity(self) -> Array:
        """The number of directions that were found to have no curvature."""

    def variances(self) -> Array:
        """Return the diagonal of B⁻¹, (M, K, P)."""

    def flat_columns(self) -> Array:
        """Return whether each column takes part in a direction that has no curvature, (M, 1, P)."""

    def times(self, steps: Array) -> Array:
        """Return B s for each of R steps, (M, R, K, P)."""

    def solve(self, gradient: Array) -> Array:
        """Return B⁻¹ gradient, (M, K, P)."""

    def whitened(self, gradient: Array) -> Array:
        """Return a vector whose squared length is gᵀB⁻¹g, for half the work of `solve`."""

    def probes(self) -> Array:
        """Return R draws from N(0, B⁻¹), (M, R, K, P). They estimate a row's leverage from R products instead of P."""


@pytree
class Summary:
    """The facts about a preconditioner that reports and guards need. They are far smaller to fetch than its factors."""

    nullity: Array
    inflation: Array
    is_hessian: bool = static()
    diagonal: Array = None  # these three are None unless the summary was made `in_full`
    variances: Array = None
    flat_columns: Array = None

    @classmethod
    def of(cls, preconditioner: Preconditioner, in_full: bool = True) -> "Summary":
        """Summarise the preconditioner. Only a summary `in_full` has the arrays with an entry for each column."""
        by_column: tuple[Array, ...] = ()
        if in_full:
            by_column = preconditioner.diagonal, preconditioner.variances(), preconditioner.flat_columns()
        return cls(preconditioner.nullity, preconditioner.inflation, preconditioner.is_hessian, *by_column)

    @classmethod
    def of_a_ridge(cls) -> "Summary":
        """Return the summary for a fit in float64 with a ridge in every direction, which has nothing to report."""
        return cls(np.zeros((1, 1, 1), np.int32), np.zeros((1, 1, 1)), is_hessian=False)


def has_collinear_columns(preconditioner: Preconditioner) -> Array:
    """Return whether some column is nearly a combination of the others."""
    return any_of(preconditioner.diagonal * preconditioner.variances() > _NEARLY_COLLINEAR)


@functools.lru_cache(4)
def normal_draws(*shape: int) -> np.ndarray:
    """Return the same standard normal draws each time."""
    return np.random.default_rng(0).standard_normal(shape, np.float32)
