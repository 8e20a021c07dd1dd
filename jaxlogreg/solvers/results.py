"""What the fits of a sweep have found, as arrays. Exact solvers and training runs both fill them in."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.scores.curves import OBJECTIVE, Curves, History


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
