"""A task: a problem, with a solver and all else that is needed to solve it. `planning.py` makes one."""

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from jaxlogreg.arrays import Array, pytree, static, xp
from jaxlogreg.data.block import Sample
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.problem import Point, Problem, Totals
from jaxlogreg.scores.held_out import HeldOut
from jaxlogreg.solvers.preconditioners import Preconditioner
from jaxlogreg.solvers.state import State, WarmStart


class Solver(Protocol):
    """Each method is a pure function of its arguments, and so runs in NumPy or is compiled whole."""

    proximal: ClassVar[bool]  # its direction minimises a quadratic model plus a penalty that is not smooth

    def init(self, task: "Task", state: State, start: WarmStart) -> Any:
        """Return the solver's memory at the start."""

    def step(self, task: "Task", state: State) -> State:
        """Return the state after one more pass over the rows. It is paused if progress has become slow."""

    def refresh(self, task: "Task", state: State) -> State:
        """Return the state with the direction and the gap that follow from a new preconditioner."""


@dataclass(frozen=True)
class Plan:
    """The choices that follow from a problem's shape."""

    asked: str  # the keyword `solver`, or "first order"
    method: str  # "newton", "lbfgs" or "first order"
    preconditioner: type[Preconditioner]
    sample_size: int | None = None  # of the rows that it is measured on; None is all
    always_confirm: bool = True  # it is so cheap that every fit ends by measuring it afresh
    rough_hessian: bool = False  # Newton may sum it in float32, in NumPy
    pilot: bool = False  # start from a fit to the sample
    class_blocks: bool = False  # if the preconditioner proves slow, give each class a block of its own
    in_batch: bool = False  # one of many fits, side by side or along a path
    own_labels: bool = False  # the members have targets of their own, and so no theta in common
    every_step: bool = False  # a first-order run with tol=0, which never asks how far it has to go
    blind: bool = False  # such a run in minibatches that records nothing, and so looks at all the rows only at its end
    resident: bool = False  # the steps and the reviews are compiled, and the state stays on an accelerator
    cheap: bool = False  # the first steps' products are in bfloat16
    confined: bool = False  # it is known that every member has an optimum, or lacks a class

    @property
    def first_order(self) -> bool:
        return self.method == "first order"


@pytree
class StoppingRule:
    tol: Array  # on gap / L; negative to run every step
    ceiling: Array  # on the gap itself
    max_steps: Array
    patience: Array | None  # steps without a new least held-out loss
    null_loss: Array  # at theta = 0
    typical_weight: Array  # of a row
    may_separate: Array  # nothing rules it out that there is no optimum
    lacks_a_class: Array  # so there is certainly none, as in a fold or a resample that misses a rare one


@pytree
class Recording:
    """What a run records. Its history is (M, length, 1 + scores): the objective, then scores on held-out rows."""

    every: int = static(default=1)  # steps between entries
    length: int = static(default=0)
    held_out: HeldOut | None = None

    @property
    def names(self) -> list[str]:
        return self.held_out.scores.names if self.held_out else []


@pytree
class Task:
    problem: Problem
    solver: Solver
    stopping: StoppingRule
    totals: Totals
    pooled_totals: Totals  # of `problem.data.pooled()`
    implied_penalty: Penalty  # with any weight decay: that of the objective which the solver really minimises
    centre: Array  # theta is for the rows x - centre, whose log odds lose no digits to a large mean
    divisor: Array  # users see the objective over this; for a mean, `problem` has the penalty times it
    recording: Recording
    plan: Plan = static()

    def on(self, sample: Sample | None) -> Problem:
        """Return the problem whose curvature the solver meets, on a sample of the rows or on all."""
        data = self.problem.data
        return Problem(data if sample is None else data.sampled(sample), self.problem.likelihood, self.implied_penalty)

    def measure(self, sample: Sample | None, theta: Array) -> Preconditioner:
        """Return the preconditioner at theta."""
        problem, kind = self.on(sample), self.plan.preconditioner
        return kind.of(problem, theta, kind.sums(problem, theta))

    def slope(self, point: Point) -> Array:
        """Return the smallest subgradient of the objective that the solver really minimises."""
        decay = (self.implied_penalty.l2 - self.problem.penalty.l2) * point.theta if self.plan.first_order else 0
        return self.problem.penalty.least_slope(point.theta, point.gradient + decay)

    def cold_start(self) -> Array:
        """Return theta with no coefficients. A second-order solver starts each class at its overall rate."""
        theta = np.zeros((1, *self.problem.theta_shape), self.problem.dtype)
        if self.problem.data.intercept and not self.plan.first_order:
            theta = xp.where(np.arange(theta.shape[-1]) == theta.shape[-1] - 1, self.totals.base_rate_intercept(), 0)
        return self.problem.penalty.project(theta)
