"""Columns of text, read as numbers or as levels. What could be read two ways is refused."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxlogreg.inputs.encoding import level_name, spelling_of

_DASHES = ["-", "--", "–", "—"]
_MISSING = ["", "na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "null", r"\n", "?", ".", *_DASHES]
_MISSING += ["#null!", "#value!", "#div/0!", "#ref!", "#name?", "#num!", "#spill!", "#calc!"]  # a spreadsheet's errors
_MISSING_NUMBER = ["none", "missing", "nil", "unknown"]  # among words these may be real levels
_POSITIVE = ["+", "++", "+++", "1+", "±", "+-", "+/-"]  # beside one of these, a dash means negative
_CODE = r"^0\d|^\d{16}"  # as a number it would lose a leading zero, or its last digits
_AS_CATEGORY = "name the column in --categorical, or in a formula as C(name)"
_DRESSING = r"[\s\x{a0}\x{202f}'%$€£¥(),.]|^(USD|EUR|GBP)|(USD|EUR|GBP)$"


def _number(mark: str) -> str:
    return rf"^[+-]?(\d+[{mark}]?\d*|[{mark}]\d+)([eE][+-]?\d+)?$|^[+-]?(?i:inf|infinity)$"


def _grouped(mark: str) -> str:
    """A whole number whose thousands are set off by `mark`."""
    return rf"^[+-]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+"


def _evident_decimal_mark(column: Any) -> str | None:
    """From a cell that can be read only one way, such as 1,373.50 or 1.373.500."""
    for decimal, other in (".,", ",."):
        if pc.any(pc.match_substring_regex(column, rf"{_grouped(other)}([{decimal}]\d+|[{other}]\d{{3}})$")).as_py():
            return decimal
    return None


def trimmed(column: Any) -> Any:
    return pc.utf8_trim(column, ' \t"\xa0\ufeff')


@dataclass
class CellReader:
    separator: str
    decimal: str | None
    where: Callable[[int], str]
    missing: Sequence[str] | None = None  # in place of the usual spellings
    _marks: dict[str, str] = field(default_factory=dict)  # decimal mark -> a cell that can only be read with it
    _unsure: dict[str, Callable[[], str]] = field(default_factory=dict)  # mark -> a cell where it may group thousands

    def read(self, name: str, column: Any) -> Any:
        """Numbers, or else text, with nulls for what is missing."""
        if (plain := self._read_plain(name, column)) is not None:
            return plain
        text = self._text(column)
        numeric, is_number = self._numeric(text)
        if not pc.all(is_number, min_count=0).as_py():
            self._refuse_if_meant_as_numbers(name, numeric, is_number)
            return text
        return self._numbers(name, numeric) if numeric.null_count < len(numeric) else text

    def read_labels(self, name: str, column: Any) -> Any:
        """Return a target as `read` does, except that codes such as 011 stay as they are written."""
        labels = self.read(name, column)
        if pa.types.is_string(labels.type) or not _has_codes(text := trimmed(column)):
            return labels
        return pc.if_else(pc.is_null(labels, nan_is_null=True), None, text)

    def read_feature(self, name: str, column: Any) -> Any:
        """Return a feature as `read` does, but refuse codes such as 011 and 11, which would become one number."""
        feature = self.read(name, column)
        if pa.types.is_integer(feature.type) and _has_codes(text := trimmed(column)):
            spellings: dict[int, str] = {}
            for cell in filter(str.isdecimal, pc.unique(text).to_pylist()):
                if (first := spellings.setdefault(int(cell), cell)) != cell:
                    raise ValueError(
                        f"{self._cell(name, text, pc.equal(text, cell))} and {first!r} are one number: "
                        f"write them alike, or if they are codes {_AS_CATEGORY}"
                    )
        return as_truth_values(feature)

    def read_levels(self, name: str, column: Any, known: Collection[str]) -> Any:
        """A category's levels. They are numbers, and so sort as numbers, only where that loses nothing."""
        text = self._text(column, keep=known)
        numeric, is_number = self._numeric(text)
        as_known = known and pc.all(pc.is_in(text.drop_null(), pa.array(list(known)))).as_py()
        if as_known or _has_codes(text) or numeric.null_count > text.null_count or not pc.all(is_number).as_py():
            return text
        numbers = self._numbers(name, numeric)
        return numbers if known or pc.count_distinct(numbers) == pc.count_distinct(text) else text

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

    def _read_plain(self, name: str, column: Any) -> Any:
        """The usual column, quickly: numbers as a program writes them. None for any other."""
        if self.missing is not None or self.decimal == "," or (self.separator == ";" and not self.decimal):
            return None
        plain = _plain_numbers(column)
        if plain is None or pa.types.is_integer(plain.type):
            return None if plain is None or pc.any(pc.match_substring(column, ".")).as_py() else plain  # as in 1.000
        self._marks.setdefault(".", name)
        return plain

    def _text(self, column: Any, keep: Collection[str] = ()) -> Any:
        """Return the cells with nulls for what is missing. `keep` are a fit's levels, which never are."""
        text = trimmed(column)
        if self.missing is not None:
            return _without(text, ["", *(str(cell).lower() for cell in self.missing)], keep)
        are_signs = not keep and pc.any(pc.is_in(text, pa.array(_POSITIVE))).as_py()
        return _without(text, _MISSING, _DASHES if are_signs else keep)

    def _numeric(self, text: Any) -> tuple[Any, Any]:
        """(the cells without thousands marks, whether each is then a number)"""
        numeric = pc.replace_substring(_without(text, _MISSING_NUMBER if self.missing is None else [""]), "−", "-")
        if decimal := self.decimal or _evident_decimal_mark(numeric):
            other = "." if decimal == "," else ","
            grouped = pc.match_substring_regex(numeric, rf"{_grouped(other)}([{decimal}]\d*)?$")
            numeric = pc.if_else(grouped, pc.replace_substring(numeric, other, ""), numeric)
        return numeric, pc.match_substring_regex(numeric, _number(decimal or ".,"))

    def _numbers(self, name: str, numeric: Any) -> Any:
        self._note_marks(name, numeric)
        return _plain_numbers(pc.utf8_ltrim(pc.replace_substring(numeric, ",", "."), "+"))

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

    def _refuse_if_meant_as_numbers(self, name: str, text: Any, is_number: Any) -> None:
        numbers, words = (pc.sum(flags, min_count=0).as_py() for flags in (is_number, pc.invert(is_number)))
        bare = pc.match_substring_regex(pc.replace_substring_regex(text, _DRESSING, ""), r"^[+-]?\d+$")
        if pc.all(bare).as_py():
            advice = "is not a plain number: remove units and spaces, or give --decimal if it groups thousands"
            raise ValueError(
                f"{self._cell(name, text, pc.invert(is_number))} {advice}; if it is a category, {_AS_CATEGORY}"
            )
        if numbers:
            odd, kinds = (
                (pc.invert(is_number), "text among numbers") if numbers >= words else (is_number, "a number among text")
            )
            raise ValueError(f"{self._cell(name, text, odd)} is {kinds}: correct it, or {_AS_CATEGORY}")

    def _cell(self, name: str, column: Any, flags: Any) -> str:
        row = pc.index(flags, True).as_py()
        return f"{self.where(row)}, column {name!r}: {column[row].as_py()!r}"


