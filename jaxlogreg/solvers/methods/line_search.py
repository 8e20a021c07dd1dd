"""A backtracking line search, which makes one trial for each pass over the rows."""

from jaxlogreg.arrays import Array, xp
from jaxlogreg.members import dot
from jaxlogreg.objective.problem import Point
from jaxlogreg.runtime.control import may_hold, select
from jaxlogreg.solvers.convergence.stopping import objective_noise
from jaxlogreg.solvers.state import State
from jaxlogreg.solvers.task import Task

_SUFFICIENT_DECREASE = 1e-4  # Armijo's share of the fall that the slope promises
_SHRINK = 0.1, 0.5  # the limits of a shorter trial, since a parabola is only a guess at the objective
_MOST_REJECTIONS = 25  # by then the step is under 1e-7 of its length, and the direction is at fault


def trial_theta(task: Task, state: State) -> Array:
    """Return θ + t d, for the direction d and the present length t."""
    return task.problem.penalty.project(state.point.theta + state.length * state.direction)


def judge_trial(task: Task, state: State, found: Point) -> tuple[State, Array, Array]:
    """Return (the new state, whether each member has moved to the trial point `found`, the objective's fall there).

    It moves if L(θ + t d) ≤ L(θ) + c t gᵀd. Otherwise it stays, with t at the minimum of a parabola.
    Either way it has taken a step. A paused member is left as it is.
    """
    here, step = state.point, state.length * state.direction
    promised = task.problem.penalty.linear_change(here.theta, step, here.gradient)
    change = found.value - here.value
    # The objective stops showing progress long before the gradient does. Then the two slopes stand in for it.
    by_slopes = promised + dot(found.gradient - here.gradient, step) / 2
    change = xp.where(abs(change) <= objective_noise(task, state), by_slopes, change)
    trying = ~state.paused
    accepted = trying & (change <= _SUFFICIENT_DECREASE * promised) & xp.isfinite(by_slopes)

    state = state._replace(point=select(accepted, found, here), steps=state.steps + trying)
    if may_hold(rejected := trying & ~accepted):
        shrink = xp.fmin(xp.fmax(promised / (2 * (promised - change)), _SHRINK[0]), _SHRINK[1])
        rejections = state.rejections + rejected
        state = state._replace(
            length=xp.where(rejected, shrink * state.length, state.length),
            rejections=rejections,
            paused=state.paused | (rejections >= _MOST_REJECTIONS),
        )
    return state, accepted, -change
