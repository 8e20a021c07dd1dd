"""Newton's method with a better first trial than the step length t = 1. It takes about a sixth fewer steps.

The loss flattens as rows become well fitted, so the best t is seldom 1. The cubic term of the loss makes t differ from
1 in proportion to the size of the step: t = 1 + c √(gap / L). Each step shows what the coefficient c should have been,
and the next step uses that value. Near the optimum t tends to 1, so convergence stays quadratic.
"""

from jaxlogreg.arrays import Array, pytree, xp
from jaxlogreg.members import dot
from jaxlogreg.solvers.methods.newton import Newton
from jaxlogreg.solvers.state import State, WarmStart
from jaxlogreg.solvers.task import Task

_SHORTEST = 0.7
_LONGEST = 1.8  # at a length of 2, a quadratic would not decrease at all
_FIRST_COEFFICIENT = 0.7  # c for two classes of equal weight


@pytree
class AdaptiveNewton(Newton):
    """Newton's method with an adaptive step length. The state's memory is the coefficient c, (M, 1, 1)."""

    def init(self, task: Task, state: State, start: WarmStart) -> Array:
        """Return the first c. Rows at even odds can only lose curvature, but the rows of a rare class gain some."""
        shares = task.totals.class_weights / task.totals.weight
        evenness = dot(shares, 4 * shares * (1 - shares))
        return _FIRST_COEFFICIENT * (2 * evenness - 1) * xp.ones_like(state.length)

    def refresh(self, task: Task, state: State) -> State:
        """Return the state with Newton's direction, and with the length of the first trial along that direction."""
        direction, gap = self.direction(task, state)
        length = 1 + state.memory * xp.sqrt(gap / state.point.value)
        return state.with_direction(direction, gap, xp.fmin(xp.fmax(length, _SHORTEST), _LONGEST))

    def measured(self, task: Task, state: State) -> State:
        """Return the state at its new point, with the c that would have left no slope along the last step."""
        slope_left = dot(state.point.gradient, state.direction) / (-2 * state.gap)
        best_length = state.length / (1 - xp.minimum(slope_left, 0.5))
        coefficient = (best_length - 1) / xp.sqrt(state.gap / state.point.value)
        coefficient = xp.where(xp.isnan(state.gap), state.memory, coefficient)  # the step to the start shows nothing
        return super().measured(task, state._replace(memory=coefficient))
