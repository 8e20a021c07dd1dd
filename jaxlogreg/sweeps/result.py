"""The result of a sweep."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import jax
import numpy as np

from jaxlogreg.inputs.encoding import Encoding
from jaxlogreg.interface.text import aligned, printable, unknown
from jaxlogreg.matrix.host import HostMatrix, work_of
from jaxlogreg.model.file import write_record
from jaxlogreg.model.model import Model
from jaxlogreg.model.predictor import Statistics
from jaxlogreg.objective.likelihoods import probabilities_of
from jaxlogreg.runtime.placement import Placement
from jaxlogreg.runtime.timing import Timing
from jaxlogreg.scores.curves import curves_of
from jaxlogreg.solvers.status import Status
from jaxlogreg.sweeps.axes import first_replicates, is_absent, is_value, labelled, over_replicates, spread_of_replicates
from jaxlogreg.sweeps.file import sweep_as_record
from jaxlogreg.sweeps.member_models import model_of_member, status_names

LEFT_OUT = "The scores are by approximate leave-one-out."
_MOST_MARKED_ROWS = 256  # see `row_fingerprints`

# A summary shows the most severe status among a setting's members. The two good statuses come first in that order.
_STATUSES_BY_SEVERITY = sorted(Status, key=lambda status: status not in (Status.CONVERGED, Status.STOPPED_EARLY))
_SEVERITY = np.argsort(_STATUSES_BY_SEVERITY)  # status -> its index in that list


@dataclass(frozen=True, eq=False, repr=False)
class SweepResult:
    """The fits of a sweep, their scores, and the best setting.

    There is one fit, or member, for each of S settings and F folds. Arrays have the leading axes (S, F). Without `cv`,
    F is 1. Each seed in the grid counts as a setting of its own.
    """

    settings: dict[str, np.ndarray]  # name -> (S,): the grid's Cartesian product, last key fastest
    coef: np.ndarray
    intercept: np.ndarray
    status: np.ndarray
    steps: np.ndarray
    objective: np.ndarray
    history: np.ndarray | None  # NaN after a member's last step
    scores: dict[str, np.ndarray]  # NaN for a member whose objective blew up
    select: str
    best_index: int | None  # None if every setting diverged, or only training rows could choose a penalty
    best_setting: dict[str, Any] | None
    best: Model | None  # the best setting, refitted to all the rows; None with refit=False
    classes: np.ndarray
    feature_names: list[str]
    validation_history: dict[str, np.ndarray] | None = None  # score -> its values at the steps of `history`
    best_step: np.ndarray | None = None  # under `patience`, the step whose parameters each member has
    _encoding: Encoding | None = None
    _statistics: tuple[Statistics, ...] = ()  # what a fold's members have in common: F for each draw of the folds
    _draws: Any = None  # (S,): the index of each setting's draw, since each seed may draw its own folds
    timing: Timing | None = None  # `.seconds` and `.compile_seconds` of the sweep; a file does not keep it
    history_cost: dict[str, np.ndarray] | None = None  # "passes" and "seconds" at the steps of `history`
    history_steps: np.ndarray | None = None  # the step of each entry of `history`, and like it NaN after the last
    records: dict[str, np.ndarray] | None = None  # the name of each function in `record` -> its values at those steps
    _steps_to_goal: np.ndarray | None = None  # if the sweep had a `goal`; infinite for a member that never met it
    _seconds: Any = None  # each member's share of the running time
    _held_by: np.ndarray | None = None  # `Folds.held_by` of the best setting's folds
    _shifts: np.ndarray | None = None  # (N,) or (K, N): under cv="loo", the shifts of the best setting's log odds
    _marks: np.ndarray | None = None  # see `row_fingerprints`

    def model(self, setting: int | Mapping[str, Any], fold: int = 0) -> Model:
        """Return the fit of one setting to one fold, as a `Model`.

        `setting` is the setting's index, or a dict of values that identify it, such as `best_setting`.
        """
        index = self._index(setting)
        n_folds = self.status.shape[1]
        if not (isinstance(fold, Integral) and -n_folds <= fold < n_folds):
            raise ValueError(f"fold must be from 0 to {n_folds - 1}, but is {fold!r}")
        return model_of_member(self, (index, fold), self._statistics_of(index, fold))

    def out_of_fold(self, X: Any, offset: Any = None) -> np.ndarray:
        """Return the best setting's (N, K) probabilities for the X that the sweep was given.

        Each row is predicted by the fit that left it out. A row that several folds held out has the mean of their
        predictions, and a row that no fold held out has NaN.
        """
        if self._held_by is None:
            raise ValueError("out_of_fold needs a cv that holds out whole rows: with trials, give each row's fold")
        if self.best_index is None:
            raise ValueError("out_of_fold needs a best setting, and none could be trusted: see status")
        matrix, offset, _ = self.model(self.best_index)._read(X, offset, "nan", "nan")
        n_rows = self._held_by.shape[1]
        if matrix.shape[0] != n_rows:
            raise ValueError(f"X has {matrix.shape[0]:,} rows, and the sweep was given {n_rows:,}: pass the same X")
        if _marks_differ(row_fingerprints(matrix, self._held_by), self._marks):
            raise ValueError("these are not the sweep's rows in their order, so the folds would leak: pass the same X")
        if self._shifts is not None:
            offset = self._shifts.T + (0 if offset is None else offset)
        totals = np.zeros((n_rows, len(self.classes)))
        counts = (self._held_by >= 0).sum(0)
        for fold in range(self.status.shape[1]):
            rows = np.nonzero(self._held_by == fold)[1]
            z = self.model(self.best_index, fold)._by_slices(matrix[rows], None if offset is None else offset[rows])
            np.add.at(totals, rows, probabilities_of(z))
        return totals / np.where(counts, counts, np.nan)[:, None]

    def steps_to(self, score: str, goal: float) -> np.ndarray:
        """Return the first recorded step at which each fit's curve reaches `goal`, or infinity if none does: (S, F).

        `score` is a name in `validation_history`, or "objective".
        """
        self._curve(score)  # which refuses a curve that the sweep lacks
        return curves_of(self).steps_to({score: goal})

    def _curve(self, score: str) -> np.ndarray:
        """Return the (S, F, entries) history of a score, or of the objective."""
        if self.history is None or self.history_steps is None:
            raise ValueError("the sweep has no curves: pass history=True, or history=k for every k-th step")
        curves = curves_of(self).named()
        if score not in curves:
            raise ValueError(unknown("curve", score, list(curves)) + " Held-out curves need validation or cv.")
        if score == "objective" and (np.isnan(self.history) & ~np.isnan(self.history_steps)).any():
            raise ValueError("the sweep has no curves of its objective: leave out record_objective=False")
        return curves[score]

    @property
    def _criteria(self) -> dict[str, np.ndarray]:
        """Each (S, F) array by which a setting can be selected."""
        # A run that has blown up has no scores, and keeps the parameters and the objective that it last had.
        has_blown_up = (self.status == Status.DIVERGED) & np.isnan(self.scores["log_loss"])
        of_the_fit = {"steps_to_goal": self._steps_to_goal, "objective": np.where(has_blown_up, np.nan, self.objective)}
        return {name: values for name, values in of_the_fit.items() if values is not None} | self.scores

    def table(self) -> dict[str, np.ndarray]:
        """Return a dict of columns with a row for each member, from which pandas or Polars can make a data frame."""
        n_settings, n_folds = self.status.shape
        columns = {name: as_column(values).repeat(n_folds) for name, values in self.settings.items()}
        columns["fold"] = np.tile(np.arange(n_folds), n_settings)
        columns["status"] = status_names(self.status.ravel())
        by_member = {"steps": self.steps, "best_step": self.best_step, **self._criteria, "seconds": self._seconds}
        by_member["objective"] = self.objective
        return columns | {name: values.ravel() for name, values in by_member.items() if values is not None}

    def summary(self, most_rows: int | None = None) -> str:
        """Return a table with a line for each setting, whose scores are averaged over the folds.

        Settings that differ only in their seed share a line, which shows the mean ± the standard deviation.
        """
        first = first_replicates(self.settings)  # for each setting, the first one that differs at most in its seed
        distinct = np.unique(first)
        n_seeds = int(np.bincount(first).max())
        shown = distinct[:most_rows]
        if self.best_index is not None and self.best_index not in shown:  # the best setting takes the last line
            shown = np.append(shown[:-1], self.best_index)

        lines = [self._heading(len(distinct), n_seeds), *aligned(self._summary_columns(shown, first, n_seeds))]
        n_hidden = len(distinct) - len(shown)
        if n_hidden > 0:
            lines.append(f"... and {n_hidden:,} more: see summary() or table()")
        return "\n".join([*lines, *self._statistics[0].notes])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, atomically, for `jaxlogreg.load`. A function in the grid is saved by name only."""
        write_record(path, "sweep", *sweep_as_record(self))

    def __repr__(self) -> str:
        return self.summary(most_rows=30)

    def _heading(self, n_settings: int, n_seeds: int) -> str:
        """Return the first line of the summary."""
        n_folds = self.status.shape[1]
        size = f"{n_settings:,} settings"
        if n_seeds > 1:
            size += f" x {n_seeds:,} seeds"
        if n_folds > 1:
            size += f" x {n_folds:,} folds"
        elif LEFT_OUT not in self._statistics[0].notes:
            size += ", not cross-validated"
        best = "none" if self.best_index is None else self._described(self.best_index)
        return printable(f"{size}; chosen by {self.select}: {best}")

    def _summary_columns(self, shown: np.ndarray, first: np.ndarray, n_seeds: int) -> dict[str, list[str]]:
        """Return the cells of the summary for the `shown` settings. `first` is the result of `first_replicates`."""
        columns = {"": ["*" if index == self.best_index else "" for index in shown]}
        columns |= {name: list(labelled(values)[shown]) for name, values in self.settings.items() if name != "seed"}
        for name, values in ({self.select: self._criteria[self.select]} | self.scores).items():
            by_setting, digits = self._over_folds(values), 1 if name == "steps_to_goal" else 5
            means = over_replicates(by_setting, first)[shown]
            columns[name] = [f"{mean:.{digits}f}" for mean in means]
            if n_seeds > 1:
                with np.errstate(invalid="ignore", over="ignore"):  # a run may never have met the goal
                    spreads = spread_of_replicates(by_setting, first)[shown]
                for line in np.flatnonzero(~np.isinf(means)):
                    columns[name][line] += f" ± {spreads[line]:.{digits}f}"
        worst = np.zeros(len(first), int)
        np.maximum.at(worst, first, _SEVERITY[self.status].max(1))
        columns["status"] = [_STATUSES_BY_SEVERITY[severity].name for severity in worst[first[shown]]]
        return columns

    def _statistics_of(self, index: int, fold: int) -> Statistics:
        """Return the statistics of one member's `Model`."""
        n_folds = self.status.shape[1]
        estimate = self._described(index)
        if n_folds > 1:
            estimate += f", fold {fold % n_folds}"
        of_fold = self._statistics[self._draws[index] * n_folds + fold % n_folds]
        return replace(of_fold, estimate=estimate, notes=())

    def _at_the_best(self, values: np.ndarray) -> float:
        """Return the mean of (S, F) values over the best setting's folds and seeds, or NaN if there is no best."""
        if self.best_index is None:
            return np.nan
        return float(over_replicates(self._over_folds(values), first_replicates(self.settings))[self.best_index])

    @property
    def _status_of_the_best(self) -> str:
        """The name of the most severe status among the best setting's fits, or among all if there is no best."""
        first = first_replicates(self.settings)
        statuses = self.status if self.best_index is None else self.status[first == self.best_index]
        return _STATUSES_BY_SEVERITY[_SEVERITY[statuses].max()].name

    @property
    def _has_folds(self) -> bool:
        """Whether the fits have held some rows out. One fold may have, as a single split has."""
        return self.status.shape[1] > 1 or (self._held_by is not None and LEFT_OUT not in self._statistics[0].notes)

    def _over_folds(self, scores: np.ndarray) -> np.ndarray:
        """Return the (S,) means of (S, F) scores, weighted by each fold's held-out weight.

        A fold in which no setting has a score is left out.
        """
        scored = ~np.isnan(scores).all(0)
        if not scored.any():
            return scores[:, 0]
        weights = np.array([fold.held_out_weight for fold in self._statistics])
        weights = weights.reshape(-1, len(scored))[self._draws]
        return np.average(scores[:, scored], axis=1, weights=weights[:, scored])

    def _described(self, index: int) -> str:
        """Return a setting in words, such as "l2 = 0.1, l1 = 1"."""
        return ", ".join(
            f"{name} = {labelled(values)[index]}"
            for name, values in self.settings.items()
            if not is_absent(values[index])
        )

    def _index(self, setting: Any) -> int:
        """Return the index of a setting that is given by an index or by a dict. The default seed is the first one."""
        count = len(self.status)
        if not isinstance(setting, Mapping):
            if not (isinstance(setting, Integral) and -count <= int(setting) < count):
                raise ValueError(f"setting must be a dict, or an index from 0 to {count - 1}, but is {setting!r}")
            return int(setting)
        chosen = np.ones(count, bool) if "seed" in setting else first_replicates(self.settings) == np.arange(count)
        for name, wanted in setting.items():
            if name not in self.settings:
                raise ValueError(unknown("axis", name, list(self.settings)))
            chosen &= [is_value(value, wanted) for value in self.settings[name]]
        # Settings may have different axes. One that has no axes but those named is preferred.
        exactly = chosen.copy()
        for name in self.settings.keys() - setting.keys() - {"seed"}:
            exactly &= list(map(is_absent, self.settings[name]))
        if exactly.any():
            return int(exactly.argmax())
        if chosen.sum() != 1:
            raise ValueError(f"{chosen.sum()} settings match {dict(setting)}: see result.settings")
        return int(chosen.argmax())


def row_fingerprints(X: HostMatrix, held_by: np.ndarray) -> np.ndarray | None:
    """Return a fixed projection of a few held-out rows, by which `out_of_fold` can recognise the same X.

    For an X on an accelerator, return None.
    """
    if isinstance(X, jax.Array):
        if Placement.choose(X, work_of(X)).accelerated:
            return None
        X = np.asarray(X)
    held_out = np.flatnonzero(held_by[0] >= 0)
    stride = len(held_out) // _MOST_MARKED_ROWS + 1
    marks = X[held_out[::stride]] @ np.cos(np.arange(X.shape[1]))
    return np.asarray(marks - np.median(marks))


def _marks_differ(marks: np.ndarray | None, known: np.ndarray | None) -> bool:
    """Return whether two results of `row_fingerprints` show that they come from different rows."""
    if marks is None or known is None:
        return False
    return not np.allclose(marks, known, rtol=0, atol=1e-4 * abs(known).max())


def as_column(values: np.ndarray) -> np.ndarray:
    """Return an axis of the grid as a column of a table. Values that are not scalars are replaced by their labels."""
    return values if values.ndim == 1 and values.dtype != object else labelled(values)
