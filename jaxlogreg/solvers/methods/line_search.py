"""A backtracking line search, which makes one trial for each pass over the rows."""

from jaxlogreg.arrays import Array, xp
from jaxlogreg.members import dot
from jaxlogreg.objective.problem import Point
from jaxlogreg.runtime.control import may_hold, select
from jaxlogreg.solvers.convergence.stopping import objective_noise
from jaxlogreg.solvers.state import State
from jaxlogreg.solvers.task import Task

_SUFFICIENT_DECREASE = 1e-4  # Armijo's constant c: the share of the slope's predicted decrease that is required
_SHRINK = 0.1, 0.5  # the limits on the factor that shortens a trial, since a parabola is only a guess at the objective
_MOST_REJECTIONS = 25  # by then the step is under 1e-7 of its first length, and the direction is at fault


def trial_theta(task: Task, state: State) -> Array:
    """Return θ + t d, for the direction d and the present length t."""
    return task.problem.penalty.project(state.point.theta + state.length * state.direction)


def judge_trial(task: Task, state: State, found: Point) -> tuple[State, Array, Array]:
    """Accept or reject the trial point `found`, and return (the new state, the accepted flags, the decrease in L).

    A member moves to the trial point if L(θ + t d) ≤ L(θ) + c t gᵀd. Otherwise the member stays, and t is shortened to
    the minimum of a parabola. Either outcome counts as a step. A paused member is unchanged.
    """
    here = state.point
    step = state.length * state.direction
    predicted = task.problem.penalty.linear_change(here.theta, step, here.gradient)
    change = found.value - here.value
    # The objective stops showing progress long before the gradient does. Then the two slopes estimate the change.
    by_slopes = predicted + dot(found.gradient - here.gradient, step) / 2
    change = xp.where(abs(change) <= objective_noise(task, state), by_slopes, change)
    trying = ~state.paused
    accepted = trying & (change <= _SUFFICIENT_DECREASE * predicted) & xp.isfinite(by_slopes)

    state = state._replace(point=select(accepted, found, here), steps=state.steps + trying)
    rejected = trying & ~accepted
    if may_hold(rejected):
        shrink = xp.fmin(xp.fmax(predicted / (2 * (predicted - change)), _SHRINK[0]), _SHRINK[1])
        rejections = state.rejections + rejected
        state = state._replace(
            length=xp.where(rejected, shrink * state.length, state.length),
            rejections=rejections,
            paused=state.paused | (rejections >= _MOST_REJECTIONS),
        )
    return state, accepted, -change
