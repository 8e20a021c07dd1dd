"""Profile likelihood intervals: where the objective, minimised over all else, has risen by χ²₁ / 2.

Each end is a member of one batch, which holds its own parameter by a stiff spring.
"""

from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from jaxlogreg.arrays import Array, pytree, static
from jaxlogreg.members import dot
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.solvers.dispatch import run
from jaxlogreg.solvers.firth import FirthProblem
from jaxlogreg.solvers.planning import make_task
from jaxlogreg.solvers.preconditioners.hessian import exact_hessian
from jaxlogreg.solvers.problem import Point, Problem, Totals
from jaxlogreg.solvers.request import Options
from jaxlogreg.solvers.state import WarmStart
from jaxlogreg.solvers.status import Status
from jaxlogreg.warning import warn

_SPRING = 1e7  # times a parameter's own precision at theta = 0
_SLACK = 1e-13  # the same, of a ridge on the others, which gives separated classes an optimum and changes nothing else
_ENDLESS = 1e3  # log odds; a profile that is still flat so far out has no end
_ACCURACY = 1e-5  # standard errors
_MOST_TRIES = 60  # for an end


@pytree
class _Held(Problem):
    """The objective of a `kind` of problem, with the ridge `penalty` centred on `anchor`."""

    kind: type[Problem] = static()
    anchor: Array

    def evaluate(self, theta: Array, autodiff: bool = False) -> Point:
        unpenalised = Penalty(0.0).for_theta(self.data.shape[1], self.data.intercept)
        point = self.kind(self.data, self.likelihood, unpenalised).evaluate(theta)
        force = self.penalty.l2 * (theta - self.anchor)
        return Point(theta, point.value + dot(force, theta - self.anchor) / 2, point.gradient + force)


def profile_ends(problem: Problem, estimate: Array, fixed: np.ndarray, level: float) -> np.ndarray:
    """Return the low and high ends, (2, P), about a (1, 1, P) `estimate`. Those `fixed` stay at 0, and have NaN."""
    reach, pinned = ndtri((1 + level) / 2), _SPRING * fixed * (1 + exact_hessian(problem, 0 * estimate).diagonal)
    precision = 1 / exact_hessian(replace(problem, penalty=Penalty(pinned)), 0 * estimate).variances()
    slack = pinned + _SLACK * precision
    best = _minimum(problem, slack, 0 * estimate, estimate)
    root = exact_hessian(replace(problem, penalty=Penalty(slack)), best.theta).factor.root[0]

    which, side = np.flatnonzero(~fixed).repeat(2), np.tile([-1, 1], np.count_nonzero(~fixed))
    own, covariance = (np.arange(len(fixed)) == which[:, None])[:, None], (root[which] @ root.T)[:, None]
    unit = np.sqrt(Totals.of(problem.data, problem.likelihood).weight / precision)[0, 0, which]  # moves z by about 2
    course = covariance * (side / covariance[own])[:, None, None]  # of theta, for each unit of distance
    distance, centre = np.minimum(reach * np.sqrt(covariance[own]), unit), best.theta[0, 0, which]
    inside, outside, tries = 0 * distance, np.full(len(which), np.inf), np.zeros(len(which))
    at_once = max(1, problem.data.placement.budget // (64 * len(fixed) ** 2))
    while len(going := np.flatnonzero(tries < _MOST_TRIES)[:at_once]):
        at, mine = distance[going], own[going]
        start = best.theta + at[:, None, None] * course[going]
        found = _minimum(problem, np.where(mine, _SPRING * precision, slack), mine * start, start)
        course[going] = np.where(mine, course[going], (found.theta - best.theta) / at[:, None, None])
        risen = np.sqrt(2 * np.maximum(found.value - best.value, 0)).ravel()  # which is nearly linear in the distance
        low, high = np.where(risen < reach, [at, outside[going]], [inside[going], at])

        newton = at + (reach - risen) * risen / (side[going] * found.gradient[mine])
        safe = np.where(np.isinf(high), 4 * at, (low + high) / 2)
        following = np.where((low < newton) & (newton < np.minimum(high, 4 * at)), newton, safe)
        endless = (risen < reach) & (at > _ENDLESS * unit[going] + 2 * abs(centre[going]))
        done = [np.isnan(risen), endless, abs(risen - reach) < _ACCURACY]
        distance[going], inside[going], outside[going] = np.select(done, [np.nan, np.inf, at], following), low, high
        tries[going] = np.where(np.any(done, 0), np.inf, tries[going] + 1)
    ends = np.full((2, len(fixed)), np.nan)
    ends[(side + 1) // 2, which] = np.where(np.isinf(tries), centre + side * distance, np.nan)
    if lost := np.isnan(ends[:, ~fixed]).sum():
        warn(f"{lost} of the intervals' ends could not be found, and are NaN: centre and rescale extreme columns.")
    return ends


def _minimum(problem: Problem, l2: Array, anchor: Array, start: Array) -> Point:
    """Return each member's optimum under its springs, with the objective and the gradient of `problem` itself."""
    held = _Held(problem.data, problem.likelihood, Penalty(l2), type(problem), anchor)
    options = Options(firth=isinstance(problem, FirthProblem), tol=1e-14)
    state = run(replace(make_task(held.data, 2, held.penalty, options, in_batch=True), problem=held), WarmStart(start))
    theta, value, gradient = state.point
    force, arrived = l2 * (theta - anchor), np.isin(state.verdict.status, (Status.CONVERGED, Status.STALLED))
    return Point(theta, np.where(arrived, value - dot(force, theta - anchor) / 2, np.nan), gradient - force)
