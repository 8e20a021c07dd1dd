"""The keywords that an exact solver reads. `inputs/request.py` adds the rest, and checks them."""

from dataclasses import dataclass
from typing import Any

NAMED_SOLVERS = ("auto", "newton", "lbfgs")
_DEFAULT_MAX_STEPS = 1000


@dataclass(frozen=True)
class Options:
    solver: Any = "auto"
    reduction: str = "sum"
    label_smoothing: Any = 0.0
    tol: Any = None
    max_steps: int | None = None
    firth: bool = False

    @property
    def most_steps(self) -> int:
        return _DEFAULT_MAX_STEPS if self.max_steps is None else self.max_steps
