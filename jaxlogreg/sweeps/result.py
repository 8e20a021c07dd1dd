"""What a sweep returns."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import jax
import numpy as np

from jaxlogreg.inputs.encoding import Encoding
from jaxlogreg.interface.text import aligned, printable, unknown
from jaxlogreg.interface.warning import warn
from jaxlogreg.matrix.host import HostMatrix, work_of
from jaxlogreg.model.file import from_record, read_record
from jaxlogreg.model.model import Model
from jaxlogreg.model.predictor import Statistics
from jaxlogreg.objective.likelihoods import probabilities_of
from jaxlogreg.runtime.placement import Placement
from jaxlogreg.runtime.timing import Timing
from jaxlogreg.scores.curves import meets
from jaxlogreg.solvers.status import UNUSABLE, Status
from jaxlogreg.sweeps.axes import first_replicates, is_absent, is_value, labelled, over_replicates, spread_of_replicates
from jaxlogreg.sweeps.file import read_sweep, write_sweep

LEFT_OUT = "The scores are by approximate leave-one-out."
_MARKS = 256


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
    scores: dict[str, np.ndarray]  # NaN for a member whose objective blew up
    select: str
    best_index: int | None  # None if every setting diverged, or only training rows could choose a penalty
    best_setting: dict[str, Any] | None
    best: Model | None  # refitted on all the rows; None with refit=False
    classes: np.ndarray
    feature_names: list[str]
    validation_history: dict[str, np.ndarray] | None = None  # score -> its values, beside `history`
    best_step: np.ndarray | None = None  # under `patience`, the step whose parameters each member has
    _encoding: Encoding | None = None
    _statistics: tuple[Statistics, ...] = ()  # what each fold's members have in common
    timing: Timing | None = None  # `.seconds` and `.compile_seconds` of the sweep; a file does not keep it
    history_cost: dict[str, np.ndarray] | None = None  # "passes" and "seconds", beside `history`
    _history_every: Any = None  # (S,): the steps between each setting's entries
    _seconds: Any = None  # each member's share of the running time
    _held_by: np.ndarray | None = None  # as `Folds.held_by`, for the best setting
    _shifts: np.ndarray | None = None  # under "loo", of the best setting's log odds: (N,) or (K, N)
    _marks: np.ndarray | None = None  # see `marks_of`

    def model(self, setting: int | Mapping[str, Any], fold: int = 0) -> Model:
        """One member. `setting` is its index, or values that name it, such as `best_setting`."""
        index, n_folds = self._index(setting), self.status.shape[1]
        if not (isinstance(fold, Integral) and -n_folds <= fold < n_folds):
            raise ValueError(f"fold must be from 0 to {n_folds - 1}, but is {fold!r}")
        assert self._encoding is not None
        at, shared = (index, fold), self._statistics[fold]
        status, steps, coef = Status(self.status[at]), int(self.steps[at]), self.coef[at].copy()
        if status in (*UNUSABLE, Status.SEPARATED, Status.STALLED):
            warn(f"This fit ended as {status.name}, so its coefficients cannot be trusted.")

        def curve(values: np.ndarray) -> np.ndarray:
            assert self.history is not None
            return values[at][~np.isnan(self.history[at])]

        def curves(named: dict[str, np.ndarray] | None) -> dict[str, np.ndarray] | None:
            return named and {name: curve(values) for name, values in named.items()}

        sets = len(self.classes) - 1
        estimate = self._described(index) + f", fold {fold % n_folds}" * (n_folds > 1)
        n_parameters = min(int(np.count_nonzero(coef)), sets * coef.shape[-1]) + sets * shared.intercept
        return Model(
            coef,
            self.intercept[at].copy(),
            self.classes,
            status,
            steps,
            float(self.objective[at]),
            None if self.history is None else curve(self.history),
            replace(
                shared,
                estimate=estimate,
                n_parameters=n_parameters,
                notes=(),
                history_every=int(self._history_every[index]),
            ),
            self._encoding,
            "it is one fit of a sweep; only the refit has one, given covariance=",
            curves(self.validation_history),
            None if self.best_step is None else int(self.best_step[at]),
            history_cost=curves(self.history_cost),
        )

    def out_of_fold(self, X: Any, offset: Any = None) -> np.ndarray:
        """Return the best setting's (N, K) probabilities for the sweep's X, each row's from the fit that left it out.

        A row that several folds held out has their mean, and one that none did has NaN.
        """
        if self._held_by is None:
            raise ValueError("out_of_fold needs a cv that holds out whole rows: with trials, give each row's fold")
        if self.best_index is None:
            raise ValueError("out_of_fold needs a best setting, and none could be trusted: see status")
        matrix, offset, _ = self.model(self.best_index)._read(X, offset, "nan", "nan")
        if matrix.shape[0] != (n_rows := self._held_by.shape[1]):
            raise ValueError(f"X has {matrix.shape[0]:,} rows, and the sweep was given {n_rows:,}: pass the same X")
        known, marks = self._marks, marks_of(matrix, self._held_by)
        if not (known is None or marks is None or np.allclose(marks, known, 0, 1e-4 * abs(known).max())):
            raise ValueError("these are not the sweep's rows in their order, so the folds would leak: pass the same X")
        if self._shifts is not None:
            offset = self._shifts.T + (0 if offset is None else offset)
        totals, counts = np.zeros((n_rows, len(self.classes))), (self._held_by >= 0).sum(0)
        for fold in range(self.status.shape[1]):
            rows = np.nonzero(self._held_by == fold)[1]
            z = self.model(self.best_index, fold)._by_slices(matrix[rows], None if offset is None else offset[rows])
            np.add.at(totals, rows, probabilities_of(z))
        return totals / np.where(counts, counts, np.nan)[:, None]

    def steps_to(self, score: str, goal: float) -> np.ndarray:
        """Return (S, F): the first kept step at which a curve is at the `goal` or better, or infinity if none is.

        `score` is a name in `validation_history`, or "objective".
        """
        reached = meets(score, self._curve(score), goal)
        return np.where(reached.any(-1), self._history_every[:, None] * reached.argmax(-1), np.inf)

    def _curve(self, score: str) -> np.ndarray:
        if self.history is None:
            raise ValueError("the sweep has no curves: pass history=True, or history=k for every k-th step")
        if score not in (curves := {"objective": self.history} | (self.validation_history or {})):
            raise ValueError(unknown("curve", score, list(curves)) + " Held-out curves need validation or cv.")
        return curves[score]

    def table(self) -> dict[str, np.ndarray]:
        """Columns for pandas or Polars, with a row for each member."""
        n_settings, n_folds = self.status.shape
        by_member = {"steps": self.steps, "best_step": self.best_step, "objective": self.objective, **self.scores}
        by_member["seconds"] = self._seconds
        return (
            {name: _flat(values).repeat(n_folds) for name, values in self.settings.items()}
            | {"fold": np.tile(np.arange(n_folds), n_settings)}
            | {"status": np.array([status.name for status in Status])[self.status.ravel()]}
            | {name: values.ravel() for name, values in by_member.items() if values is not None}
        )

    def summary(self, most_rows: int | None = None) -> str:
        """A line for each setting, with the scores averaged over folds. Over seeds they are a mean ± a deviation."""
        first = first_replicates(self.settings)
        distinct, n_seeds = np.unique(first), np.bincount(first).max()
        shown = distinct[:most_rows]
        if self.best_index is not None and self.best_index not in shown:  # the winner takes the last line
            shown = np.append(shown[:-1], self.best_index)
        columns = {"": ["*" * int(index == self.best_index) for index in shown]}
        columns |= {name: list(labelled(values)[shown]) for name, values in self.settings.items() if name != "seed"}
        for name, values in self.scores.items():
            means, spreads = (
                of(self._over_folds(values), first)[shown] for of in (over_replicates, spread_of_replicates)
            )
            columns[name] = [
                f"{mean:.5f}" + f" ± {sd:.5f}" * int(n_seeds > 1) for mean, sd in zip(means, spreads, strict=True)
            ]
        worst = np.zeros(len(first), int)
        np.maximum.at(worst, first, _GRAVITY[self.status].max(1))
        columns["status"] = [_BY_GRAVITY[each].name for each in worst[first[shown]]]

        n_folds, hidden, notes = self.status.shape[1], len(distinct) - len(shown), self._statistics[0].notes
        seeds = f" x {n_seeds:,} seeds" if n_seeds > 1 else ""
        folds = f" x {n_folds:,} folds" if n_folds > 1 else ", not cross-validated" * (LEFT_OUT not in notes)
        best = "none" if self.best_index is None else self._described(self.best_index)
        lines = [
            printable(f"{len(distinct):,} settings{seeds}{folds}; chosen by {self.select}: {best}"),
            *aligned(columns),
        ]
        return "\n".join(lines + [f"... and {hidden:,} more: see summary() or table()"] * (hidden > 0) + list(notes))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, atomically, for `jaxlogreg.load`. Of a function in the grid it keeps the name."""
        write_sweep(self, path)

    def __repr__(self) -> str:
        return self.summary(most_rows=30)

    def _over_folds(self, scores: np.ndarray) -> np.ndarray:
        """Return the (S,) means of (S, F) scores, by the weight held out, over the folds in which any has a score."""
        scored, weights = ~np.isnan(scores).all(0), np.array([fold.held_out_weight for fold in self._statistics])
        return np.average(scores[:, scored], 1, weights[scored]) if scored.any() else scores[:, 0]

    def _described(self, index: int) -> str:
        return ", ".join(
            f"{name} = {labelled(values)[index]}"
            for name, values in self.settings.items()
            if not is_absent(values[index])
        )

    def _index(self, setting: Any) -> int:
        """Seeds that are not named stand at the first."""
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
        exactly = chosen.copy()  # of points with keys of their own, that which has no others
        for name in self.settings.keys() - setting.keys() - {"seed"}:
            exactly &= list(map(is_absent, self.settings[name]))
        if exactly.any():
            return int(exactly.argmax())
        if chosen.sum() != 1:
            raise ValueError(f"{chosen.sum()} settings match {dict(setting)}: see result.settings")
        return int(chosen.argmax())


