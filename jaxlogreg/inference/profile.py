"""Profile likelihood intervals: where the objective, minimised over all else, has risen by χ²₁ / 2.

The ends are solved together. Each is a member that holds its own parameter by a stiff spring.
"""

from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from jaxlogreg.arrays import Array, pytree, static
from jaxlogreg.interface.warning import warn
from jaxlogreg.members import dot
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.problem import Point, Problem, Totals
from jaxlogreg.runtime.control import select
from jaxlogreg.solvers.dispatch import minimise
from jaxlogreg.solvers.firth import FirthProblem
from jaxlogreg.solvers.options import Options
from jaxlogreg.solvers.planning import is_small, make_task
from jaxlogreg.solvers.preconditioners.hessian import exact_hessian
from jaxlogreg.solvers.state import WarmStart

_SPRING = 1e7  # times a parameter's own precision at theta = 0
_SLACK = 1e-13  # the same, of a ridge on the others, which gives separated classes an optimum and changes nothing else
_ENDLESS = 1e3  # log odds; a profile that is still flat so far out has no end
_ACCURACY = 1e-5  # standard errors
_GAP = 1e-8  # of each fit, which leaves it well within that
_OTHER_STARTS = (0.3, 3)  # times the usual one, since Firth's objective is not convex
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
    best = _minimum(problem, slack, 0 * estimate, estimate)[0]
    root = exact_hessian(replace(problem, penalty=Penalty(slack)), best.theta).factor.root[0]

    which, side = np.flatnonzero(~fixed).repeat(2), np.tile([-1, 1], np.count_nonzero(~fixed))
    own, covariance = (np.arange(len(fixed)) == which[:, None])[:, None], (root[which] @ root.T)[:, None]
    unit = np.sqrt(Totals.of(problem.data, problem.likelihood).weight / precision)[0, 0, which]  # moves z by about 2
    least_resisted = covariance / covariance[own][:, None, None]  # way to move one parameter by 1
    course = side[:, None, None] * least_resisted  # of theta, for each unit of distance
    distance, centre = np.minimum(reach * np.sqrt(covariance[own]), unit), best.theta[0, 0, which]
    inside, outside, tries = 0 * distance, np.full(len(which), np.inf), np.zeros(len(which))
    at_once = max(1, problem.data.budget() // (64 * len(fixed) ** 2))
    while len(going := np.flatnonzero(tries < _MOST_TRIES)[:at_once]):
        at, mine = distance[going], own[going]
        start = best.theta + at[:, None, None] * course[going]
        springs = np.where(mine, _SPRING * precision, slack), mine * start
        found, solved = _minimum(problem, *springs, start)
        for scale in _OTHER_STARTS if isinstance(problem, FirthProblem) else ():
            moved = (1 - scale) * start[mine][:, None, None] * least_resisted[going]
            other = _minimum(problem, *springs, scale * start + moved)
            found, solved = select(other[1] & ~(solved & (other[0].value > found.value)), other, (found, solved))
        risen = np.sqrt(2 * np.maximum(found.value - best.value, 0)).ravel()  # which is nearly linear in the distance
        known = solved.ravel() | (risen < reach)  # a fit that fell short may still show that the end is further out
        course[going[known]] = np.where(mine, course[going], (found.theta - best.theta) / at[:, None, None])[known]
        low, high = np.where(risen < reach, at, inside[going]), np.where(known & (risen > reach), at, outside[going])

        newton, limit = at + (reach - risen) * risen / (side[going] * found.gradient[mine]), np.minimum(high, 4 * at)
        safe = np.where(known, np.where(np.isinf(high), limit, (low + high) / 2), (low + at) / 2)
        following = np.where(known & (low < newton) & (newton < limit), newton, safe)
        endless = (risen < reach) & (at > _ENDLESS * unit[going] + 2 * abs(centre[going]))
        arrived = known & (abs(risen - reach) < _ACCURACY)
        distance[going], inside[going], outside[going] = (
            np.select([endless, arrived], [np.inf, at], following),
            low,
            high,
        )
        tries[going] = np.where(endless | arrived, np.inf, tries[going] + 1)
    ends = np.full((2, len(fixed)), np.nan)
    ends[(side + 1) // 2, which] = np.where(np.isinf(tries), centre + side * distance, np.nan)
    if lost := np.isnan(ends[:, ~fixed]).sum():
        warn(f"{lost} of the intervals' ends could not be found, and are NaN: centre and rescale extreme columns.")
    return ends


def _minimum(problem: Problem, l2: Array, anchor: Array, start: Array) -> tuple[Point, Array]:
    """Return each member's optimum under its springs, with `problem`'s own objective, and whether it was reached."""
    held = _Held(problem.data, problem.likelihood, Penalty(l2), type(problem), anchor)
    firth = isinstance(problem, FirthProblem)
    options = Options("newton" if is_small(problem) and not firth else "auto", firth=firth, max_steps=200)
    task = make_task(held.data, 2, held.penalty, options, in_sweep=True)
    stopping = replace(task.stopping, tol=1e30, ceiling=_GAP)  # so that the gap is absolute
    ending = minimise(replace(task, problem=held, stopping=stopping), WarmStart(start))
    theta, value, gradient = ending.point
    force = l2 * (theta - anchor)
    return Point(theta, value - dot(force, theta - anchor) / 2, gradient - force), ending.gap < 100 * _GAP
