"""Preconditioners: approximations B to the Hessian that are cheap to invert. They shape steps and estimate the gap.

A member has Q = K P parameters, for K outputs and P = D + 1 columns.
"""

import functools
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from jaxlogreg.arrays import Array, pytree, static
from jaxlogreg.members import any_of
from jaxlogreg.objective.problem import Problem

_ALIKE = 100  # a column's variance inflation; the curvature that L1 is given holds that of twins to 500


class Preconditioner(Protocol):
    is_hessian: ClassVar[bool]  # of the rows that it was measured on

    @staticmethod
    def sums(problem: Problem, theta: Array) -> Any:
        """Return what it needs of the rows, from one pass. Members that differ only in their penalty can share it."""

    @classmethod
    def of(cls, problem: Problem, theta: Array, sums: Any) -> Self:
        """Return the preconditioner: `sums` with the penalty added, and factorised."""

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
        """Return a few draws from N(0, B⁻¹), (M, R, K, P), with which a row's leverage costs R products and not P."""


@pytree
class Summary:
    """What reports and guards ask of a preconditioner. It is far less to fetch from a device than the factors are."""

    nullity: Array
    inflation: Array
    is_hessian: bool = static()
    diagonal: Array = None  # these three are left out for a batch, unless `in_full`
    variances: Array = None
    flat_columns: Array = None

    @classmethod
    def of(cls, whole: Preconditioner, in_full: bool = True) -> "Summary":
        rest = (whole.diagonal, whole.variances(), whole.flat_columns()) if in_full else ()
        return cls(whole.nullity, whole.inflation, whole.is_hessian, *rest)

    @classmethod
    def of_a_ridge(cls) -> "Summary":
        """Return that of a fit in float64 which is penalised in every direction, so that there is nothing to report."""
        return cls(np.zeros((1, 1, 1), np.int32), np.zeros((1, 1, 1)), is_hessian=False)


def has_alike_columns(preconditioner: Preconditioner) -> Array:
    """Return whether some column is nearly a combination of the others."""
    return any_of(preconditioner.diagonal * preconditioner.variances() > _ALIKE)


@functools.lru_cache(4)
def normal_draws(*shape: int) -> np.ndarray:
    """Return the same standard normal draws each time."""
    return np.random.default_rng(0).standard_normal(shape, np.float32)
