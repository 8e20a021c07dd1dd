"""A fit's history: an entry every so many steps, which a callback receives and at which a goal may be met."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlogreg.objective.params import Params
from jaxlogreg.scores.registry import higher_is_better

PASSES, SECONDS, OBJECTIVE = range(3)  # the columns of a table of entries; the held-out scores follow


class Entry(NamedTuple):
    """What a callback is given."""

    step: int
    objective: float
    scores: dict[str, float]  # on the held-out rows, if there are any
    params: Params
    setting: dict[str, Any] | None = None  # in a sweep, the point of the grid
    fold: int | None = None  # the index of its fold, resample or target, where there are several fits


class Curves(NamedTuple):
    """Entries as users see them."""

    history: np.ndarray | None = None
    validation_history: dict[str, np.ndarray] | None = None
    history_cost: dict[str, np.ndarray] | None = None

    @classmethod
    def of(cls, table: np.ndarray, names: Sequence[str]) -> "Curves":
        """Return the columns of a table, whose entries lie along the axis before the last."""
        passes, seconds, objective, *scores = np.ascontiguousarray(np.moveaxis(table, -1, 0), float)
        return cls(objective, dict(zip(names, scores, strict=True)) or None, {"passes": passes, "seconds": seconds})


def meets(score: str, values: np.ndarray, goal: float) -> np.ndarray:
    """Return whether each value of a score, or of the "objective", is at the goal or better."""
    return values >= goal if score != "objective" and higher_is_better(score) else values <= goal


def asks_to_stop(returned: Any) -> bool:
    """Return whether a callback has returned True, of Python or of an array library. Loggers return other things."""
    return (returned.item() if getattr(returned, "shape", None) == () else returned) is True


class Label(NamedTuple):
    """Which fit of a sweep an `Entry` belongs to."""

    setting: dict[str, Any] | None = None
    fold: int | None = None


class History:
    """The histories of some fits, which are known by their indices. Each has an entry at every `every`-th step."""

    def __init__(
        self,
        every: int,
        names: Sequence[str],
        labels: Sequence[Label],
        goal: Mapping[str, float] | None = None,
        callback: Callable[[Entry], Any] | None = None,
    ) -> None:
        """`names` are those of the held-out scores, and there is a fit for each of the `labels`."""
        self.every, self.names = every, list(names)
        self._labels, self._goal, self._callback = labels, goal, callback
        self._tables = np.empty((len(labels), 0, OBJECTIVE + 1 + len(names)))  # grows as entries come
        self._lengths = np.zeros(len(labels), int)
        self.stopped_by_callback = np.zeros(len(labels), bool)

    @property
    def tables(self) -> np.ndarray:
        """All the entries, (fits, entries, columns), with NaN after each fit's last."""
        return self._tables[:, : self._lengths.max()]

    def entries_of(self, fit: int) -> np.ndarray:
        """Return one fit's entries, (entries, columns)."""
        return self._tables[fit, : self._lengths[fit]]

    def restore(self, fit: int, entries: np.ndarray) -> None:
        """Give a fit the entries that it had made before it was interrupted."""
        self._write(np.full(len(entries), fit), np.arange(len(entries)), entries)

    def is_due(self, fits: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return whether each fit should have an entry at its step, and has none yet. The arguments broadcast."""
        return (steps % self.every == 0) & (steps >= self._lengths[fits] * self.every)

    def meets_goal(self, entries: np.ndarray) -> np.ndarray:
        """Return whether each of some (..., columns) entries meets every part of the goal. Without a goal none does."""
        if not self._goal:
            return np.zeros(entries.shape[:-1], bool)
        columns = dict(zip(["objective", *self.names], np.moveaxis(entries[..., OBJECTIVE:], -1, 0), strict=True))
        return np.all([meets(name, columns[name], goal) for name, goal in self._goal.items()], axis=0)

    def record(
        self, fits: np.ndarray, steps: np.ndarray, entries: np.ndarray, params_at: Callable[[int], Params]
    ) -> np.ndarray:
        """Add entries, each for one of `fits` at one of `steps`. Return whether the callback stops that fit there.

        `params_at(i)` gives the parameters of the i-th entry, which only a callback needs. The entries are added after
        the callback has received them all, so a call that is interrupted here makes them again when it is resumed.
        """
        stops = np.zeros(len(entries), bool)
        if self._callback:
            for index, (fit, step) in enumerate(zip(fits.tolist(), steps.tolist(), strict=True)):
                stops[index] = self.call_back(fit, step, entries[index], params_at(index))
            self.stopped_by_callback[fits] = stops & ~self.meets_goal(entries)
        self._write(fits, steps // self.every, entries)
        return stops

    def call_back(self, fit: int, step: int, entry: np.ndarray, params: Params) -> bool:
        """Give an entry to any callback, and return whether the callback asks to stop."""
        if self._callback is None:
            return False
        objective, *values = entry[OBJECTIVE:].tolist()
        scores = dict(zip(self.names, values, strict=True))
        setting, fold = self._labels[fit]
        own_copy = None if setting is None else dict(setting)
        return asks_to_stop(self._callback(Entry(step, objective, scores, params, own_copy, fold)))

    def costs_beyond_steps(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each fit's passes that were not steps, and its seconds, up to its last entry."""
        passes, seconds = np.zeros((2, len(self._lengths)))
        for fit in np.flatnonzero(self._lengths).tolist():
            entries = self.entries_of(fit)
            passes[fit] = entries[-1, PASSES] - (len(entries) - 1) * self.every
            seconds[fit] = entries[-1, SECONDS]
        return passes, seconds

    def _write(self, fits: np.ndarray, indices: np.ndarray, entries: np.ndarray) -> None:
        needed, room = indices.max(initial=-1) + 1, self._tables.shape[1]
        if needed > room:
            self._tables = filled_out(self._tables, max(needed, 2 * room))
        self._tables[fits, indices] = entries
        np.maximum.at(self._lengths, fits, indices + 1)


def tables_of(history: History | None, n_fits: int, n_scores: int) -> np.ndarray:
    """Return the history's `tables`, or tables with no entries if no history is kept."""
    return history.tables if history else np.empty((n_fits, 0, OBJECTIVE + 1 + n_scores))


def filled_out(tables: np.ndarray, length: int) -> np.ndarray:
    """Return (..., entries, columns) tables with entries of NaN added, up to `length`."""
    if not (lacking := length - tables.shape[-2]):
        return tables
    return np.concatenate([tables, np.full((*tables.shape[:-2], lacking, tables.shape[-1]), np.nan)], axis=-2)


def without_filler(table: np.ndarray) -> np.ndarray:
    """Return one fit's table without the entries of NaN that follow its last."""
    return table[~np.isnan(table[:, PASSES])]
