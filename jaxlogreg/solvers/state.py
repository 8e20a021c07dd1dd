"""The start, the running state and the ending of an exact fit. A number for each member has shape (M, 1, 1)."""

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
    """The few columns on which a fit with sparse coefficients is solved."""

    indices: np.ndarray  # the columns' indices in theta, in rising order, so the intercept's index is the last
    rows: Rows  # the data, with only those columns


class WarmStart(NamedTuple):
    """The parameters at which to start, and any results of earlier work that save a pass."""

    theta: Array
    point: Point | None = None  # the objective and the gradient at theta
    pair: tuple[Array, Array] | None = None  # an earlier step, and the change in the gradient along that step
    sample: Sample | None = None  # rows that have proved good enough for measuring a preconditioner
    preconditioner: Preconditioner | None = None
    scale: Array = np.float32(1)  # a shared preconditioner's curvature, divided by each member's curvature
    working_set: WorkingSet | None = None
    steps: Array = np.int32(0)  # the number of steps already taken
    span: Span | None = None


class Verdict(NamedTuple):
    """Each member's status, and what the reviews so far have found."""

    status: Array
    doubt: Array  # whether the last review found a small gap that the guards did not accept
    idle_rounds: Array  # the number of consecutive rounds without progress
    least_gap: Array  # the smallest gap at any review
    last_value: Array  # the objective at the last review

    @classmethod
    def before_any_review(cls, valid: Array, value: Array) -> "Verdict":
        """Return RUNNING for the `valid` members, and INVALID_INPUT for the rest."""
        status = xp.where(valid, np.int32(RUNNING), np.int32(Status.INVALID_INPUT))
        return cls(status, xp.zeros_like(valid), xp.zeros_like(status), xp.full_like(value, np.inf), value)


class State(NamedTuple):
    """Everything that one step of a method passes to the next."""

    point: Point
    direction: Array  # (M, K, P): the estimated step to the optimum
    gap: Array  # the estimate of L - L*, which is the predicted decrease along the direction; NaN if there is none
    understatement: Array  # how many times larger than its estimate the true gap may be
    length: Array  # the next trial step is this multiple of the direction
    rejections: Array  # the number of consecutive trial steps that were rejected
    steps: Array
    paused: Array  # whether the member waits for a review, because it seems to have converged or has slowed down
    preconditioner: Preconditioner
    sample: Sample | None  # the rows on which the preconditioner is measured; None stands for all the rows
    verdict: Verdict
    memory: Any = None  # what the method remembers, such as L-BFGS's pairs

    def with_direction(self, direction: Array, gap: Array, length: Array = 1) -> "State":
        """Return the state with a new direction and gap. The first trial step is `length` times the direction."""
        length = xp.zeros_like(self.length) + length
        return self._replace(direction=direction, gap=gap, length=length, rejections=xp.zeros_like(self.rejections))


class Ending(NamedTuple):
    """The result of a fit in which every member has a status."""

    point: Point
    gap: Array
    steps: Array
    status: Array
    curvature: Summary  # a summary of the last preconditioner
    sample: Sample | None
    working_set: WorkingSet | None = None  # if there is one, `curvature` covers only these columns
    runaway: Array | None = None  # a direction in which the objective falls for ever, if `curvature` does not show it
    span: Span | None = None  # the span in which the fit was solved, if any
    preconditioner: Preconditioner | None = None  # the last one, for a single fit whose loop ran in Python

    @classmethod
    def of(cls, state: State, curvature: Summary) -> "Ending":
        return cls(state.point, state.gap, state.steps, state.verdict.status, curvature, state.sample)


# An observer is called at the start and after each step, with the indices of some members, their point and their step
# counts, all in NumPy. It returns a flag for each of those members, which is True if the member should stop.
Observer = Callable[[np.ndarray, Point, np.ndarray], np.ndarray]
