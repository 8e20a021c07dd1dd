"""Products with the Hessian H = Σ weight · curvature · x xᵀ + l2, which is never formed.

A step is (M, K, P), for M fits side by side, K outputs and P = D + 1 parameters. There are n rows.
"""

from collections.abc import Callable
from typing import NamedTuple

from jaxlogreg.arrays import Array, nonzero
from jaxlogreg.data.block import Block
from jaxlogreg.objective.likelihoods import Likelihood, over_classes


def inverse_of(diagonal: Array) -> Callable[[Array], Array]:
    """Return the function r -> d that solves diagonal · d = r, among the steps d that sum to zero over K > 2 classes.

    It ignores the part of r that all the classes share. That part is rounding error, which no step could reduce.
    """
    if diagonal.shape[-2] == 1:
        return lambda residual: residual / diagonal
    inverse = 1 / diagonal
    shares = inverse / over_classes(inverse)
    return lambda residual: inverse * (residual - over_classes(shares * residual))


class HessianProduct(NamedTuple):
    """H, from each row's curvature in its log odds: y (1 - y), or for K > 2 classes diag(y) - y yᵀ."""

    block: Block
    weighted: Array  # (M, K, n): the first term of that curvature, times the row's weight
    y: Array | None  # for K > 2 classes
    l2: Array

    @classmethod
    def at(cls, block: Block, likelihood: Likelihood, z: Array, l2: Array) -> "HessianProduct":
        """Return H where the block's rows have the log odds z."""
        z = likelihood.tempered(z, block.y)
        y = likelihood.probabilities(z) if likelihood.outputs > 1 else None
        return cls(block, block.weight * (likelihood.curvature(z) if y is None else y), y, l2)

    @property
    def own_curvatures(self) -> Array:
        """Each row's weighted curvature in each class's own log odds, (M, K, n)."""
        return self.weighted if self.y is None else self.weighted * (1 - self.y)

    def diagonal(self) -> Array:
        """Return the diagonal of H, (M, K, P), with 1 in place of 0."""
        return nonzero(self.block.squared().transposed_times(self.own_curvatures) + self.l2)

    def times(self, step: Array) -> Array:
        """Return H step, (M, K, P)."""
        change = self.block.times(step)
        if self.y is not None:
            change -= over_classes(self.y * change)
            if change.dtype.itemsize < 8:  # for a class whose y is nearly 1, that has left mostly rounding error
                change -= over_classes(self.y * change)
        return self.block.transposed_times(self.weighted * change) + self.l2 * step
