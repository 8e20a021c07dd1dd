"""Checks that a small estimated gap can be believed, and the importance of each row to a sample."""

from typing import NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, is_traced, xp
from jaxlogreg.control import any_member
from jaxlogreg.data.block import Block, Sample
from jaxlogreg.objective.likelihoods import Likelihood
from jaxlogreg.solvers.preconditioners.base import Preconditioner
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal
from jaxlogreg.solvers.problem import Problem

_OUTLYING = 15  # times the mean leverage
_COLLAPSE = 30
_SUM_ERROR = 1000  # in units of rounding: with rows sorted by label, the errors of a long sum do not cancel


def draw_sample(problem: Problem, theta: Array, preconditioner: Preconditioner, size: int) -> Sample:
    return problem.data.draw(size, importance, *importance_arguments(problem, theta, preconditioner))


def importance_arguments(problem: Problem, theta: Array, preconditioner: Preconditioner) -> tuple[Likelihood, Array]:
    return problem.likelihood, _with_probes(preconditioner, theta)


def importance(block: Block, likelihood: Likelihood, vectors: Array) -> Array:
    """`vectors` is theta, then the probes. No true leverage is above 1, however badly it is estimated."""
    changes = block.times(vectors)
    return xp.fmin(_leverage(block, likelihood, block.offset_by(changes[0]), changes[1:]), 1)


def is_representative(sample: Problem, theta: Array, preconditioner: Preconditioner) -> Array:
    """Whether no few rows hold up the sample's Hessian: if they do, it has missed others like them."""
    outlying = _survey(sample, theta, theta, preconditioner).outlying_leverage
    return (outlying < 0.3 + theta.size / 1000) & (preconditioner.nullity == 0)


def curvature_collapsed(problem: Problem, theta: Array, preconditioner: Preconditioner) -> Array:
    """Whether an old or shared preconditioner much overstates a column's curvature, and so understates the gap."""
    _, diagonal = Diagonal.sums(problem, theta)
    return _overstates(preconditioner, diagonal, problem.penalty.l2)


def _overstates(preconditioner: Preconditioner, diagonal: Array, l2: Array) -> Array:
    return ((preconditioner.diagonal > _COLLAPSE * (diagonal + l2)) & (diagonal + l2 > 0)).any()


def too_flat(preconditioner: Preconditioner, eps: float) -> Array:
    """Whether, along each coordinate, the rounding of the gradient could stop a fit, or move it."""
    return _inflation(preconditioner) * eps * _SUM_ERROR > 1 if preconditioner.is_hessian else np.False_


def curvature_faded(preconditioner: Preconditioner, at_start: Preconditioner, eps: float) -> Array:
    """Whether that is the fit's doing, and not X's. Rounding may then have balanced the slope of separated rows."""
    return (too_flat(preconditioner, eps) & (_inflation(preconditioner) > 10 * _inflation(at_start))).any()


def _inflation(preconditioner: Preconditioner) -> Array:
    return preconditioner.diagonal * preconditioner.variances()


def still_moving(
    problem: Problem, theta: Array, direction: Array, preconditioner: Preconditioner, thorough: Array
) -> Array:
    """Whether the next step would move log odds so far that the loss is not nearly quadratic over it.

    The gap gᵀH⁻¹g / 2 means nothing until it would not. With h a row's curvature and δ its move, the
    test is Σ h|δ|³ ≤ Σ hδ² / 10. Separated rows can hide from that test, because their h vanishes. But
    their δ stays near 1 and they keep their leverage, so a `thorough` test asks that such rows have stopped too.
    """
    asked = any_member(thorough)
    probed = is_traced(asked) or asked
    survey = _survey(problem, theta, direction, preconditioner if probed else None)
    return _too_far(survey, problem.penalty.l2, direction, thorough)


class _Survey(NamedTuple):
    quadratic: Array  # Σ hδ²
    cubic: Array  # Σ h|δ|³
    moving_leverage: Array  # of the rows with |δ| > ½
    outlying_leverage: Array  # of the rows with many times their share


def _survey(problem: Problem, theta: Array, direction: Array, preconditioner: Preconditioner | None) -> _Survey:
    """One pass serves both guards."""
    outlying = np.float32(_OUTLYING * 2 * theta.size / problem.data.shape[0])
    return _Survey(
        *problem.data.total(_survey_block, problem.likelihood, _with_probes(preconditioner, theta, direction), outlying)
    )


def _survey_block(block: Block, likelihood: Likelihood, vectors: Array, outlying: Array) -> _Survey:
    changes = block.times(vectors)
    z = block.offset_by(changes[0])
    h, move = likelihood.spread(z, changes[1])
    by_class = block.weight * h * move * move
    quadratic, cubic = by_class.sum(0), (by_class * abs(move)).sum(0)
    if len(vectors) == 2:
        return _Survey(quadratic.sum(), cubic.sum(), 0 * outlying, 0 * outlying)
    leverage = _leverage(block, likelihood, z, changes[2:])
    flagged = [xp.where(flag, leverage, 0) for flag in (cubic > quadratic / 2, leverage > outlying)]
    return _Survey(*(by_row.sum() for by_row in (quadratic, cubic, *flagged)))


def _leverage(block: Block, likelihood: Likelihood, z: Array, probed: Array) -> Array:
    """Each row's leverage on the Hessian plus that on the gradient. It finds rare levels, rare classes and far rows."""
    h, spread = likelihood.spread(z, probed)
    pull = (likelihood.residual(z, block.y) * probed).reshape(spread.shape).sum(-2)
    return block.weight * ((h * spread * spread).sum(-2) + pull * pull).mean(0)


def _with_probes(preconditioner: Preconditioner | None, *vectors: Array) -> Array:
    return xp.stack(vectors) if preconditioner is None else xp.concatenate([xp.stack(vectors), preconditioner.probes()])


def _too_far(survey: _Survey, l2: Array, direction: Array, thorough: Array) -> Array:
    nearly_quadratic = survey.cubic <= (survey.quadratic + (l2 * direction**2).sum()) / 10
    return ~nearly_quadratic | (thorough & (survey.moving_leverage > 0.05))
