"""Delimited text as people save it, read as a table of text."""

import codecs
import csv
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv

from jaxlogreg.inputs.numbers import some_of

SEPARATORS = ",;\t|"
_UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]
# With Big5 or Thai among the candidates, chardet takes much Western text for them.
_CODE_PAGES = ["cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257"]
_CODE_PAGES += ["cp932", "cp949", "gb18030"]
_HEAD_LINES = 200  # the header must be among these
_NUMBER = r"[+-]?[0-9]*\.?[0-9]+(?:[eE][+-]?[0-9]+)?"
_PADDING = ' \t\r\n"\xa0\ufeff'


@dataclass(frozen=True)
class Delimited:
    path: Path
    encoding: str
    separator: str
    header_line: int  # from 0; -1 where there is none
    names: list[str]
    padded: bool  # with spaces between cells, or before quotes

    @classmethod
    def open(
        cls, path: Path, wanted: Sequence[str], separator: str | None, encoding: str | None, header: bool = True
    ) -> "Delimited":
        """The header is the first line that has the most of the `wanted` names. With none, columns are numbered."""
        encoding = _encoding_of(path) if encoding is None else encoding
        separator = {"tab": "\t", r"\t": "\t", "space": " "}.get(separator or "", separator)
        if separator is not None and (len(separator) != 1 or not separator.isascii() or separator in '"\r\n'):
            raise ValueError(f"--separator must be one character, or 'tab', but is {separator!r}")
        head = _head_of(path, encoding)
        if not header:
            head, wanted = [next(line for line in head if line.strip(_PADDING))], ()

        as_given, in_any_form = set(wanted), set(map(folded, wanted))

        def likeness(line: str, mark: str) -> tuple[int, bool, int]:
            cells = _cells(line, mark) + _cells(line.lstrip("# "), mark)[:1] * line.startswith("#")
            in_any_case = in_any_form.intersection(map(folded, cells))
            return len(in_any_case), sum(map(bool, _cells(line, mark))) > 1, len(as_given.intersection(cells))

        readings = {
            (index, mark): likeness(line, mark) for index, line in enumerate(head) for mark in separator or SEPARATORS
        }
        if not separator and not max(readings.values())[0]:  # words have spaces too, so those are tried last
            spaced = {(index, " "): likeness(line, " ") for index, line in enumerate(head)}
            readings = spaced if max(spaced.values())[0] or not (header or max(readings.values())[1]) else readings
        best = max(readings.values())
        header_line = min(index for (index, _), value in readings.items() if value == best)
        marks = [mark for (index, mark), value in readings.items() if (index, value) == (header_line, best)]
        mark = marks[0] if len(marks) == 1 or not best[1] else _likeliest(marks, head[header_line:][:20])
        if not best[1] and not separator:  # a single column, whose commas are decimal marks
            mark = "\t"
        names, text = _cells(head[header_line], mark), "".join(head)
        padded = f'{mark} "' in text or (mark == " " and bool(re.search(r"  |^ | $", text, re.MULTILINE)))
        if not header:
            return cls(path, encoding, mark, -1, list(map(str, range(len(names)))), padded)
        rows = [_cells(line, mark) for line in head[header_line + 1 :] if line.strip(_PADDING)]
        before = [_cells(line, mark) for line in head[:header_line]]
        if _is_data(names, before) and not _names_columns(names, in_any_form, rows):
            raise ValueError(
                f"line {header_line + 1} of {path} looks like data, and no header: "
                "if there is none give --no-header, and number the columns from 0"
            )
        if rows and head[header_line].startswith("#") and names[0] not in as_given:
            names = _without_comment_mark(names, rows[0], in_any_form)
        if len(set(map(len, rows))) == 1:
            names = _for_each_cell(names, rows, head[header_line + 1])
        return cls(path, encoding, mark, header_line, names, padded)

    @property
    def is_utf8(self) -> bool:
        return codecs.lookup(self.encoding).name in ("utf-8", "utf-8-sig", "ascii")

    def read(self) -> pa.Table:
        """Every cell as text. The columns are named by their places."""
        if repeated := [name for name, count in Counter(self.names).items() if name and count > 1]:
            raise ValueError(f"{self.path} has more than one column named {some_of(repeated)}")
        places = list(map(str, range(len(self.names))))

        def on_ragged_row(row: Any) -> str:
            return "error" if row.text.strip(_PADDING + self.separator) else "skip"

        if self.padded:  # Arrow takes a quote only at the very start of a cell, and each space as a separator
            self.refuse_broken_row()
            columns = list(zip(*(cells for _, cells in self._rows()), strict=True)) or [()] * len(places)
            return pa.table([pa.array(column, pa.string()) for column in columns], places)
        encoding = "utf8" if self.is_utf8 else self.encoding
        try:
            return pyarrow.csv.read_csv(
                self.path,
                pyarrow.csv.ReadOptions(
                    column_names=places, skip_rows=self.header_line + 1, encoding=encoding, block_size=1 << 22
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.separator, newlines_in_values=True, invalid_row_handler=on_ragged_row
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string()), strings_can_be_null=False),
            )
        except (pa.ArrowInvalid, UnicodeError) as error:
            self.refuse_broken_row()
            if "Empty CSV" in str(error) or "Could not skip" in str(error):
                raise ValueError(f"{self.path} has a header and no rows") from error
            raise ValueError(f"{self.path} cannot be read as {self.encoding} text ({error}); try --encoding") from error

    def refuse_broken_row(self) -> None:
        for line, cells in self._rows():
            if spanning := [index for index, cell in enumerate(cells) if "\n" in cell or "\r" in cell]:
                column = self.names[min(spanning[0], len(self.names) - 1)]
                raise ValueError(
                    f"line {line}, column {column!r}: a cell runs over several lines; is a quote left unclosed?"
                )
            if len(cells) != len(self.names):
                start = self.separator.join(cells)[:60]
                raise ValueError(
                    f"line {line} ({start!r}) has {len(cells)} cells, and the header has {len(self.names)}"
                )

    def where(self, row: int) -> str:
        """Of a row among those that are not blank. It is found only for a message."""
        return f"line {next(itertools.islice(self._rows(), row, None))[0]}"

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        csv.field_size_limit(2**31 - 1)
        with self.path.open(encoding=self.encoding, errors="replace", newline="") as file:
            reader = csv.reader(
                itertools.islice(file, self.header_line + 1, None),
                delimiter=self.separator,
                skipinitialspace=self.padded,
            )
            line = self.header_line + 2
            for cells in reader:
                cells = (
                    cells[:-1]
                    if self.separator == " " and cells[-1:] == [""] and len(cells) > len(self.names)
                    else cells
                )
                if any(cell.strip(_PADDING) for cell in cells):
                    yield line, cells
                line = self.header_line + 2 + reader.line_num


