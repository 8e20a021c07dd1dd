"""Where a fit starts, where it stands, and how it ended. Each number for a member is (M, 1, 1)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, xp
from jaxlogreg.data.block import Sample
from jaxlogreg.data.rows import Rows
from jaxlogreg.objective.problem import Point
from jaxlogreg.solvers.preconditioners import Preconditioner, Summary
from jaxlogreg.solvers.span import Span
from jaxlogreg.solvers.status import RUNNING, Status


class WorkingSet(NamedTuple):
    """The few columns that a sparse fit is solved on."""

    places: np.ndarray  # in theta, rising, so that the intercept's is the last
    rows: Rows  # on those columns


class WarmStart(NamedTuple):
    """Where to start, and whatever earlier work has left that saves a pass."""

    theta: Array
    point: Point | None = None  # at theta
    pair: tuple[Array, Array] | None = None  # an earlier step, and the change in the gradient along it
    sample: Sample | None = None  # rows that have proved fit to measure a preconditioner on
    preconditioner: Preconditioner | None = None
    scale: Array = np.float32(1)  # that preconditioner's curvature over each member's own, where they share it
    working_set: WorkingSet | None = None
    steps: Array = np.int32(0)  # taken already
    span: Span | None = None


class Verdict(NamedTuple):
    """A status, and what the reviews so far have seen."""

    status: Array
    doubt: Array  # the gap was small, and could not be believed
    idle_rounds: Array  # in a row, without progress
    least_gap: Array
    last_value: Array

    @classmethod
    def before_any_review(cls, valid: Array, value: Array) -> "Verdict":
        """Return RUNNING for the `valid` members, and INVALID_INPUT for the rest."""
        status = xp.where(valid, np.int32(RUNNING), np.int32(Status.INVALID_INPUT))
        return cls(status, xp.zeros_like(valid), xp.zeros_like(status), xp.full_like(value, np.inf), value)


class State(NamedTuple):
    point: Point
    direction: Array  # (M, K, P): the estimated way to the optimum,
    gap: Array  # and L - L*, as far as the objective would fall along it
    understatement: Array  # how many times larger the true gap may be
    length: Array  # of the next trial step, as a share of the direction
    rejections: Array  # of trial steps, in a row
    steps: Array
    paused: Array  # for a review: the method seems to have arrived, or has slowed down
    preconditioner: Preconditioner
    sample: Sample | None  # on which that is measured; None stands for all the rows
    verdict: Verdict
    memory: Any = None  # the method's own

    def with_direction(self, direction: Array, gap: Array, length: Array = 1) -> "State":
        """Return the state with a new direction, whose first trial step is of this length."""
        length, rejections = xp.zeros_like(self.length) + length, xp.zeros_like(self.rejections)
        return self._replace(direction=direction, gap=gap, length=length, rejections=rejections)


class Ending(NamedTuple):
    """What is left of a fit in which every member has a verdict."""

    point: Point
    gap: Array
    steps: Array
    status: Array
    curvature: Summary  # of the last preconditioner
    sample: Sample | None
    working_set: WorkingSet | None = None  # the only columns that `curvature` knows
    runaway: Array | None = None  # a direction in which the objective falls for ever, if `curvature` does not show it
    span: Span | None = None  # in which it was solved
    preconditioner: Preconditioner | None = None  # a single fit's last, where the host has it

    @classmethod
    def of(cls, state: State, curvature: Summary) -> "Ending":
        return cls(state.point, state.gap, state.steps, state.verdict.status, curvature, state.sample)


# It is shown (the indices of some members, their point, their steps) at the start and after each step, in NumPy.
# It returns a flag for each that is to stop there.
Observer = Callable[[np.ndarray, Point, np.ndarray], np.ndarray]
