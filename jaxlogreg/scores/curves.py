"""A fit's history: an entry every so many steps, which a callback hears and a goal may end."""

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
    fold: int | None = None  # in a batch, the fold, the resample or the target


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


class History:
    """The entries of one fit. It holds only those that there have been."""

    def __init__(
        self,
        every: int,
        names: Sequence[str],
        goal: Mapping[str, float] | None = None,
        callback: Callable[[Entry], Any] | None = None,
    ) -> None:
        self.every, self.names, self.goal, self.callback = every, list(names), goal, callback
        self._parts, self._length = [np.empty((0, OBJECTIVE + 1 + len(names)))], 0
        self.called_off = False  # the callback has ended the fit

    @property
    def table(self) -> np.ndarray:
        """(entries, columns)"""
        self._parts = [np.concatenate(self._parts)]
        return self._parts[0]

    def is_due(self, steps: np.ndarray) -> np.ndarray:
        """Return whether each step should have an entry, and has none yet."""
        return (steps % self.every == 0) & (steps >= self._length * self.every)

    def append(self, entries: np.ndarray) -> None:
        self._parts.append(entries)
        self._length += len(entries)

    def record(self, entries: np.ndarray, params_at: Callable[[int], Params]) -> int | None:
        """Add the entries that are next due, up to any that ends the fit. Return the index of that one."""
        reached = np.zeros(len(entries), bool)
        if self.goal:
            columns = dict(zip(["objective", *self.names], entries[:, OBJECTIVE:].T, strict=True))
            reached = np.all([meets(name, columns[name], goal) for name, goal in self.goal.items()], axis=0)
        if self.callback is None:
            end = int(reached.argmax()) if reached.any() else None
            self.append(entries if end is None else entries[: end + 1])
            return end
        for index, entry in enumerate(entries):
            # The entry is added only once it has been heard, so that a run which is interrupted here repeats it.
            stop = self.call_back(self._length * self.every, entry, params_at(index))
            self.append(entries[index : index + 1])
            if stop or reached[index]:
                self.called_off = not reached[index]
                return index
        return None

    def call_back(self, step: int, entry: np.ndarray, params: Params) -> bool:
        """Give an entry to any callback, and return whether that asks to stop."""
        objective, *values = entry[OBJECTIVE:].tolist()
        scores = dict(zip(self.names, values, strict=True))
        return self.callback is not None and asks_to_stop(self.callback(Entry(step, objective, scores, params)))

    def cost_beyond_steps(self) -> tuple[float, float]:
        """Return the passes that were not steps, and the seconds, up to the last entry."""
        if not self._length:
            return 0.0, 0.0
        last = self.table[-1]
        return last[PASSES] - (self._length - 1) * self.every, last[SECONDS]
