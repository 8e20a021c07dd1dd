"""A task is a problem together with everything that is needed to solve it. `planning.py` makes tasks."""

import enum
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, Protocol

import numpy as np

from jaxlogreg.arrays import Array, pytree, static, xp
from jaxlogreg.data.block import Sample
from jaxlogreg.objective.problem import DataT, Problem, Totals
from jaxlogreg.solvers.preconditioners import Preconditioner
from jaxlogreg.solvers.state import Ending, Observer, State, WarmStart


class Method(Protocol):
    """An optimisation method, such as Newton's or L-BFGS.

    Each function either runs in NumPy or is compiled whole. It may overwrite the arrays of the state that it is given.
    """

    proximal: ClassVar[bool]  # whether the direction minimises a quadratic model plus a penalty that is not smooth
    measures_hessian: ClassVar[bool]  # whether each step measures the Hessian, which is then never out of date

    def init(self, task: "Task", state: State, start: WarmStart) -> Any:
        """Return the method's memory at the start."""

    def step(self, task: "Task", state: State) -> State:
        """Return the state after one more pass over the rows. A member whose progress has become slow is paused."""

    def refresh(self, task: "Task", state: State) -> State:
        """Return the state with the direction and the gap that follow from a new preconditioner."""


class Runner(Protocol):
    """The loop that runs a method's steps and the reviews between them, either in Python or in XLA."""

    @property
    def compiles(self) -> bool:
        """Whether each new shape costs a compilation."""

    def minimise(self, task: "Task", start: WarmStart, observe: Observer | None = None) -> Ending:
        """Return the ending, in NumPy, once every member has a status."""


class SwitchReason(enum.Enum):
    """Why a fit changes its preconditioner part of the way through. `switching.py` detects each reason."""

    SLOW_PROGRESS = enum.auto()
    """The Kronecker preconditioner has proved slow, so each class gets a block of the Hessian."""
    MANY_ACTIVE_BOUNDS = enum.auto()
    """So many bounds are active that a proximal step is slow, except under the diagonal preconditioner."""
    SIGNS_SETTLED = enum.auto()
    """The diagonal stood in for the Hessian while many coefficients changed sign. The Hessian finishes the fit."""
    MANY_PROXIMAL_STEPS = enum.auto()
    """An approximate preconditioner has taken very many steps, as on nearly collinear columns. The Hessian is next."""


@dataclass(frozen=True)
class Plan:
    """The choices that follow from a problem's shape."""

    requested_solver: str  # the keyword `solver`
    runner: Runner
    preconditioner: type[Preconditioner]
    sample_size: int | None = None  # the number of rows on which the preconditioner is measured; None means all
    always_confirm: bool = True  # the preconditioner is so cheap that every fit ends by measuring it again
    pilot: bool = False  # start from a fit to the sample
    switches: frozenset[SwitchReason] = frozenset({SwitchReason.MANY_PROXIMAL_STEPS})  # the reasons that are allowed
    in_sweep: bool = False  # the task is one of many fits, side by side or along a path
    confined: bool = False  # every member is known to have an optimum, unless its rows lack a class

    @property
    def class_blocks(self) -> bool:
        """Whether the fit may switch to `ClassBlocks`, which need more memory than the first preconditioner."""
        return SwitchReason.SLOW_PROGRESS in self.switches

    def allowing(self, reason: SwitchReason) -> "Plan":
        """Return the plan with one more reason for which the preconditioner may change."""
        return replace(self, switches=self.switches | {reason})

    def without_class_blocks(self) -> "Plan":
        """Return the plan for a fit that never switches to `ClassBlocks`."""
        return replace(self, switches=self.switches - {SwitchReason.SLOW_PROGRESS})


@pytree
class StoppingRule:
    """The numbers from which each member's convergence is judged. The gap is L - L*, for the objective L."""

    tol: Array  # the tolerance on gap / L
    ceiling: Array  # the tolerance on the gap itself
    max_steps: Array
    null_loss: Array  # the loss at theta = 0
    typical_weight: Array  # the weight of a typical row
    may_separate: Array  # whether the classes might be separable, in which case there is no optimum
    lacks_a_class: Array  # then there is certainly no optimum; a fold or a resample can miss a rare class


@pytree
class Task(Generic[DataT]):
    """A problem, with the method, the plan and the stopping rule by which it is solved.

    An algorithm that needs the rows in memory on one device takes a `Task[Rows]`.
    """

    problem: Problem[DataT]
    method: Method
    stopping: StoppingRule
    totals: Totals
    pooled_totals: Totals  # of `problem.data.pooled()`
    centre: Array  # the solver sees the rows x - centre, so that a large mean costs the log odds no digits
    divisor: Array  # users see the objective divided by this; for a mean loss, the penalty is multiplied by it
    plan: Plan = static()

    def on(self, sample: Sample | None) -> Problem:
        """Return the problem on a sample of the rows, or on all the rows if `sample` is None."""
        problem = self.problem
        data = problem.data if sample is None else problem.data.sampled(sample)
        return Problem(data, problem.likelihood, problem.penalty, components=problem.components)

    def measure(self, sample: Sample | None, theta: Array) -> Preconditioner:
        """Return the preconditioner at theta."""
        problem = self.on(sample)
        kind = self.plan.preconditioner
        return kind.of(problem, theta, kind.sums(problem, theta))

    def cold_start(self) -> Array:
        """Return the theta, (M, K, P), whose coefficients are zero and which predicts each class's overall rate."""
        theta = np.zeros((1, *self.problem.theta_shape), self.problem.dtype)
        if self.problem.data.intercept:
            theta = xp.where(np.arange(theta.shape[-1]) == theta.shape[-1] - 1, self.totals.base_rate_intercept(), 0)
        return self.problem.penalty.project(theta)
