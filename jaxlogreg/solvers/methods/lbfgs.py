"""L-BFGS: θ ← θ + t d, with d = -B⁻¹g, where B is a preconditioner that the last few steps have corrected.

Each step s, with the change y in the gradient along it, shows the true curvature in one direction: H s ≈ y.
The corrections are held in the compact form of Byrd, Nocedal and Schnabel (1994). A member has Q parameters.
"""

from typing import ClassVar, NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, matmul, pytree, static, xp
from jaxlogreg.members import dot, flat, overwrite_row
from jaxlogreg.runtime.control import may_hold, select
from jaxlogreg.solvers.convergence.guards import Audit
from jaxlogreg.solvers.methods.line_search import judge_trial, trial_theta
from jaxlogreg.solvers.preconditioners import Preconditioner
from jaxlogreg.solvers.state import State, WarmStart
from jaxlogreg.solvers.task import Task

_SCALE_LIMITS = 0.01, 1e4  # one pair is little evidence that the whole preconditioner is further off than this
_LONGEST_WINDOW = 200  # steps
_TOO_SHORT = 8  # rejections in a row; a step that needed so many has gone nowhere, and the next would fare no better


class Pairs(NamedTuple):
    """The last m pairs (s, y), each scaled so that s · y = 1. The newest takes the row of the oldest."""

    steps: Array  # S, (M, m, Q)
    changes: Array  # Y, (M, m, Q)
    inverse: Array  # R⁻¹, (M, m, m), where R_ij = s_i · y_j if pair i is no newer than pair j, and otherwise 0
    n_added: Array  # since it was last empty
    scale: Array  # γ: before its corrections, B⁻¹ is γ times the preconditioner's inverse

    def add(self, step: Array, change: Array, scale: Array) -> "Pairs":
        """Return the pairs with one more, (M, K, P) each, unless it shows no curvature.

        These pairs are used up, as a donated array is: in NumPy a copy of them could cost more than a pass.
        """
        curvature = dot(step, change)
        useful, unit = (curvature > 0) & xp.isfinite(scale), 1 / xp.sqrt(curvature)
        step, change, place = unit * flat(step), unit * flat(change), self.n_added % self.inverse.shape[1]
        is_new = (place == np.arange(self.inverse.shape[1], dtype=np.int32)).astype(step.dtype)
        inverse = self.inverse * (1 - is_new) * (1 - is_new.mT)
        column = is_new - matmul(matmul(change, self.steps.mT), inverse.mT)
        added = inverse + column.mT * is_new, self.n_added + 1, xp.clip(scale, *_SCALE_LIMITS)
        steps, changes = (
            overwrite_row(self.steps, place, step, useful),
            overwrite_row(self.changes, place, change, useful),
        )
        return Pairs(steps, changes, *select(useful, added, tuple(self[2:])))

    def forgotten(self) -> "Pairs":
        """Return the pairs emptied."""
        inverse, n_added = xp.zeros_like(self.inverse), xp.zeros_like(self.n_added)
        return self._replace(inverse=inverse, n_added=n_added, scale=xp.ones_like(self.scale))

    def solve(self, preconditioner: Preconditioner, gradient: Array) -> Array:
        """Return B⁻¹g = r + Sᵀ R⁻ᵀ (a - Y r), where a = R⁻¹ S g, and r is γ times the preconditioned g - Yᵀa."""
        a = matmul(matmul(flat(gradient), self.steps.mT), self.inverse.mT)
        r = self.scale * preconditioner.solve(gradient - matmul(a, self.changes).reshape(gradient.shape))
        return r + matmul(matmul(a - matmul(flat(r), self.changes.mT), self.inverse), self.steps).reshape(r.shape)


class Progress(NamedTuple):
    """The gap must fall tenfold within a window of steps, or the preconditioner is measured again."""

    window: Array
    waited: Array
    first_gap: Array

    def after(self, gap: Array) -> tuple["Progress", Array]:
        """Return the record after one more step, and whether progress is slow."""
        ended = self.waited + 1 >= self.window
        record = Progress(self.window, xp.where(ended, 0, self.waited + 1), xp.where(ended, gap, self.first_gap))
        return record, ended & ~(gap < self.first_gap / 10)


class Memory(NamedTuple):
    pairs: Pairs
    progress: Progress
    audit: Audit


@pytree
class LBFGS:
    n_pairs: int = static()
    window: int = static()  # see `Progress`

    proximal: ClassVar[bool] = False
    measures_hessian: ClassVar[bool] = False

    def init(self, task: Task, state: State, start: WarmStart) -> Memory:
        zero = xp.zeros_like(state.length)
        no_steps = xp.zeros_like(state.rejections)
        gradient = state.point.gradient
        steps = np.zeros((len(gradient), self.n_pairs, gradient[0].size), gradient.dtype)
        inverse = np.zeros((len(gradient), self.n_pairs, self.n_pairs), gradient.dtype)
        pairs = Pairs(steps, np.zeros(steps.shape, steps.dtype), inverse, no_steps, start.scale + zero)
        if start.pair:
            pairs = pairs.add(*start.pair, self.scale(state.preconditioner, *start.pair))
        return Memory(pairs, Progress(no_steps, no_steps, zero), Audit(zero, zero, 1 + zero))

    def step(self, task: Task, state: State) -> State:
        """Try θ + t d. If that is accepted, remember the pair (s, y), and turn to the new d."""
        before, (pairs, progress, audit) = state.point, state.memory
        state, accepted, fall = judge_trial(task, state, task.problem.evaluate(trial_theta(task, state)))
        if not may_hold(accepted):
            return state
        step, change = state.point.theta - before.theta, state.point.gradient - before.gradient
        pairs = pairs.add(step, change, self.scale(state.preconditioner, step, change))
        state = state._replace(memory=Memory(pairs, progress, audit))

        moved = state.with_direction(*self.direction(task, state))
        (progress, progress_is_slow), audit = progress.after(moved.gap), audit.after(fall, moved.gap)
        moved = moved._replace(memory=Memory(pairs, progress, audit), understatement=audit.factor)
        return select(accepted, moved._replace(paused=progress_is_slow | (state.rejections >= _TOO_SHORT)), state)

    def refresh(self, task: Task, state: State) -> State:
        """Return the state with a new direction. The pairs are dropped if the preconditioner is an exact Hessian."""
        (pairs, progress, audit), is_hessian = state.memory, state.preconditioner.is_hessian
        begun = progress.window > 0
        pairs = select(begun & (is_hessian | (state.rejections > 0)), pairs.forgotten(), pairs)
        state = state.with_direction(*self.direction(task, state._replace(memory=Memory(pairs, progress, audit))))
        # Measuring a rough preconditioner again gains less each time, so the window doubles.
        window = xp.clip((not is_hessian) * 2 * progress.window, self.window, _LONGEST_WINDOW)
        audit = audit.restarted(state.gap, is_hessian, begun)
        memory = Memory(pairs, Progress(window, 0 * window, state.gap), audit)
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
