"""Rows of delimited text that are no data: a repeated header, a second header, and totals. They are refused."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxlogreg.cli.cells import trimmed
from jaxlogreg.cli.delimited import Delimited, is_number
from jaxlogreg.inputs.numbers import some_of


def refuse_repeated_header(table: pa.Table, text: Delimited) -> None:
    """Refuse a row that is mostly the columns' names, in any order, unless those words are values in other rows too."""
    columns = [column for column, name in zip(table.columns, text.names, strict=True) if name]
    words = [column for column, name in zip(table.columns, text.names, strict=True) if name and not is_number(name)]
    names = pc.utf8_lower(pa.array(filter(None, text.names), pa.string()))

    def are_names(column: Any) -> np.ndarray:
        return np.asarray(pc.is_in(pc.utf8_lower(trimmed(column)), names), bool)

    if len(columns) < 2 or not any(are_names(column).any() for column in words[:1] + words[-1:]):
        return  # so the usual file is spared a pass over every cell
    named = np.array(list(map(are_names, columns)))  # (columns, rows)
    headers = named.mean(0) > 0.5
    only_in_headers = ~named[:, ~headers].any(1)
    if 0 < headers.mean() < 0.5 and only_in_headers.mean() > 0.5:
        raise ValueError(
            f"{text.where(headers.argmax())} repeats the header, as where files are joined end to end: "
            "remove it, and see that the columns below it are in the same order"
        )


def refuse_second_header(table: pa.Table, text: Delimited, needed: Collection[str]) -> None:
    """Refuse a first row of words that no other row has, above categories. Surveys export their questions so."""
    if not len(table):
        return
    columns = [column for column, name in zip(table.columns, text.names, strict=True) if name in needed]
    columns = [column for column in columns if column[0].as_py().strip()]
    cells = [column[0].as_py().strip() for column in columns]
    if any(map(is_number, cells)) or any(pc.sum(pc.equal(column, column[0])).as_py() > 1 for column in columns):
        return
    if sum(pc.count_distinct(column).as_py() <= len(table) / 2 for column in columns) >= 2:
        raise ValueError(
            f"{text.where(0)} ({some_of([cell[:40] for cell in cells], 3)}) looks like a second header, since no "
            "other row has any of its values: remove it, or if it is data move it further down"
        )


def refuse_totals(table: pa.Table, text: Delimited) -> None:
    """Refuse a last row that is called a total, and is the only one."""
    for column in table.columns if len(table) > 2 else ():
        word = column[-1].as_py()
        if re.fullmatch(r"\W*(grand )?(totals?|sum)\W*", word, re.I) and pc.sum(pc.equal(column, word)).as_py() == 1:
            raise ValueError(
                f"{text.where(len(table) - 1)} is a row of totals ({word.strip()!r}), and no data: remove it"
            )
