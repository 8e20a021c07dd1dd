"""Checks that a small estimated gap can be believed, and the importance of each row to a sample."""

import jax.numpy as jnp

from jaxlogreg.arrays import Array, compiled, matmul, xp
from jaxlogreg.control import when
from jaxlogreg.data.block import Block, Data
from jaxlogreg.objective.likelihoods import Likelihood
from jaxlogreg.solvers.metrics.base import Metric
from jaxlogreg.solvers.problem import Problem


def draw_sample(problem: Problem, theta: Array, metric: Metric, size: int) -> Data:
    return problem.data.draw(size, importance, *importance_arguments(problem, theta, metric))


def importance_arguments(problem: Problem, theta: Array, metric: Metric) -> tuple[Likelihood, Array]:
    return problem.likelihood, _with_probes(metric, theta)


def importance(block: Block, likelihood: Likelihood, vectors: Array) -> Array:
    """A row's leverage on the Hessian and on the gradient. It finds rare levels, rare classes and far rows."""
    changes = block.times(vectors)
    z, probed = changes[0] + block.offset, changes[1:]
    h, spread = likelihood.spread(z, probed)
    pull = (likelihood.residual(z, block.y) * probed).reshape(spread.shape).sum(-2)
    leverage = block.weight * ((h * spread * spread).sum(-2) + pull * pull).mean(0)
    return jnp.fmin(leverage, 1)  # no leverage is above 1, however badly the metric knows the row


def still_moving(problem: Problem, theta: Array, direction: Array, metric: Metric, may_separate: Array) -> Array:
    """Whether the next step would move log odds so far that the loss is not nearly quadratic over it.

    The gap gᵀH⁻¹g / 2 means nothing until it would not. With h a row's curvature and δ its move, the
    test is Σ h|δ|³ ≤ Σ hδ² / 10. Separated rows can hide from that test, because their h vanishes. But
    their δ stays near 1 and they keep their leverage, so rows with leverage must have stopped too.
    """
    data, likelihood = problem.data, problem.likelihood
    bent = _too_bent(*data.total(_bend, likelihood, theta, direction), problem.penalty.l2, direction)

    def leverage_moves() -> Array:
        return bent | (data.total(_moving_leverage, likelihood, theta, direction, _with_probes(metric, theta)) > 0.05)

    return when(may_separate, leverage_moves, bent)


@compiled
def _with_probes(metric: Metric, theta: Array) -> Array:
    return xp.concatenate([theta[None], metric.probes()])


@compiled
def _too_bent(quadratic: Array, cubic: Array, l2: Array, direction: Array) -> Array:
    return ~(cubic <= (quadratic + (l2 * direction**2).sum()) / 10)


def _moves(block: Block, likelihood: Likelihood, z: Array, direction: Array) -> tuple[Array, Array]:
    """Each row's hδ² and h|δ|³."""
    h, move = likelihood.spread(z, block.times(direction))
    quadratic = h * move * move
    return quadratic.sum(0), (quadratic * abs(move)).sum(0)


def _bend(block: Block, likelihood: Likelihood, theta: Array, direction: Array) -> tuple[Array, Array]:
    quadratic, cubic = _moves(block, likelihood, block.log_odds(theta), direction)
    return matmul(block.weight, quadratic), matmul(block.weight, cubic)


def _moving_leverage(block: Block, likelihood: Likelihood, theta: Array, direction: Array, vectors: Array) -> Array:
    quadratic, cubic = _moves(block, likelihood, block.log_odds(theta), direction)
    return jnp.where(cubic > quadratic / 2, importance(block, likelihood, vectors), 0).sum()
