"""Columns of text, read as numbers or as levels. What could be read two ways is refused."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_MISSING = ["", "na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "null", r"\n", "?", ".", "-", "--", "–", "—"]
_MISSING_NUMBER = ["none", "missing", "nil", "unknown"]  # among words these may be real levels
_DRESSING = r"[\s\x{a0}\x{202f}'%$€£¥(),.]|^(USD|EUR|GBP)|(USD|EUR|GBP)$"


def _number(mark: str) -> str:
    return rf"^[+-]?(\d+[{mark}]?\d*|[{mark}]\d+)([eE][+-]?\d+)?$|^[+-]?(?i:inf|infinity)$"


def _grouped(mark: str) -> str:
    """A whole number whose thousands are set off by `mark`."""
    return rf"^[+-]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+"


def trimmed(column: Any) -> Any:
    return pc.utf8_trim(column, ' \t"\xa0')


@dataclass
class CellReader:
    separator: str
    decimal: str | None
    where: Callable[[int], str]
    _marks: dict[str, str] = field(default_factory=dict)  # decimal mark -> a cell that can only be read with it
    _unsure: dict[str, Callable[[], str]] = field(default_factory=dict)  # mark -> a cell where it may group thousands

    def read(self, name: str, column: Any, levels: Collection[str] | None = None) -> Any:
        """Numbers, or else text, with nulls for what is missing. A column that has `levels` may mix the two."""
        if (
            levels is None
            and self.decimal != ","
            and (self.separator != ";" or self.decimal)
            and (plain := _plain_numbers(column))
        ):
            if pa.types.is_floating(plain.type):
                self._marks.setdefault(".", name)
            return plain
        text = trimmed(column)
        text = _without(text, _MISSING, keep=levels or ())
        numeric = pc.replace_substring(_without(text, _MISSING_NUMBER), "−", "-")
        if self.decimal:
            other = "." if self.decimal == "," else ","
            grouped = pc.match_substring_regex(numeric, rf"{_grouped(other)}([{self.decimal}]\d*)?$")
            numeric = pc.if_else(grouped, pc.replace_substring(numeric, other, ""), numeric)
        is_number = pc.match_substring_regex(numeric, _number(self.decimal or ".,"))
        numbers, words = pc.sum(is_number, min_count=0).as_py(), pc.sum(pc.invert(is_number), min_count=0).as_py()
        if levels is not None:
            as_given = levels and pc.all(pc.is_in(text.drop_null(), pa.array(list(levels)))).as_py()
            if (
                words
                or as_given
                or numeric.null_count > text.null_count
                or pc.any(pc.match_substring_regex(text, r"^0\d|^\d{16}")).as_py()
            ):
                return text
        elif words:
            self._refuse_if_meant_as_numbers(name, numeric, is_number, numbers, words)
            return text
        if not numbers:
            return text
        self._note_marks(name, numeric)
        return _plain_numbers(pc.utf8_ltrim(pc.replace_substring(numeric, ",", "."), "+"))

    def check_decimal_mark(self) -> None:
        """Once every column is read."""
        if len(self._marks) > 1:
            raise ValueError(
                f"column {self._marks['.']!r} has decimal points and "
                f"{self._marks[',']!r} has decimal commas: give --decimal"
            )
        for mark, cell in self._unsure.items():
            if mark not in self._marks and (mark == "," or self.separator == ";" or self._marks):
                raise ValueError(
                    f"{cell()} may be a decimal or a whole number in thousands: give --decimal . or --decimal ,"
                )

    def _note_marks(self, name: str, numeric: Any) -> None:
        for mark in "" if self.decimal else ".,":
            marked, may_group = (
                pc.match_substring(numeric, mark),
                pc.match_substring_regex(numeric, _grouped(mark) + "$"),
            )
            if pc.any(pc.and_not(marked, may_group)).as_py():
                self._marks.setdefault(mark, name)
            elif pc.any(may_group).as_py():
                self._unsure.setdefault(mark, lambda flags=may_group: self._cell(name, numeric, flags))  # type: ignore[misc]

    def _refuse_if_meant_as_numbers(self, name: str, text: Any, is_number: Any, numbers: int, words: int) -> None:
        bare = pc.match_substring_regex(pc.replace_substring_regex(text, _DRESSING, ""), r"^[+-]?\d+$")
        if pc.all(bare).as_py():
            advice = "is not a plain number: remove units and spaces, or give --decimal if it groups thousands"
            raise ValueError(
                f"{self._cell(name, text, pc.invert(is_number))} {advice}; if it is a category, give --categorical"
            )
        if numbers:
            odd, kinds = (
                (pc.invert(is_number), "text among numbers") if numbers >= words else (is_number, "a number among text")
            )
            raise ValueError(
                f"{self._cell(name, text, odd)} is {kinds}: correct it, or name the column in --categorical"
            )

    def _cell(self, name: str, column: Any, flags: Any) -> str:
        row = pc.index(flags, True).as_py()
        return f"{self.where(row)}, column {name!r}: {column[row].as_py()!r}"


def look_alikes(column: Any) -> list[list[str]]:
    """Groups of levels that differ only in case or spacing."""
    groups = defaultdict(list)
    for level in pc.unique(column).drop_null().to_pylist():
        groups["".join(unicodedata.normalize("NFKC", level).casefold().split()).rstrip(".\0")].append(level)
    return [sorted(group) for group in groups.values() if len(group) > 1]


def _without(text: Any, spellings: list[str], keep: Collection[str] = ()) -> Any:
    missing = pc.and_not(
        pc.is_in(pc.utf8_lower(text), pa.array(spellings)), pc.is_in(text, pa.array(list(keep), pa.string()))
    )
    return pc.if_else(missing, None, text)


def _plain_numbers(column: Any) -> Any:
    """Integers or floats, or None if any cell is something else."""
    try:
        numbers = column.cast(pa.float64())
    except pa.ArrowInvalid:
        return None
    values = numbers.drop_null().to_numpy()
    whole = (
        np.array_equal(values[:100], values[:100].round())
        and np.array_equal(values, values.round())
        and np.all(abs(values) < 2**53)
    )
    return numbers.cast(pa.int64()) if whole else numbers
