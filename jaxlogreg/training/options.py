"""The keywords that a training run reads. `inputs/request.py` adds the rest, and checks them."""

from dataclasses import dataclass
from typing import Any

from jaxlogreg.arrays import is_traced
from jaxlogreg.solvers.options import Options

LOSSES = ("cross_entropy", "squared")


@dataclass(frozen=True)
class RunOptions(Options):
    loss: Any = "cross_entropy"
    batch_size: int | None = None
    seed: int = 0
    history: Any = False
    patience: int | None = None
    average: Any = None
    lazy: bool = False

    @property
    def first_order(self) -> bool:
        """Whether the fit is a training run, and not an exact solver's."""
        return not isinstance(self.solver, str)

    @property
    def every_step(self) -> bool:
        """Whether it is a training run that takes all its steps, however near the optimum it comes."""
        return self.first_order and not is_traced(self.tol) and bool(self.tol == 0)

    def minibatch(self, n_rows: int) -> int | None:
        """Return the rows in a batch, or None if each step sees them all."""
        return int(self.batch_size) if self.batch_size and self.batch_size < n_rows else None

    def epoch(self, n_rows: int) -> int:
        """Return the steps in an epoch, which leaves out its remainder of rows."""
        return n_rows // (self.minibatch(n_rows) or n_rows)

    def stride(self, n_rows: int) -> int | None:
        """Return the steps between evaluations on all the rows, or None if only the last step has one."""
        return int(self.history) or (None if self.every_step and not self.patience else self.epoch(n_rows))