def folded(name: str) -> str:
    """Return what a column's name has in common with its other cases and Unicode forms."""
    return unicodedata.normalize("NFKC", name).casefold()


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(_NUMBER, cell.replace(",", ".", 1)))


def _for_each_cell(names: list[str], rows: list[list[str]], first_line: str) -> list[str]:
    """Return a name for each cell of some even rows, which may have row names or end otherwise than the header."""
    width = len(rows[0])
    if width <= len(names):  # the header may end in separators
        return names if any(names[width:]) else names[:width]
    if width == len(names) + 1 and _are_row_names(first_line, rows):
        return ["", *names] if all(row[-1] for row in rows) else names
    return names if any(any(row[len(names) :]) for row in rows) else names + [""] * (width - len(names))


def _are_row_names(first_line: str, rows: list[list[str]]) -> bool:
    """R writes them first, with no heading: distinct, and quoted unless they count the rows."""
    names = [row[0] for row in rows]
    return len(set(names)) == len(names) and (first_line[0] == '"' or names == list(map(str, range(1, len(rows) + 1))))


def _is_data(cells: list[str], before: list[list[str]]) -> bool:
    """Most of its cells are numbers, and not a first line's run of them, such as years."""
    numbers = [float(cell) for cell in cells if re.fullmatch(_NUMBER, cell)]
    rises = [later - earlier for earlier, later in itertools.pairwise(numbers)]
    a_run = min(rises, default=1) > 0 and (len(set(rises)) == 1 or len(numbers) >= 8)
    return len(numbers) > len(cells) / 2 and not (a_run and all(sum(map(bool, line)) < len(cells) for line in before))


