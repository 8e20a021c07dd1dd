"""Checks that a small estimated gap can be believed, and that a sample of rows can be."""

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

NEARLY_QUADRATIC = 0.1  # the cubic term of the loss along a step, over the quadratic, at which the gap holds to 10%
_MOVING_LEVERAGE = 0.05  # separated rows hold up a whole parameter, and so have a leverage near 1 among them
_COLLAPSE = 30  # a column's curvature over its present one, at which a preconditioner understates the gap too much
_OUTLYING = 30  # times Q / N, where the mean leverage is twice that
_LEAST_OF_A_CLASS = 20  # rows that a uniform sample must expect of the rarest class
_SUM_ERROR = 1000  # units of rounding: with rows sorted by label, the errors of a long sum do not cancel
_NO_RISE = 0.01  # of the fall in the loss of some rows along a step: a rise in that of others which may be rounding
_FADED = 10  # times the variance inflation at the start, beyond which it is the fit's doing and not X's


def moving_or_stale(task: Task, state: State) -> tuple[Array, Array]:
    """Return two reasons to doubt the gap gᵀH⁻¹g / 2, from one pass over the sample.

    A fit is moving if the loss is not nearly quadratic over the next step. With h a row's curvature and δ its move,
    the test is Σ h|δ|³ ≤ Σ hδ² / 10. Separated rows can hide from that, because their h vanishes. But their δ stays
    near 1 and they keep their leverage, so a fit that may have no optimum is asked about such rows too.

    A preconditioner that is old or shared is stale if it much overstates some column's curvature.
    """
    problem, preconditioner, may_separate = task.on(state.sample), state.preconditioner, task.stopping.may_separate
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
    """Return `moving_or_stale`, and whether the fit is moving in a direction that it could follow for ever.

    A direction that leads to a finite bound ends there, however far off, with an optimum. So under bounds the last is
    asked of the step that would be taken if no coefficient could go any nearer to one.
    """
    problem, stopping = task.problem, task.stopping
    if task.plan.confined or not (problem.penalty.has_bounds and may_hold(stopping.may_separate)):
        moving, stale = moving_or_stale(task, state)
        return moving, stale, moving
    moving, stale = moving_or_stale(replace(task, stopping=replace(stopping, may_separate=np.False_)), state)
    penalty = problem.penalty.without_room(state.point.theta)
    held = task.method.refresh(replace(task, problem=replace(problem, penalty=penalty)), state)
    escaping = stopping.may_separate & moving_or_stale(task, held)[0]
    # Where every row is all but fitted, any correction is a long move. Only one that worsens no row is an escape.
    rising, falling = problem.data.total(
        _slopes, problem.likelihood, _stacked([state.point.theta, held.direction], None)
    )
    all_but_fitted = state.point.value < ALL_BUT_FITTED * stopping.null_loss
    escaping = escaping & ~(all_but_fitted & (rising > _NO_RISE * falling)) & ~_has_underflowed(task, state.point)
    return moving | escaping, stale, escaping


def lost_rank_or_faded(task: Task, point: Point, last: Summary) -> tuple[Array, Array]:
    """Return two ways in which the Hessian has changed since the cold start, which it measures again.

    It has lost rank if it is flat in a direction in which X is not: those rows' curvature has underflowed. It has
    faded if the fit has made it so nearly flat that rounding may have balanced the slope of separated rows.
    """
    first = Summary.of(_at_the_cold_start(task))
    faded = too_flat(last, task.problem.eps) & (_inflations(last) > _FADED * _inflations(first))
    faded, lost = faded & ~first.flat_columns, last.flat_columns & ~first.flat_columns
    bounded = task.problem.penalty.faces_a_bound(point.theta)  # a direction that takes in such a column has an end
    lost = lost | _has_underflowed(task, point)
    return (last.nullity > first.nullity) & ~any_of(lost & bounded), any_of(faded) & ~any_of(faded & bounded)


def _has_underflowed(task: Task, point: Point) -> Array:
    """Return whether the whole objective has, as on the way to a far bound. Then no direction has any curvature."""
    return point.value < float(np.finfo(task.problem.dtype).tiny) / task.problem.eps


