"""A task: a problem, with a method and all else that is needed to solve it. `planning.py` makes one."""

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from jaxlogreg.arrays import Array, pytree, static, xp
from jaxlogreg.data.block import Sample
from jaxlogreg.objective.problem import Problem, Totals
from jaxlogreg.solvers.preconditioners import Preconditioner
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal
from jaxlogreg.solvers.state import Ending, Observer, State, WarmStart


class Method(Protocol):
    """Each function runs in NumPy or is compiled whole. It may reuse the memory of the state that it is given."""

    proximal: ClassVar[bool]  # its direction minimises a quadratic model plus a penalty that is not smooth
    measures_hessian: ClassVar[bool]  # at each point, so that its preconditioner is never out of date

    def init(self, task: "Task", state: State, start: WarmStart) -> Any:
        """Return the method's memory at the start."""

    def step(self, task: "Task", state: State) -> State:
        """Return the state after one more pass over the rows. It is paused if progress has become slow."""

    def refresh(self, task: "Task", state: State) -> State:
        """Return the state with the direction and the gap that follow from a new preconditioner."""


class Runner(Protocol):
    """A place to run the steps and the reviews."""

    @property
    def compiles(self) -> bool:
        """Whether each new shape costs a compilation."""

    def minimise(self, task: "Task", start: WarmStart, observe: Observer | None = None) -> Ending:
        """Return the ending, in NumPy, once every member has a verdict."""


@dataclass(frozen=True)
class Plan:
    """The choices that follow from a problem's shape."""

    asked: str  # the keyword `solver`
    runner: Runner
    preconditioner: type[Preconditioner]
    sample_size: int | None = None  # of the rows that it is measured on; None is all
    always_confirm: bool = True  # it is so cheap that every fit ends by measuring it afresh
    pilot: bool = False  # start from a fit to the sample
    class_blocks: bool = False  # if the preconditioner proves slow, give each class a block of its own
    diagonal_if_crowded: bool = False  # if many bounds are met, go on with the diagonal, whose proximal step is cheap
    hessian_to_finish: bool = False  # a diagonal stands in for the Hessian, but only until the signs have settled
    in_sweep: bool = False  # one of many fits, side by side or along a path
    confined: bool = False  # it is known that every member has an optimum, or lacks a class

    def going_on_with(self, kind: type[Preconditioner]) -> "Plan":
        """Return the plan with another preconditioner, which reads all the rows."""
        return Plan(
            self.asked,
            self.runner,
            kind,
            always_confirm=False,
            diagonal_if_crowded=self.diagonal_if_crowded and kind is not Diagonal,
            hessian_to_finish=self.preconditioner.is_hessian,
            in_sweep=self.in_sweep,
            confined=self.confined,
        )


@pytree
class StoppingRule:
    tol: Array  # on gap / L
    ceiling: Array  # on the gap itself
    max_steps: Array
    null_loss: Array  # at theta = 0
    typical_weight: Array  # of a row
    may_separate: Array  # nothing rules it out that there is no optimum
    lacks_a_class: Array  # so there is certainly none, as in a fold or a resample that misses a rare one


@pytree
class Task:
    problem: Problem
    method: Method
    stopping: StoppingRule
    totals: Totals
    pooled_totals: Totals  # of `problem.data.pooled()`
    centre: Array  # theta is for the rows x - centre, whose log odds lose no digits to a large mean
    divisor: Array  # users see the objective over this; for a mean, `problem` has the penalty times it
    plan: Plan = static()

    def on(self, sample: Sample | None) -> Problem:
        """Return the likelihood and the penalty on a sample of the rows, or on all."""
        data = self.problem.data
        return Problem(data if sample is None else data.sampled(sample), self.problem.likelihood, self.problem.penalty)

    def measure(self, sample: Sample | None, theta: Array) -> Preconditioner:
        """Return the preconditioner at theta."""
        problem, kind = self.on(sample), self.plan.preconditioner
        return kind.of(problem, theta, kind.sums(problem, theta))

    def cold_start(self) -> Array:
        """Return theta with no coefficients, and with each class at its overall rate."""
        theta = np.zeros((1, *self.problem.theta_shape), self.problem.dtype)
        if self.problem.data.intercept:
            theta = xp.where(np.arange(theta.shape[-1]) == theta.shape[-1] - 1, self.totals.base_rate_intercept(), 0)
        return self.problem.penalty.project(theta)
