"""The keywords that a training run reads. `inputs/request.py` adds the rest, and checks them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxlogreg.arrays import is_traced
from jaxlogreg.scores.curves import Columns, History, Label
from jaxlogreg.scores.step_sets import ListedSteps, RegularSteps, StepSet
from jaxlogreg.solvers.options import Options

LOSSES = ("cross_entropy", "squared")


@dataclass(frozen=True)
class RunOptions(Options):
    loss: Any = "cross_entropy"
    batch_size: int | None = None
    seed: int = 0
    history: Any = False  # once it has been read: an interval, or a tuple of steps
    record: Any = None  # once it has been read: `Records`
    record_objective: bool = True
    patience: int | None = None
    average: Any = None
    lazy: bool = False
    goal: Any = None
    callback: Any = None

    @property
    def first_order(self) -> bool:
        """Whether the fit is a training run, and not an exact solver's."""
        return not isinstance(self.solver, str)

    @property
    def takes_every_step(self) -> bool:
        """Whether it is a training run that takes all its steps, however near the optimum it comes."""
        return self.first_order and not is_traced(self.tol) and bool(self.tol == 0)

    @property
    def may_stop_early(self) -> bool:
        """Whether anything but divergence could stop the run before its last step."""
        return bool(self.goal or self.callback or self.patience) or not self.takes_every_step

    def minibatch(self, n_rows: int) -> int | None:
        """Return the rows in a batch, or None if each step sees them all."""
        return int(self.batch_size) if self.batch_size and self.batch_size < n_rows else None

    def steps_in_an_epoch(self, n_rows: int) -> int:
        """Return the steps in an epoch, which leaves out its remainder of rows."""
        return n_rows // (self.minibatch(n_rows) or n_rows)

    def passes_in_a_step(self, n_rows: int) -> float:
        """Return the share of the rows that one step reads."""
        return (self.minibatch(n_rows) or n_rows) / n_rows

    @property
    def entry_steps(self) -> StepSet:
        """The steps at which the history has entries, if there is one."""
        return ListedSteps(self.history) if isinstance(self.history, tuple) else RegularSteps(int(self.history))

    def evaluation_steps(self, n_rows: int) -> StepSet | None:
        """Return the steps at which a run is evaluated, beside its last. None if there are no others."""
        if self.history:
            return self.entry_steps
        return None if self.takes_every_step and not self.patience else RegularSteps(self.steps_in_an_epoch(n_rows))

    def columns(self, score_names: Sequence[str]) -> Columns:
        """Return the columns of the history, given the names of the held-out scores."""
        return Columns(score_names, self.record.shapes if self.record else {})

    def new_history(self, score_names: Sequence[str], labels: Sequence[Label]) -> History | None:
        """Return an empty history for fits with these `labels`, or None if no history is kept."""
        if not self.history:
            return None
        return History(self.entry_steps, self.columns(score_names), labels, self.goal, self.callback)