def as_truth_values(column: Any) -> Any:
    """Text that is all true and false, in any case, as the booleans that other formats would hold."""
    if not pa.types.is_string(column.type) or not 0 < len(words := pc.unique(column).drop_null()) <= 6:
        return column
    return column.cast(pa.bool_()) if {word.lower() for word in words.to_pylist()} <= {"true", "false"} else column


def refuse_look_alikes(name: str, column: Any, seen: dict[str, str]) -> None:
    """Refuse levels that differ only in case or spacing. `seen` gathers the spellings in all the column's batches."""
    for level in (level_name(level) for level in pc.unique(column).to_pylist() if isinstance(level, str)):
        if (first := seen.setdefault(spelling_of(level), level)) != level:
            raise ValueError(
                f"column {name!r} has both {first!r} and {level!r}, which differ only in case or spacing: "
                "correct one, or if they are really different give --exact-levels"
            )


def composed(column: Any) -> Any:
    """Return a column of text with each accent written in one way, as a feature's levels are."""
    distinct = pc.unique(column)
    texts = pa.array([cell and level_name(cell) for cell in distinct.to_pylist()], column.type)
    return texts.take(pc.index_in(column, distinct))


def _has_codes(text: Any) -> bool:
    return bool(pc.any(pc.match_substring_regex(text, _CODE)).as_py())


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