def _names_columns(cells: list[str], wanted: set[str], rows: list[list[str]]) -> bool:
    """Return whether a line has names that were asked for, and that cannot be labels or the columns' numbers."""
    found = {place: cell for place, cell in enumerate(cells) if folded(cell) in wanted}
    values = {row[place] for row in rows if row != cells for place in found if place < len(row)}
    names = set(found.values()) - values - set(map(str, range(len(cells))))
    return len(names) > 1 or not all(map(is_number, names))


def _encoding_of(path: Path) -> str:
    """Return a form of Unicode, or Windows-1252. A guess at another code page is too unsure to act on."""
    import chardet

    content = path.read_bytes()
    found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_UNICODE + _CODE_PAGES)
    guess = found["encoding"] or "utf-8"  # it names none for text with control characters
    if codecs.lookup(guess).name in _UNICODE:
        return guess
    if content.decode(guess, "replace") != content.decode("cp1252", "replace"):
        raise ValueError(
            f"{path} is not Unicode text, and its code page may be {guess}: give --encoding {guess} if so, "
            "--encoding cp1252 for a Western European language, or save it as UTF-8"
        )
    return "Windows-1252"


def _head_of(path: Path, encoding: str) -> list[str]:
    """Return the first lines, of a file that may be a table."""
    try:
        with path.open(encoding=encoding) as file:
            head = list(itertools.islice(file, _HEAD_LINES))
    except LookupError as error:
        raise ValueError(f"unknown --encoding {encoding!r}") from error
    except UnicodeError as error:
        raise ValueError(f"{path} is not {encoding} text: give --encoding, or save a workbook as CSV") from error
    if not any(line.strip(_PADDING) for line in head):
        raise ValueError(f"{path} is empty")
    if any(re.match(r"\s*@relation\s", line, re.IGNORECASE) for line in head):
        raise ValueError(f"{path} is an ARFF file, which is not read: convert it to CSV or Parquet")
    return head


def _without_comment_mark(names: list[str], first_row: list[str], wanted: set[str]) -> list[str]:
    """Return a header without the "# " that NumPy's savetxt puts before it. A name such as "# of visits" stays."""
    if names[0] == "#":
        return names[1:] if len(names) > len(first_row) else names
    bare = names[0].lstrip("# ")
    all_numbers = all(re.fullmatch(f"{_NUMBER}|nan", cell) for cell in first_row)
    return [bare, *names[1:]] if folded(bare) in wanted or (all_numbers and re.fullmatch(r"# \S+", names[0])) else names


def _cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line.lstrip("\ufeff")[:10_000_000]], delimiter=separator, skipinitialspace=True), [])
    cells = cells[:-1] if separator == " " and cells[-1:] == [""] else cells
    return [cell.strip(_PADDING) for cell in cells]


def _likeliest(marks: list[str], lines: list[str]) -> str:
    """Return the separator, of some that suit the header, that gives even rows and then the most plain numbers."""

    def merit(mark: str) -> tuple[bool, float]:
        rows = [_cells(line, mark) for line in lines if line.strip(_PADDING)]
        numbers = [is_number(cell) for row in rows for cell in row]
        return len(set(map(len, rows))) == 1, sum(numbers) / len(numbers)

    merits = {mark: merit(mark) for mark in marks}
    if len(best := [mark for mark in marks if merits[mark] == max(merits.values())]) > 1:
        raise ValueError(f"the cells may be separated by any of {some_of(best)}: give --separator")
    return best[0]