def marks_of(X: HostMatrix, held_by: np.ndarray) -> np.ndarray | None:
    """Return a number for each of a few held-out rows, by which to know them again. None for an X on an accelerator."""
    if isinstance(X, jax.Array) and Placement.choose(X, work_of(X)).accelerated:
        return None
    held = np.flatnonzero(held_by[0] >= 0)
    rows = (np.asarray(X) if isinstance(X, jax.Array) else X)[held[:: len(held) // _MARKS + 1]]
    marks = rows @ np.cos(np.arange(X.shape[1]))
    return np.asarray(marks - np.median(marks))


def load(path: str | os.PathLike[str], *, trusted: bool = False) -> Any:
    """Return the `Model` or the `SweepResult` that was saved.

    A cut, damaged, foreign or newer file raises `ValueError`.
    A formula is code, so a file that holds one opens only if it is `trusted`.
    """
    kind, arrays, fields = read_record(path, "model", "sweep")
    return (
        from_record(Model, arrays, fields, trusted)
        if kind == "model"
        else SweepResult(**read_sweep(arrays, fields, trusted))
    )


_BY_GRAVITY = sorted(Status, key=lambda status: status not in (Status.CONVERGED, Status.STOPPED_EARLY))
_GRAVITY = np.argsort(_BY_GRAVITY)


def _flat(values: np.ndarray) -> np.ndarray:
    return values if values.ndim == 1 and values.dtype != object else labelled(values)
