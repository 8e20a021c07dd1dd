"""Where a fit starts, and where it stands. Each number for a member is (M, 1, 1)."""

from typing import Any, NamedTuple

import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.data.block import Sample
from jaxlogreg.data.rows import Rows
from jaxlogreg.objective.problem import Point
from jaxlogreg.solvers.preconditioners import Preconditioner, Summary


class WorkingSet(NamedTuple):
    """The few columns that a sparse fit is solved on."""

    places: np.ndarray  # in theta, rising, so that the intercept's is the last
    rows: Rows  # on those columns


class Resumed(NamedTuple):
    """What else a checkpoint holds."""

    memory: Any
    best: "Best | None"
    first_value: Array


class WarmStart(NamedTuple):
    """Where to start, and whatever earlier work has left that saves a pass."""

    theta: Array
    point: Point | None = None  # at theta
    pair: tuple[Array, Array] | None = None  # an earlier step, and the change in the gradient along it
    sample: Sample | None = None  # rows that have proved fit to measure a preconditioner on
    preconditioner: Preconditioner | None = None
    scale: Array = np.float32(1)  # that preconditioner's curvature over each member's own, where they share it
    working_set: WorkingSet | None = None
    steps: Array = np.int32(0)  # taken already,
    history: Array | None = None  # and their record
    resumed: Resumed | None = None


class Verdict(NamedTuple):
    """A status, and what the reviews so far have seen."""

    status: Array
    doubt: Array  # the gap was small, and could not be believed
    idle_rounds: Array  # in a row, without progress
    least_gap: Array
    last_value: Array
    first_value: Array


class Best(NamedTuple):
    """The point with the least held-out loss so far, under early stopping."""

    point: Point
    step: Array
    loss: Array


class State(NamedTuple):
    point: Point
    direction: Array  # (M, K, P): the estimated way to the optimum,
    gap: Array  # and L - L*, as far as the objective would fall along it
    understatement: Array  # how many times larger the true gap may be
    length: Array  # of the next trial step, as a share of the direction
    rejections: Array  # of trial steps, in a row
    steps: Array
    paused: Array  # for a review: the solver seems to have arrived, or has slowed down
    preconditioner: Preconditioner
    sample: Sample | None  # on which that is measured; None stands for all the rows
    verdict: Verdict
    memory: Any = None  # the solver's own
    history: Array | None = None  # see `Recording`
    best: Best | None = None
    working_set: WorkingSet | None = None  # the only columns that the direction and the preconditioner know
    unmeasured: Array | None = None  # the first review is to measure the first preconditioner: see `begin`
    summary: Summary | None = None  # of a preconditioner that stays on an accelerator
    rung: Array = None  # of the ladder of precisions in `cheap.py`, which all the members climb together

    def heading(self, direction: Array, gap: Array) -> "State":
        """Return the state with a new direction, whose first trial step is of full length."""
        return self._replace(direction=direction, gap=gap, length=self.length**0, rejections=0 * self.rejections)
