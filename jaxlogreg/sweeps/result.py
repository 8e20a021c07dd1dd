"""What a sweep returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxlogreg.model.model import Model
from jaxlogreg.solvers.status import Status
from jaxlogreg.text import aligned


@dataclass(frozen=True, eq=False, repr=False)
class SweepResult:
    """Arrays have the leading axes (S, F): settings, and folds. F is 1 without `cv`."""

    settings: dict[str, np.ndarray]  # name -> (S,): the grid's Cartesian product, last key fastest
    coef: np.ndarray
    intercept: np.ndarray
    status: np.ndarray
    steps: np.ndarray
    objective: np.ndarray
    history: np.ndarray | None  # NaN after a member's last step
    scores: dict[str, np.ndarray]  # NaN for a member that diverged
    select: str
    best_index: int | None  # None if every setting diverged
    best_setting: dict[str, Any] | None
    best: Model | None  # refitted on all the rows; None with refit=False
    classes: np.ndarray
    feature_names: list[str]

    def table(self) -> dict[str, np.ndarray]:
        """Columns for pandas or Polars, with a row for each member."""
        n_settings, n_folds = self.status.shape
        return (
            {name: _flat(values).repeat(n_folds) for name, values in self.settings.items()}
            | {"fold": np.tile(np.arange(n_folds), n_settings)}
            | {"status": np.array([status.name for status in Status])[self.status.ravel()]}
            | {
                name: values.ravel()
                for name, values in {"steps": self.steps, "objective": self.objective, **self.scores}.items()
            }
        )

    def summary(self, most_rows: int | None = None) -> str:
        """A line for each setting, with the scores averaged over folds."""
        shown = np.arange(len(self.status))[:most_rows]
        columns = {"": ["*" * int(index == self.best_index) for index in shown]}
        columns |= {
            name: [describe_value(value) for value in _flat(values)[shown]] for name, values in self.settings.items()
        }
        columns |= {name: [f"{mean:.5f}" for mean in fold_means(values)[shown]] for name, values in self.scores.items()}
        columns["status"] = [Status(worst).name for worst in self.status.max(1)[shown]]
        best = (
            "none"
            if self.best_setting is None
            else ", ".join(f"{name} = {describe_value(value)}" for name, value in self.best_setting.items())
        )
        n_settings, n_folds = self.status.shape
        folds = f" x {n_folds:,} folds" if n_folds > 1 else ", not cross-validated"
        lines = [
            f"{n_settings:,} settings{folds}; chosen by {self.select}: {best}",
            *aligned(columns),
        ]
        hidden = len(self.status) - len(shown)
        return "\n".join(lines + [f"... and {hidden:,} more: see summary() or table()"] * (hidden > 0))

    def __repr__(self) -> str:
        return self.summary(most_rows=30)


def fold_means(scores: np.ndarray) -> np.ndarray:
    """(S, F) -> (S,), over the folds in which any setting has a score."""
    scored = ~np.isnan(scores).all(0)
    return scores[:, scored].mean(1) if scored.any() else scores[:, 0]


def _flat(values: np.ndarray) -> np.ndarray:
    return (
        values if values.ndim == 1 and values.dtype != object else np.array([describe_value(value) for value in values])
    )


def describe_value(value: Any) -> str:
    if callable(value):
        return str(getattr(value, "__qualname__", value)).partition(".")[0]
    return f"{value:.4g}" if isinstance(value, float) else " ".join(str(value).split())