def _at_the_cold_start(task: Task) -> Preconditioner:
    """Return the preconditioner there, with X's own rank, whatever the rounding of its sums.

    All the rows have the same curvature there, so the errors in the sum of a constant column add up, and can pass for
    curvature. A second pass, in a whitened basis, shows that it is none.
    """
    kind = cast(type[Hessian] | type[Kronecker], task.plan.preconditioner)
    problem, theta = task.on(None), task.cold_start()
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
    """Return whether no few rows hold up a sample's Hessian. If they do, it has missed others like them."""
    size, sample = theta[0].size, task.on(uniform)
    if task.plan.runner.compiles and theta.shape[1] > 1:  # among so many steps, a draw costs less than compiling this
        return np.zeros((1, 1, 1), bool)
    rarest = task.totals.class_weights.min(1, keepdims=True) / task.totals.weight * task.plan.sample_size
    outlying = np.float32(_OUTLYING * size / sample.data.shape[0])
    found = sample.data.total(_outlying_leverage, sample.likelihood, _stacked([theta], preconditioner), outlying)
    missed_a_direction = (preconditioner.nullity > 0) | any_of(preconditioner.diagonal == 0)
    few_outliers = found < 0.3 + size / 1000  # under a third of one parameter's worth
    return few_outliers & ~missed_a_direction & (rarest > _LEAST_OF_A_CLASS)


class Audit(NamedTuple):
    """A check on L-BFGS's estimate of the gap. What the objective has fallen since one shows how far it was short."""

    estimate: Array  # an earlier one,
    fallen: Array  # and the objective's fall since
    factor: Array  # the true gap over the estimate, at worst, of late

    def restarted(self, estimate: Array, is_hessian: bool, begun: Array) -> "Audit":
        """Return it for a new preconditioner. One that is no Hessian is under suspicion until it has a record."""
        one = xp.ones_like(estimate)
        return Audit(estimate, 0 * one, one if is_hessian else xp.where(begun, self.factor, _UNTRIED * one))

    def after(self, fall: Array, estimate: Array) -> "Audit":
        """Return it after a step. Once the estimate has fallen tenfold, the new one is the next to be checked."""
        fallen, closing = self.fallen + fall, estimate < self.estimate / 10
        shown = fallen / xp.where(closing, self.estimate - estimate, self.estimate)
        forgiven = self.factor * xp.where(closing, (estimate / self.estimate) ** _FORGIVENESS, 1)
        factor = xp.fmin(xp.fmax(xp.fmax(shown, forgiven), 1), _MOST_UNDERSTATEMENT)
        return Audit(xp.where(closing, estimate, self.estimate), xp.where(closing, 0, fallen), factor)


_UNTRIED = 100  # the worst that was seen of a preconditioner that is no Hessian
_MOST_UNDERSTATEMENT = 1e3  # a larger one is a plateau that the fit has left behind
_FORGIVENESS = 0.15  # an old factor falls as the estimate does, to this power


def _inflations(curvature: Summary) -> Array:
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
    changes = block.times(vectors)
    z = block.offset_by(changes[:, 0])
    h, move = likelihood.curvature_along(z, changes[:, 1])
    weighted = block.weight * h
    by_class = weighted * move * move
    quadratic, cubic = over_classes(by_class), over_classes(by_class * abs(move))
    sums = total(quadratic), total(cubic)
    moving_leverage = 0 * sums[0]
    if vectors.shape[1] > 2:
        moving_leverage = total(xp.where(cubic > quadratic / 2, _leverage(block, likelihood, z, changes[:, 2:]), 0))
    if not curvatures:
        return *sums, moving_leverage
    return *sums, moving_leverage, block.squared().transposed_times(weighted * (1 - h) if h.shape[1] > 1 else weighted)


def _slopes(block: Block, likelihood: Likelihood, vectors: Array) -> tuple[Array, Array]:
    """Return the slope along a step of the rows whose loss rises, and minus that of the rows whose loss falls."""
    changes = block.times(vectors)
    residual = likelihood.loss_and_residual(block.offset_by(changes[:, 0]), block.y)[1]
    slope = block.weight * over_classes(residual * changes[:, 1])
    return total(xp.maximum(slope, 0)), total(xp.maximum(-slope, 0))


def _leverages(block: Block, likelihood: Likelihood, vectors: Array) -> Array:
    """No true leverage is above 1, however badly it is estimated."""
    changes = block.times(vectors)
    return xp.fmin(_leverage(block, likelihood, block.offset_by(changes[:, 0]), changes[:, 1:]), 1)


def _outlying_leverage(block: Block, likelihood: Likelihood, vectors: Array, outlying: Array) -> Array:
    leverage = _leverages(block, likelihood, vectors)
    return total(xp.where(leverage > outlying, leverage, 0))


def _leverage(block: Block, likelihood: Likelihood, z: Array, probed: Array) -> Array:
    """Return each row's leverage on the Hessian plus that on the gradient, from its products with the probes."""
    h, change = likelihood.curvature_along(z[:, None], probed)
    on_gradient = over_classes(likelihood.loss_and_residual(z, block.y)[1][:, None] * probed)
    return block.weight * (over_classes(h * change * change) + on_gradient**2).mean(1)
