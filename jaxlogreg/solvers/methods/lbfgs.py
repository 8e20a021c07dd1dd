"""L-BFGS: θ ← θ + t d, with d = -B⁻¹g, where B is a preconditioner that the last few steps have corrected.

Each step s, with the change y in the gradient along it, shows the true curvature in one direction: H s ≈ y.
The corrections are held in the compact form of Byrd, Nocedal and Schnabel (1994). A member has Q parameters.
"""

from typing import ClassVar, NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, matmul, pytree, static, xp
from jaxlogreg.members import dot, flat, overwrite_row
from jaxlogreg.runtime.control import may_hold, select
from jaxlogreg.solvers.convergence.guards import GapAudit
from jaxlogreg.solvers.methods.line_search import judge_trial, trial_theta
from jaxlogreg.solvers.preconditioners import Preconditioner
from jaxlogreg.solvers.state import State, WarmStart
from jaxlogreg.solvers.task import Task

_SCALE_LIMITS = 0.01, 1e4  # one pair is little evidence that the whole preconditioner is further off than this
_LONGEST_WINDOW = 200  # steps
_MOST_REJECTIONS = 8  # a step that was shortened this often has gone nowhere, and the next would do no better


class Pairs(NamedTuple):
    """The last m pairs (s, y), each scaled so that s · y = 1. A new pair overwrites the oldest."""

    steps: Array  # S, (M, m, Q)
    changes: Array  # Y, (M, m, Q)
    inverse: Array  # R⁻¹, (M, m, m), where R_ij = s_i · y_j if pair i is no newer than pair j, and otherwise 0
    n_added: Array  # the number of pairs added since the memory was last emptied
    scale: Array  # γ: before its corrections, B⁻¹ is γ times the preconditioner's inverse

    def add(self, step: Array, change: Array, scale: Array) -> "Pairs":
        """Add the pair (`step`, `change`), each (M, K, P), for the members where the pair shows positive curvature.

        The old `Pairs` must not be used again, like a donated array. In NumPy a copy could cost more than a pass.
        """
        curvature = dot(step, change)
        useful = (curvature > 0) & xp.isfinite(scale)
        unit = 1 / xp.sqrt(curvature)
        step = unit * flat(step)
        change = unit * flat(change)
        row = self.n_added % self.inverse.shape[1]
        is_new = (row == np.arange(self.inverse.shape[1], dtype=np.int32)).astype(step.dtype)
        inverse = self.inverse * (1 - is_new) * (1 - is_new.mT)
        column = is_new - matmul(matmul(change, self.steps.mT), inverse.mT)
        added = inverse + column.mT * is_new, self.n_added + 1, xp.clip(scale, *_SCALE_LIMITS)
        steps = overwrite_row(self.steps, row, step, useful)
        changes = overwrite_row(self.changes, row, change, useful)
        return Pairs(steps, changes, *select(useful, added, (self.inverse, self.n_added, self.scale)))

    def forgotten(self) -> "Pairs":
        """Return an empty memory of the same shape."""
        inverse = xp.zeros_like(self.inverse)
        n_added = xp.zeros_like(self.n_added)
        return self._replace(inverse=inverse, n_added=n_added, scale=xp.ones_like(self.scale))

    def solve(self, preconditioner: Preconditioner, gradient: Array) -> Array:
        """Return B⁻¹g = r + Sᵀ R⁻ᵀ (a - Y r), where a = R⁻¹ S g, and r is γ times the preconditioned g - Yᵀa."""
        a = matmul(matmul(flat(gradient), self.steps.mT), self.inverse.mT)
        r = self.scale * preconditioner.solve(gradient - matmul(a, self.changes).reshape(gradient.shape))
        return r + matmul(matmul(a - matmul(flat(r), self.changes.mT), self.inverse), self.steps).reshape(r.shape)


class GapWindow(NamedTuple):
    """A test for slow progress. The gap must fall tenfold within a window of steps, or the member pauses."""

    length: Array  # of the window, in steps; zero before the first direction has been computed
    elapsed: Array  # the steps taken in the present window
    first_gap: Array  # the gap when the present window began

    def after(self, gap: Array) -> tuple["GapWindow", Array]:
        """Return (the window after one more step, whether progress is slow)."""
        ended = self.elapsed + 1 >= self.length
        elapsed = xp.where(ended, 0, self.elapsed + 1)
        first_gap = xp.where(ended, gap, self.first_gap)
        return GapWindow(self.length, elapsed, first_gap), ended & ~(gap < self.first_gap / 10)


