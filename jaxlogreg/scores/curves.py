"""A fit's history: an entry at some of its steps, which a callback receives and at which a goal may be met."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlogreg.objective.params import Params
from jaxlogreg.scores.registry import higher_is_better
from jaxlogreg.scores.step_sets import StepSet

PASSES, SECONDS, OBJECTIVE = range(3)  # the first columns of a table of entries; `Columns` has the rest


class Entry(NamedTuple):
    """What a callback is given."""

    step: int
    objective: float
    scores: dict[str, float]  # on the held-out rows, if there are any
    params: Params
    setting: dict[str, Any] | None = None  # in a sweep, the point of the grid
    fold: int | None = None  # the index of its fold, resample or target, where there are several fits


class Columns(NamedTuple):
    """The columns of a table of entries that follow the objective: the held-out scores, and then the records."""

    scores: Sequence[str] = ()
    records: Mapping[str, tuple[int, ...]] = {}  # the shape of each, which has a column for each of its numbers

    @property
    def first_of_the_records(self) -> int:
        return OBJECTIVE + 1 + len(self.scores)

    @property
    def width(self) -> int:
        """The number of columns in the whole table."""
        return self.first_of_the_records + sum(map(math.prod, self.records.values()))

    def scores_in(self, table: np.ndarray) -> dict[str, np.ndarray]:
        """Return the held-out scores of some (..., columns) entries."""
        return {name: table[..., index] for index, name in enumerate(self.scores, OBJECTIVE + 1)}

    def records_in(self, table: np.ndarray) -> dict[str, np.ndarray]:
        """Return the records of some (..., columns) entries, each with its own shape after the leading axes."""
        records, first = {}, self.first_of_the_records
        for name, shape in self.records.items():
            end = first + math.prod(shape)
            records[name] = table[..., first:end].reshape(*table.shape[:-1], *shape)
            first = end
        return records


class Curves(NamedTuple):
    """Entries as users see them."""

    history: np.ndarray | None = None
    history_steps: np.ndarray | None = None
    validation_history: dict[str, np.ndarray] | None = None
    history_cost: dict[str, np.ndarray] | None = None
    records: dict[str, np.ndarray] | None = None

    @classmethod
    def of(cls, table: np.ndarray, steps: np.ndarray, columns: Columns) -> "Curves":
        """Return the curves in a (..., entries, columns) table, whose entries are at the (..., entries) `steps`."""

        def copied(named: dict[str, np.ndarray]) -> dict[str, np.ndarray] | None:
            return {name: np.array(values, float) for name, values in named.items()} or None

        return cls(
            history=np.array(table[..., OBJECTIVE], float),
            history_steps=steps,
            validation_history=copied(columns.scores_in(table)),
            history_cost=copied({"passes": table[..., PASSES], "seconds": table[..., SECONDS]}),
            records=copied(columns.records_in(table)),
        )

    @classmethod
    def of_one_fit(cls, table: np.ndarray, steps: StepSet, columns: Columns) -> "Curves":
        """Return the curves in one fit's (entries, columns) table."""
        table = without_filler(table)
        return cls.of(table, steps.at(np.arange(len(table))), columns)

    @classmethod
    def of_many_fits(cls, tables: np.ndarray, step_sets: Sequence[StepSet], columns: Columns) -> "Curves":
        """Return the curves of (settings, splits) of fits, with NaN after each one's end. A setting has a step set."""
        distinct = {each: each.at(np.arange(tables.shape[2])) for each in set(step_sets)}
        steps = np.array([distinct[each] for each in step_sets])[:, None]
        return cls.of(tables, np.where(_is_filler(tables), np.nan, steps), columns)

    def at(self, index: Any) -> "Curves":
        """Return the curves at an index of their leading axes."""

        def of_field(field: Any) -> Any:
            if isinstance(field, dict):
                return {name: values[index] for name, values in field.items()}
            return None if field is None else field[index]

        return Curves(*map(of_field, self))

    def of_member(self, index: Any) -> "Curves":
        """Return the curves of one of many fits, without the NaN that follows its last entry."""
        own = self.at(index)
        if own.history_steps is None:
            return own
        is_an_entry = ~np.isnan(own.history_steps)
        return own.at(is_an_entry)._replace(history_steps=own.history_steps[is_an_entry].astype(int))

    def named(self) -> dict[str, np.ndarray]:
        """Return the curves that a goal can name."""
        return ({} if self.history is None else {"objective": self.history}) | (self.validation_history or {})

    def steps_to(self, goal: Mapping[str, float]) -> np.ndarray:
        """Return the step of each fit's first entry that meets the goal, or infinity if none does."""
        assert self.history_steps is not None
        return np.where(meets(goal, self.named()), self.history_steps, np.inf).min(-1, initial=np.inf)


