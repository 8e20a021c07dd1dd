"""The guards: checks that a small estimated gap can be trusted, and that a sample of rows is representative."""

from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from jaxlogreg.arrays import Array, xp
from jaxlogreg.data.block import Block, Sample
from jaxlogreg.members import any_of, dot, for_each_member, total
from jaxlogreg.objective.likelihoods import Likelihood, over_classes
from jaxlogreg.objective.problem import Point, Problem
from jaxlogreg.runtime.control import may_hold
from jaxlogreg.solvers.convergence.stopping import ALL_BUT_FITTED
from jaxlogreg.solvers.preconditioners import Preconditioner, Summary
from jaxlogreg.solvers.preconditioners.hessian import Hessian
from jaxlogreg.solvers.preconditioners.kronecker import Kronecker
from jaxlogreg.solvers.state import State
from jaxlogreg.solvers.task import Task

NEARLY_QUADRATIC = 0.1  # if the loss's cubic term along a step is this share of the quadratic, the gap holds to 10%
_MOVING_LEVERAGE = 0.05  # separated rows alone determine a parameter, so their leverages sum to about 1
_COLLAPSE = 30  # a preconditioner that overstates a column's curvature by this factor understates the gap too much
_OUTLYING = 30  # a leverage above this many times Q / N is an outlier; the mean leverage is 2 Q / N
_LEAST_OF_A_CLASS = 20  # a uniform sample must expect this many rows of the rarest class
_SUM_ERROR = 1000  # a long sum's error in units of eps; with rows sorted by label, the errors do not cancel
_NO_RISE = 0.01  # a rise in some rows' loss may be rounding, if it is under this share of the other rows' decrease
_FADED = 10  # a variance inflation that has grown this many times since the start is due to the fit, and not to X


def moving_or_stale(task: Task, state: State) -> tuple[Array, Array]:
    """Return (moving, stale), two reasons to doubt the gap gᵀH⁻¹g / 2, from one pass over the sample.

    A fit is moving if the loss is not nearly quadratic over the next step. Let h be a row's curvature, and δ the change
    in its log odds. The loss is nearly quadratic if Σ h|δ|³ ≤ Σ hδ² / 10. Separated rows can pass that test, because
    their h vanishes. But their δ stays near 1 and they keep their leverage. So a fit that may have no optimum is also
    moving if the rows with a large δ have much leverage.

    An old or shared preconditioner is stale if it greatly overstates some column's curvature.
    """
    problem = task.on(state.sample)
    preconditioner = state.preconditioner
    may_separate = task.stopping.may_separate
    probed = not task.plan.confined and may_hold(may_separate)
    vectors = _stacked([state.point.theta, state.direction], preconditioner if probed else None)
    term = _moves if task.plan.always_confirm else _moves_and_curvatures
    quadratic, cubic, moving_leverage, *curvatures = problem.data.total(term, problem.likelihood, vectors)
    quadratic = quadratic + dot(problem.penalty.l2 * state.direction, state.direction)
    moving = ~(cubic <= NEARLY_QUADRATIC * quadratic) | (may_separate & (moving_leverage > _MOVING_LEVERAGE))
    if not curvatures:
        return moving, moving & False
    diagonal = curvatures[0] + problem.penalty.l2
    return moving, any_of((preconditioner.diagonal > _COLLAPSE * diagonal) & (diagonal > 0))


def moving_stale_or_escaping(task: Task, state: State) -> tuple[Array, Array, Array]:
    """Return (moving, stale, escaping). A fit is escaping if it is moving in a direction that it could follow for ever.

    `moving_or_stale` explains the first two. A direction that leads to a finite bound ends there with an optimum,
    however far away the bound is. So under bounds, escape is tested on the step that would be taken if no coefficient
    could move towards a bound.
    """
    problem = task.problem
    stopping = task.stopping
    if task.plan.confined or not (problem.penalty.has_bounds and may_hold(stopping.may_separate)):
        moving, stale = moving_or_stale(task, state)
        return moving, stale, moving
    moving, stale = moving_or_stale(replace(task, stopping=replace(stopping, may_separate=np.False_)), state)
    penalty = problem.penalty.without_room(state.point.theta)
    held = task.method.refresh(replace(task, problem=replace(problem, penalty=penalty)), state)
    escaping = stopping.may_separate & moving_or_stale(task, held)[0]
    # Where every row is all but fitted, any correction is a long move. Only a move that worsens no row is an escape.
    vectors = _stacked([state.point.theta, held.direction], None)
    rising, falling = problem.data.total(_slopes, problem.likelihood, vectors)
    all_but_fitted = state.point.value < ALL_BUT_FITTED * stopping.null_loss
    escaping = escaping & ~(all_but_fitted & (rising > _NO_RISE * falling)) & ~_has_underflowed(task, state.point)
    return moving | escaping, stale, escaping


