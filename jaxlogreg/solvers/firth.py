"""Firth's objective, L - ½ ln det H, whose minimum is finite under separation."""

from jaxlogreg.arrays import Array, pytree
from jaxlogreg.data.block import Block
from jaxlogreg.objective.likelihoods import sigmoids
from jaxlogreg.solvers.preconditioners.hessian import exact_hessian
from jaxlogreg.solvers.problem import Point, Problem

_INVERSE_ERROR = 1e-4  # H⁻¹ is part of the gradient here, and not only a guide to steps


@pytree
class FirthProblem(Problem):
    def evaluate(self, theta: Array, autodiff: bool = False) -> Point:
        plain = super().evaluate(theta)
        factor = exact_hessian(self, theta, _INVERSE_ERROR).factor
        slope = self.data.total(_log_det_gradient, theta, (factor.root * ~factor.null).mT, gram=theta.shape[-1])
        return Point(theta, plain.value - factor.log_det / 2, plain.gradient - slope / 2)


def _log_det_gradient(block: Block, theta: Array, directions: Array) -> Array:
    """Return Σ leverage · (1 - 2y) x, where leverage = weight · y (1 - y) · xᵀ H⁻¹ x."""
    y, not_y = sigmoids(block.log_odds(theta))
    leverage = block.weight * y * not_y * (block.times(directions) ** 2).sum(1, keepdims=True)
    return block.transposed_times(leverage * (not_y - y))
