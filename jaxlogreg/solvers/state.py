"""Where a fit starts, where its solver stands, and what it has found."""

from typing import Any, NamedTuple

import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.data.block import Data, Sample
from jaxlogreg.solvers.preconditioners.base import Preconditioner
from jaxlogreg.solvers.problem import Point


class Search(NamedTuple):
    point: Point  # where the solver stands
    trial: Array  # the theta to evaluate next
    slope: Array  # at the point, of the objective that it really minimises; see `Penalty.least_slope`
    direction: Array  # the estimated way to the optimum,
    gap: Array  # and how far the objective would fall along it
    understatement: Array  # how many times larger the true gap may be
    steps: Array
    paused: Array  # the solver has done what it can with its preconditioner
    work: Any  # the solver's own


class Watch(NamedTuple):
    """What the verdicts so far have seen."""

    status: Array
    doubt: Array  # the gap was small, and could not be believed
    idle_rounds: Array
    least_gap: Array
    last_value: Array
    first_value: Array


class WorkingSet(NamedTuple):
    columns: np.ndarray
    data: Data  # on those columns


class Start(NamedTuple):
    theta: Array
    sample: "Sample | None"  # None stands for all the rows
    preconditioner: Preconditioner
    scale: Array = np.float32(1)  # the preconditioner's curvature over this problem's, where problems share one
    point: Point | None = None  # at theta, if it is known
    pair: tuple[Array, Array] | None = None  # an earlier step, and the change in the gradient along it
    after: "Run | None" = None  # whose count of steps and history go on


class Run(NamedTuple):
    search: Search
    history: Array  # see `History`
    sample: "Sample | None"
    preconditioner: Preconditioner
    watch: Watch
    within: WorkingSet | None = None  # the only columns that the preconditioner knows: see `working_set`
    best_step: Array | None = None  # under `patience`, that of the search's point
