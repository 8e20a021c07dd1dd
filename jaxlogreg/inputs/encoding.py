"""How a table's columns become the features of X."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

MISSING = "(missing)"  # the level that stands for a gap in a category


@dataclass(frozen=True)
class Column:
    name: str
    levels: tuple[str, ...] | None = None  # of a category, as text: the reference level, then one for each feature

    @property
    def feature_names(self) -> list[str]:
        return [self.name] if self.levels is None else [f"{self.name}[{level}]" for level in self.levels[1:]]


class Variable(NamedTuple):
    """How a formula reads a column: as a "number", "binary" (0 and 1), "truth", "category", "text" or "as given"."""

    kind: str
    levels: Sequence[Any] = ()  # of a category, in order
    ordered: bool = False


@dataclass(frozen=True)
class Formula:
    """A formula, and all that it learned from the training rows. See `inputs.formula`."""

    text: str
    columns: list[str]  # of the training frame, for which `.` stands
    variables: dict[str, list[Any] | None]  # the columns that its terms read -> their levels, if they are categories
    intercept: bool
    terms: list[int]  # that each feature is from
    transforms: dict[str, Any]  # knots, means and the like
    categories: dict[str, list[Any]]  # of each categorical factor
    context: dict[str, Any]  # the caller's own names that it uses
    kinds: dict[str, Variable]
    of_all_rows: Sequence[str]  # the factors in which a row's value depends on the others, which are refused
    trials: str | None  # the column that `trials` named


@dataclass(frozen=True)
class Encoding:
    n_features: int
    columns: tuple[Column, ...] | None = None  # None for an array, whose columns have no names
    formula: Formula | None = None  # which makes those columns from a frame
    fills: dict[str, float | None] = field(default_factory=dict)  # a column whose gaps are modelled -> any mean
    by_position: bool = False  # it is of an array, whose columns have been named for the sake of their gaps
    offset: str | None = None  # the column that was named as the offset

    @classmethod
    def of(cls, columns: list[Column], **more: Any) -> "Encoding":
        n_features = sum(1 if column.levels is None else len(column.levels) - 1 for column in columns)
        return cls(n_features, tuple(columns), **more)

    @property
    def inputs(self) -> tuple[Column, ...] | None:
        """The columns that a frame must have."""
        made = set(map(indicator_of, self.fills))
        if self.formula is None:
            return self.columns and tuple(column for column in self.columns if column.name not in made)
        kinds = ((name, self.formula.kinds[name]) for name in self.formula.variables if name not in made)
        return tuple(
            Column(name, tuple(map(level_name, levels)) if levels or kind == "text" else None)
            for name, (kind, levels, _) in kinds
        )

    @property
    def column_of_each_feature(self) -> np.ndarray:
        if self.formula:
            return np.array(self.formula.terms, int)
        if self.columns is None:
            return np.arange(self.n_features)
        return np.arange(len(self.columns)).repeat([len(column.feature_names) for column in self.columns])

    @property
    def feature_names(self) -> list[str]:
        if self.columns is None:
            return [f"x{index}" for index in range(self.n_features)]
        return [name for column in self.columns for name in column.feature_names]


def indicator_of(name: str) -> str:
    """Return the name of the 0/1 column that marks the gaps in a column of numbers."""
    return f"{name}[missing]"


def level_name(level: Any) -> str:
    """Levels are matched as text, so that 2, 2.0 and "2" are one level however a file was read.

    So are the two ways that Unicode has of writing an accent.
    """
    return unicodedata.normalize("NFC", str(int(level) if isinstance(level, float) and level.is_integer() else level))


def spelling_of(level: Any) -> str:
    """Return what a level has in common with those that differ from it only in case or spacing."""
    return "".join(unicodedata.normalize("NFKC", level_name(level)).casefold().split()).rstrip(".\0")
