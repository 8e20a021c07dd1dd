"""What the driver asks of a solver.

search = solver.aim(solver.init(point), preconditioner)
while not search.paused:
    search = solver.propose(search)
    search = solver.step(search, evaluate(search.trial))  # one step, one pass; a rejected trial is a step too
"""

from typing import Any, NamedTuple, Protocol, Self

from jaxlogreg.arrays import Array
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.solvers.preconditioners.base import Preconditioner
from jaxlogreg.solvers.problem import Point, Problem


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


class Solver(Protocol):
    @property
    def first_order(self) -> bool:
        """Its steps are many and small, and take no notice of the preconditioner."""

    @property
    def autodiff(self) -> bool:
        """It is given the autodiff gradient, not the analytic one."""

    def suited_to(self, problem: Problem) -> Self:
        """With the defaults that depend on the data filled in."""

    def implied_penalty(self, penalty: Penalty) -> Penalty:
        """The penalty of the objective that it really minimises."""

    def init(self, point: Point, scale: Array) -> Search:
        """`scale` is the first preconditioner's curvature over this problem's, where problems share one."""

    def aim(self, search: Search, preconditioner: Preconditioner, penalty: Penalty) -> Search:
        """Take up a fresh preconditioner."""

    def propose(self, search: Search, problem: Problem, max_steps: Array) -> Search:
        """Set `trial`, and count the steps to it."""

    def step(
        self, search: Search, found: Point, preconditioner: Preconditioner, penalty: Penalty, noise: Array
    ) -> Search:
        """Learn what was `found` at the trial. Objectives closer than `noise` cannot be told apart."""