class Memory(NamedTuple):
    """What L-BFGS keeps from one step to the next."""

    pairs: Pairs
    window: GapWindow
    audit: GapAudit


@pytree
class LBFGS:
    """Preconditioned L-BFGS with a backtracking line search."""

    n_pairs: int = static()
    window: int = static()  # the first length of the `GapWindow`, in steps

    proximal: ClassVar[bool] = False
    measures_hessian: ClassVar[bool] = False

    def init(self, task: Task, state: State, start: WarmStart) -> Memory:
        """Return a memory that is empty, except for any pair that the warm start supplies."""
        zero = xp.zeros_like(state.length)
        no_steps = xp.zeros_like(state.rejections)
        gradient = state.point.gradient
        steps = np.zeros((len(gradient), self.n_pairs, gradient[0].size), gradient.dtype)
        inverse = np.zeros((len(gradient), self.n_pairs, self.n_pairs), gradient.dtype)
        pairs = Pairs(steps, np.zeros(steps.shape, steps.dtype), inverse, no_steps, start.scale + zero)
        if start.pair:
            pairs = pairs.add(*start.pair, self.scale(state.preconditioner, *start.pair))
        return Memory(pairs, GapWindow(no_steps, no_steps, zero), GapAudit(zero, zero, 1 + zero))

    def step(self, task: Task, state: State) -> State:
        """Try θ + t d. If the trial is accepted, remember the pair (s, y) and compute the next direction d."""
        before = state.point
        pairs, window, audit = state.memory
        state, accepted, decrease = judge_trial(task, state, task.problem.evaluate(trial_theta(task, state)))
        if not may_hold(accepted):
            return state
        step = state.point.theta - before.theta
        change = state.point.gradient - before.gradient
        pairs = pairs.add(step, change, self.scale(state.preconditioner, step, change))
        state = state._replace(memory=Memory(pairs, window, audit))

        moved = state.with_direction(*self.direction(task, state))
        window, progress_is_slow = window.after(moved.gap)
        audit = audit.after(decrease, moved.gap)
        moved = moved._replace(memory=Memory(pairs, window, audit), understatement=audit.factor)
        return select(accepted, moved._replace(paused=progress_is_slow | (state.rejections >= _MOST_REJECTIONS)), state)

    def refresh(self, task: Task, state: State) -> State:
        """Return the state with the direction and the gap that follow from a new preconditioner.

        The old pairs are dropped if the preconditioner is a Hessian, or if the last trial was rejected.
        """
        pairs, window, audit = state.memory
        is_hessian = state.preconditioner.is_hessian
        begun = window.length > 0
        pairs = select(begun & (is_hessian | (state.rejections > 0)), pairs.forgotten(), pairs)
        state = state.with_direction(*self.direction(task, state._replace(memory=Memory(pairs, window, audit))))
        # Measuring an approximate preconditioner again gains less each time, so the window doubles.
        growth = 0 if is_hessian else 2
        length = xp.clip(growth * window.length, self.window, _LONGEST_WINDOW)
        audit = audit.restarted(state.gap, is_hessian, begun)
        memory = Memory(pairs, GapWindow(length, 0 * length, state.gap), audit)
        return state._replace(memory=memory, understatement=audit.factor)

    def direction(self, task: Task, state: State) -> tuple[Array, Array]:
        """Return d = -B⁻¹g, and the gap gᵀB⁻¹g / 2."""
        gradient = state.point.gradient
        direction = -state.memory.pairs.solve(state.preconditioner, gradient)
        return direction, abs(dot(gradient, direction)) / 2

    def scale(self, preconditioner: Preconditioner, step: Array, change: Array) -> Array:
        """Return the γ that gives the preconditioner B₀ the curvature which a pair shows: sᵀy / yᵀB₀⁻¹y."""
        whitened = preconditioner.whitened(change)
        return dot(step, change) / dot(whitened, whitened)