def curves_of(holder: Any) -> Curves:
    """Return the curves of a model or of many fits, which have them as attributes of the same names."""
    return Curves(*(getattr(holder, name) for name in Curves._fields))


def meets(goal: Mapping[str, float], values: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return where some scores, and the "objective", are as good as every part of the goal."""
    parts = [values[name] >= level if higher_is_better(name) else values[name] <= level for name, level in goal.items()]
    return np.all(parts, axis=0)


def asks_to_stop(returned: Any) -> bool:
    """Return whether a callback has returned True, of Python or of an array library. Loggers return other things."""
    return (returned.item() if getattr(returned, "shape", None) == () else returned) is True


class Label(NamedTuple):
    """Which fit of a sweep an `Entry` belongs to."""

    setting: dict[str, Any] | None = None
    fold: int | None = None


class History:
    """The histories of some fits, which are known by their indices. Each has an entry at each of the `steps`."""

    def __init__(
        self,
        steps: StepSet,
        columns: Columns,
        labels: Sequence[Label],
        goal: Mapping[str, float] | None = None,
        callback: Callable[[Entry], Any] | None = None,
    ) -> None:
        """There is a fit for each of the `labels`."""
        self.steps, self.columns = steps, columns
        self._labels, self._goal, self._callback = labels, goal, callback
        self._tables = np.empty((len(labels), 0, columns.width))  # grows as entries come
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
        return self.steps.includes(steps) & (self.steps.count_through(steps) > self._lengths[fits])

    def meets_goal(self, entries: np.ndarray) -> np.ndarray:
        """Return whether each of some (..., columns) entries meets every part of the goal. Without a goal none does."""
        if not self._goal:
            return np.zeros(entries.shape[:-1], bool)
        return meets(self._goal, {"objective": entries[..., OBJECTIVE]} | self.columns.scores_in(entries))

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
        self._write(fits, self.steps.count_through(steps) - 1, entries)
        return stops

    def call_back(self, fit: int, step: int, entry: np.ndarray, params: Params) -> bool:
        """Give an entry to any callback, and return whether the callback asks to stop."""
        if self._callback is None:
            return False
        objective = entry[OBJECTIVE].item()
        scores = {name: value.item() for name, value in self.columns.scores_in(entry).items()}
        setting, fold = self._labels[fit]
        own_copy = None if setting is None else dict(setting)
        return asks_to_stop(self._callback(Entry(step, objective, scores, params, own_copy, fold)))

    def costs_beyond_steps(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each fit's passes that were not steps, and its seconds, up to its last entry."""
        passes, seconds = np.zeros((2, len(self._lengths)))
        for fit in np.flatnonzero(self._lengths).tolist():
            entries = self.entries_of(fit)
            passes[fit] = entries[-1, PASSES] - self.steps.at(len(entries) - 1)
            seconds[fit] = entries[-1, SECONDS]
        return passes, seconds

    def _write(self, fits: np.ndarray, indices: np.ndarray, entries: np.ndarray) -> None:
        needed, room = indices.max(initial=-1) + 1, self._tables.shape[1]
        if needed > room:
            self._tables = filled_out(self._tables, max(needed, 2 * room))
        self._tables[fits, indices] = entries
        np.maximum.at(self._lengths, fits, indices + 1)


def tables_of(history: History | None, n_fits: int, columns: Columns) -> np.ndarray:
    """Return the history's `tables`, or tables with no entries if no history is kept."""
    return history.tables if history else np.empty((n_fits, 0, columns.width))


def filled_out(tables: np.ndarray, length: int) -> np.ndarray:
    """Return (..., entries, columns) tables with entries of NaN added, up to `length`."""
    if not (lacking := length - tables.shape[-2]):
        return tables
    return np.concatenate([tables, np.full((*tables.shape[:-2], lacking, tables.shape[-1]), np.nan)], axis=-2)


def without_filler(table: np.ndarray) -> np.ndarray:
    """Return one fit's table without the entries of NaN that follow its last."""
    return table[~_is_filler(table)]


def _is_filler(table: np.ndarray) -> np.ndarray:
    """The passes and the objective of a real entry may be NaN, but its seconds never are."""
    return np.isnan(table[..., SECONDS])
