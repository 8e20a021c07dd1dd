"""The keywords that an exact solver reads. `inputs/request.py` adds the other keywords, and checks them all."""

from dataclasses import dataclass
from typing import Any

NAMED_SOLVERS = ("auto", "newton", "lbfgs")
_DEFAULT_MAX_STEPS = 1000


@dataclass(frozen=True)
class Options:
    """The solver's keywords, with the meanings that they have in `fit`."""

    solver: Any = "auto"
    reduction: str = "sum"
    label_smoothing: Any = 0.0
    tol: Any = None
    max_steps: int | None = None
    firth: bool = False

    @property
    def most_steps(self) -> int:
        """`max_steps`, or its default."""
        return _DEFAULT_MAX_STEPS if self.max_steps is None else self.max_steps
