"""What solvers ask of a preconditioner M ≈ H."""

import functools
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.solvers.problem import Problem


class Preconditioner(Protocol):
    is_hessian: ClassVar[bool]  # of the rows that it was measured on

    @staticmethod
    def sums(problem: Problem, theta: Array) -> Any:
        """One pass over `problem.data`, which may be a sample. The penalty has no part in it."""

    @classmethod
    def measure(cls, problem: Problem, theta: Array, error: float, sums: Any = None) -> Self:
        """`error` is as in `factorise`. Problems that differ only in their penalty can share `sums`."""

    @property
    def diagonal(self) -> Array:
        """Of M, in the shape of theta."""

    @property
    def inflation(self) -> Array:
        """Σ M_jj (M⁻¹)_jj: how much M⁻¹ magnifies rounding error."""

    @property
    def nullity(self) -> Array:
        """The number of directions found to have no curvature."""

    def variances(self) -> Array:
        """The diagonal of M⁻¹, in the shape of theta."""

    def flat_columns(self) -> Array:
        """(D + 1,): whether each column takes part in a direction that has no curvature."""

    def times(self, step: Array) -> Array:
        """M step"""

    def solve(self, gradient: Array) -> Array:
        """M⁻¹ gradient"""

    def probes(self) -> Array:
        """A few draws from N(0, M⁻¹), with which a row's leverage costs a few products and not D."""


def sum_to_zero(theta: Array, class_axis: tuple[int, ...]) -> Array:
    """Adding one vector to every class changes no probability, so softmax steps leave that direction out."""
    return theta - theta.mean(-2, keepdims=True) if class_axis else theta


@functools.lru_cache(4)
def normal_draws(count: int, shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((count, *shape), np.float32)