def lost_rank_or_faded(task: Task, point: Point, last: Summary) -> tuple[Array, Array]:
    """Compare the `last` Hessian with a new measurement at the cold start, and return (lost rank, faded).

    The Hessian has lost rank if it is flat in a direction in which X is not, because some rows' curvature has
    underflowed. The Hessian has faded if the fit has made it so nearly flat that rounding may have cancelled the slope
    of separated rows.
    """
    first = Summary.of(_at_the_cold_start(task))
    faded = too_flat(last, task.problem.eps) & (_inflations(last) > _FADED * _inflations(first))
    faded = faded & ~first.flat_columns
    lost = last.flat_columns & ~first.flat_columns
    bounded = task.problem.penalty.faces_a_bound(
        point.theta
    )  # a direction that involves such a column ends at the bound
    lost = lost | _has_underflowed(task, point)
    return (last.nullity > first.nullity) & ~any_of(lost & bounded), any_of(faded) & ~any_of(faded & bounded)


def _has_underflowed(task: Task, point: Point) -> Array:
    """Return whether the objective has underflowed, as on the way to a far bound. Then no direction has curvature."""
    return point.value < float(np.finfo(task.problem.dtype).tiny) / task.problem.eps


def _at_the_cold_start(task: Task) -> Preconditioner:
    """Return the preconditioner at the cold start, with the true rank of X whatever the rounding of the sums.

    All the rows have the same curvature at the cold start. So the rounding errors in the sum of a constant column add
    up, and can look like curvature. A second pass, in a whitened basis, shows that there is none.
    """
    kind = cast(type[Hessian] | type[Kronecker], task.plan.preconditioner)
    problem = task.on(None)
    theta = task.cold_start()
    return kind.of(problem, theta, kind.sums(problem, theta), error=0.0)  # type: ignore[arg-type]


def too_flat(curvature: Summary, eps: float) -> Array:
    """Return whether the rounding of the gradient could stop a fit, or move it, along each coordinate: (M, K, P)."""
    if not curvature.is_hessian:
        return np.zeros((1, 1, 1), bool)
    return _inflations(curvature) * eps * _SUM_ERROR > 1


def draw_sample(problem: Problem, theta: Array, preconditioner: Preconditioner, size: int) -> Sample:
    """Return rows drawn in proportion to their leverage, which finds rare levels, rare classes and far rows."""
    return problem.data.draw(size, _leverages, problem.likelihood, _stacked([theta], preconditioner))


def is_representative(task: Task, uniform: Sample, theta: Array, preconditioner: Preconditioner) -> Array:
    """Return whether a uniform sample is good enough for measuring the preconditioner.

    The sample is not if a few rows dominate its Hessian, because it has then missed other rows like them. Nor is it
    good enough if it has missed a direction, or expects too few rows of some class.
    """
    size = theta[0].size
    sample = task.on(uniform)
    if task.plan.runner.compiles and theta.shape[1] > 1:  # a new draw costs less than compiling this test
        return np.zeros((1, 1, 1), bool)
    rarest = task.totals.class_weights.min(1, keepdims=True) / task.totals.weight * task.plan.sample_size
    outlying = np.float32(_OUTLYING * size / sample.data.shape[0])
    found = sample.data.total(_outlying_leverage, sample.likelihood, _stacked([theta], preconditioner), outlying)
    missed_a_direction = (preconditioner.nullity > 0) | any_of(preconditioner.diagonal == 0)
    few_outliers = found < 0.3 + size / 1000  # under a third of one parameter's worth
    return few_outliers & ~missed_a_direction & (rarest > _LEAST_OF_A_CLASS)


class GapAudit(NamedTuple):
    """A check on L-BFGS's estimate of the gap.

    The true gap at an earlier step was at least the decrease in the objective since then. Comparing the two shows by
    what factor the earlier estimate was too small.
    """

    estimate: Array  # the earlier estimate that is being checked
    decreased: Array  # the decrease in the objective since that estimate
    factor: Array  # the largest recent ratio of the true gap to its estimate

    def restarted(self, estimate: Array, is_hessian: bool, begun: Array) -> "GapAudit":
        """Return the audit for a new preconditioner. An approximate one is distrusted until it has a record."""
        one = xp.ones_like(estimate)
        return GapAudit(estimate, 0 * one, one if is_hessian else xp.where(begun, self.factor, _UNTRIED * one))

    def after(self, decrease: Array, estimate: Array) -> "GapAudit":
        """Return the audit after a step. Once the estimate has fallen tenfold, the new estimate is checked instead."""
        decreased = self.decreased + decrease
        renewed = estimate < self.estimate / 10
        shown = decreased / xp.where(renewed, self.estimate - estimate, self.estimate)
        decayed = self.factor * xp.where(renewed, (estimate / self.estimate) ** _DECAY_EXPONENT, 1)
        factor = xp.fmin(xp.fmax(xp.fmax(shown, decayed), 1), _MOST_UNDERSTATEMENT)
        return GapAudit(xp.where(renewed, estimate, self.estimate), xp.where(renewed, 0, decreased), factor)


