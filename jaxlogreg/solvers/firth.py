"""Firth's objective, L - ½ ln det H, whose minimum is finite under separation."""

from jaxlogreg.arrays import Array, pytree
from jaxlogreg.data.block import Block
from jaxlogreg.objective.likelihoods import sigmoids
from jaxlogreg.solvers.preconditioners.full import exact_hessian
from jaxlogreg.solvers.problem import Point, Problem


@pytree
class FirthProblem(Problem):
    def evaluate(self, theta: Array, autodiff: bool = False) -> Point:
        plain = super().evaluate(theta)
        factor = exact_hessian(self, theta, error=1e-4).factor
        slope = self.data.total(_log_det_gradient, theta, (factor.root * ~factor.null).T, gram=theta.size)
        return Point(theta, plain.value - factor.log_det / 2, plain.gradient - slope / 2)


def _log_det_gradient(block: Block, theta: Array, directions: Array) -> Array:
    """Σ leverage · (1 - 2y) x, where leverage = weight · y (1 - y) · xᵀ H⁻¹ x."""
    y, not_y = sigmoids(block.log_odds(theta))
    leverage = block.weight * y * not_y * (block.times(directions) ** 2).sum(0)
    return block.transposed_times(leverage * (not_y - y))
