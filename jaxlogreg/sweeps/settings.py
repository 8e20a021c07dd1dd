"""What goes into a batch, and what comes out. A member is one setting on one split of the rows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.checkpoints.identity import run_key
from jaxlogreg.inputs.request import Request
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.scores.curves import OBJECTIVE, Curves, Entry, History

_TIGHT = 1e-6  # a tolerance; where a fit stops within it, its start moves a log loss by about a millionth
_AMPLE_STEPS = 100  # in which most fits converge from any start


class Setting(NamedTuple):
    penalty: Penalty
    options: Request
    point: dict[str, Any] | None = None  # of the grid,
    place: int = 0  # and its place there
    key: str = ""  # by which any checkpoint knows it

    def run_key(self, split: int) -> str:
        return run_key(self.key, int(split))

    @property
    def depends_on_its_start(self) -> bool:
        """Whether an exact fit has a history, or may stop well short of the optimum. Its start then matters."""
        options = self.options
        loose = options.tol is not None and options.tol > _TIGHT
        return bool(options.history or loose or options.most_steps < _AMPLE_STEPS)

    @property
    def strengths(self) -> tuple[float, float]:
        """The means of l1, or of what stands in its place, and of l2."""
        return float(np.mean(self.penalty.strength)), float(np.mean(self.penalty.l2))

    def history(self, names: Sequence[str], split: int) -> History | None:
        """Return an empty history for its member on a split, if the setting keeps one."""
        options = self.options
        callback = options.callback and functools.partial(_call_back, options.callback, self.point or {}, int(split))
        return History(int(options.history), names, options.goal, callback) if options.history else None


def _call_back(callback: Callable[[Entry], Any], point: dict[str, Any], split: int, entry: Entry) -> Any:
    return callback(entry._replace(setting=dict(point), fold=split))


def walking_order(settings: Sequence[Setting]) -> np.ndarray:
    """Return an order from the strongest L1 penalty to the weakest for one L2 penalty, and back again for the next."""
    l1, l2 = np.array([setting.strengths for setting in settings]).T
    rank = np.unique(-l2, return_inverse=True)[1]
    return np.lexsort((np.where(rank % 2, l1, -l1), rank))


class Results(NamedTuple):
    """What the members found. Each field has the leading axes (settings, splits)."""

    theta: Array
    history: Array  # (entries, columns), as a `History` has them, and then NaN
    lacking: Array  # (classes,): those that the rows lack, where that leaves no optimum
    status: Array
    steps: Array
    best_step: Array
    objective: Array
    weight: Array  # of the rows in the objective
    collinear: Array
    blown_up: Array  # its objective left the range of floats, or all but
    log_evidence: Array
    seconds: Array

    @classmethod
    def joined(cls, parts: Sequence["Results"], axis: int) -> "Results":
        """Return the parts as one. Histories are filled out with NaN to the longest."""
        if len(parts) == 1:
            return parts[0]
        longest = max(part.history.shape[2] for part in parts)
        parts = [part._replace(history=_filled_out(part.history, longest)) for part in parts]
        return cls(*(np.concatenate(field, axis) for field in zip(*parts, strict=True)))

    @classmethod
    def in_order(cls, parts: Sequence["Results"], places: Sequence[Sequence[int]]) -> "Results":
        """Return the parts as one, whose settings belong at the given `places`."""
        order, results = np.argsort(np.concatenate(places)), cls.joined(parts, axis=0)
        return results if (np.diff(order) > 0).all() else cls(*(field[order] for field in results))

    def curves(self, names: Sequence[str]) -> Curves:
        return Curves.of(self.history, names) if self.history.shape[-2] else Curves()


def stacked_histories(histories: Sequence[History | None], n_scores: int) -> np.ndarray:
    """Return the entries of some members as one array, (M, entries, columns)."""
    tables = [history.table if history else np.empty((0, OBJECTIVE + 1 + n_scores)) for history in histories]
    longest = max(map(len, tables))
    return np.stack([_filled_out(table, longest) for table in tables])


def _filled_out(entries: np.ndarray, length: int) -> np.ndarray:
    if not (lacking := length - entries.shape[-2]):
        return entries
    return np.concatenate([entries, np.full((*entries.shape[:-2], lacking, entries.shape[-1]), np.nan)], axis=-2)