_UNTRIED = 100  # the largest factor that was seen under a preconditioner other than the Hessian
_MOST_UNDERSTATEMENT = 1e3  # a larger factor comes from a plateau that the fit has left behind
_DECAY_EXPONENT = 0.15  # an old factor shrinks by this power of the ratio between the new and old estimates


def _inflations(curvature: Summary) -> Array:
    """Return each coordinate's variance inflation B_jj (B⁻¹)_jj, (M, K, P)."""
    return curvature.diagonal * curvature.variances


def _stacked(vectors: list[Array], preconditioner: Preconditioner | None) -> Array:
    """Return (M, R, K, P): the vectors, and then any probes, so that one product with X serves them all."""
    parts = [vector[:, None] for vector in vectors] + ([] if preconditioner is None else [preconditioner.probes()])
    return xp.concatenate([for_each_member(part, max(map(len, parts))) for part in parts], axis=1)


def _moves(block: Block, likelihood: Likelihood, vectors: Array) -> tuple[Array, ...]:
    """Return Σ hδ², Σ h|δ|³, and the leverage of the rows with |δ| > ½."""
    return _moves_and_curvatures(block, likelihood, vectors, curvatures=False)


def _moves_and_curvatures(
    block: Block, likelihood: Likelihood, vectors: Array, curvatures: bool = True
) -> tuple[Array, ...]:
    """Return the three sums of `_moves`, followed by the diagonal of the rows' Hessian if `curvatures` is True.

    `vectors` is (M, R, K, P), and holds theta, the direction, and any probes.
    """
    changes = block.times(vectors)
    z = block.offset_by(changes[:, 0])
    h, move = likelihood.curvature_along(z, changes[:, 1])
    weighted = block.weight * h
    by_class = weighted * move * move
    quadratic = over_classes(by_class)
    cubic = over_classes(by_class * abs(move))
    sums = total(quadratic), total(cubic)
    moving_leverage = 0 * sums[0]
    if vectors.shape[1] > 2:
        moving_leverage = total(xp.where(cubic > quadratic / 2, _leverage(block, likelihood, z, changes[:, 2:]), 0))
    if not curvatures:
        return *sums, moving_leverage
    row_curvature = weighted * (1 - h) if h.shape[1] > 1 else weighted
    return *sums, moving_leverage, block.squared().transposed_times(row_curvature)


def _slopes(block: Block, likelihood: Likelihood, vectors: Array) -> tuple[Array, Array]:
    """Return the sizes of two slopes along a step: over the rows whose loss rises, and over those whose loss falls."""
    changes = block.times(vectors)
    residual = likelihood.loss_and_residual(block.offset_by(changes[:, 0]), block.y)[1]
    slope = block.weight * over_classes(residual * changes[:, 1])
    return total(xp.maximum(slope, 0)), total(xp.maximum(-slope, 0))


def _leverages(block: Block, likelihood: Likelihood, vectors: Array) -> Array:
    """Return each row's estimated leverage, (M, 1, n). The estimate is capped at 1, which no true leverage exceeds."""
    changes = block.times(vectors)
    return xp.fmin(_leverage(block, likelihood, block.offset_by(changes[:, 0]), changes[:, 1:]), 1)


def _outlying_leverage(block: Block, likelihood: Likelihood, vectors: Array, outlying: Array) -> Array:
    """Return the total leverage of the rows whose leverage is above `outlying`."""
    leverage = _leverages(block, likelihood, vectors)
    return total(xp.where(leverage > outlying, leverage, 0))


def _leverage(block: Block, likelihood: Likelihood, z: Array, probed: Array) -> Array:
    """Return each row's leverage on the Hessian plus its leverage on the gradient, estimated with the probes."""
    h, change = likelihood.curvature_along(z[:, None], probed)
    on_gradient = over_classes(likelihood.loss_and_residual(z, block.y)[1][:, None] * probed)
    return block.weight * (over_classes(h * change * change) + on_gradient**2).mean(1)
