"""Firth's objective, L - ½ ln det H, whose minimum is finite under separation."""

import numpy as np

from jaxlogreg.arrays import Array, as_diagonal, pytree
from jaxlogreg.data.block import Block
from jaxlogreg.members import total
from jaxlogreg.objective.cross_entropy import sigmoids
from jaxlogreg.objective.problem import DataT, Point, Problem
from jaxlogreg.solvers.preconditioners.hessian import exact_hessian

_INVERSE_ERROR = 1e-4  # the relative error allowed in H⁻¹, which here is part of the gradient
_LOG_OF_FLAT = -100  # stands for ln 0 along collinear columns; it is so low that no step gains by flattening H


@pytree
class FirthProblem(Problem[DataT]):
    """A problem of two classes whose objective includes Firth's term, -½ ln det H."""

    def evaluate(self, theta: Array) -> Point:
        """Return Firth's objective and its gradient at theta. This takes at least three passes, and runs in NumPy."""
        plain = super().evaluate(theta)
        factor = exact_hessian(self, theta, _INVERSE_ERROR).factor
        slope = self.data.total(_log_det_gradient, theta, (factor.root * ~factor.null).mT, gram=theta.shape[-1])
        log_det = factor.log_det()
        if factor.null.any():  # the stand-in curvature of null directions depends on theta, so it is removed
            flat = factor.root * factor.null
            log_det = log_det + np.linalg.slogdet(flat.mT @ flat + as_diagonal(1.0 * ~factor.null))[1][:, None, None]
            log_det = log_det + _LOG_OF_FLAT * total(factor.null)
        return Point(theta, plain.value - log_det / 2, plain.gradient - slope / 2)


def _log_det_gradient(block: Block, theta: Array, directions: Array) -> Array:
    """Return Σ leverage · (1 - 2y) x, where leverage = weight · y (1 - y) · xᵀ H⁻¹ x."""
    y, not_y = sigmoids(block.log_odds(theta))
    leverage = block.weight * y * not_y * (block.times(directions) ** 2).sum(1, keepdims=True)
    return block.transposed_times(leverage * (not_y - y))
