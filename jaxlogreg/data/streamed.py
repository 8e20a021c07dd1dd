"""Rows that pass through memory a chunk at a time. The next chunk is read while this one is computed with."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.data.block import Term
from jaxlogreg.data.rows import Rows, add_on_host
from jaxlogreg.data.sampling import choose_by_importance
from jaxlogreg.data.table import Form, Table
from jaxlogreg.matrix.host import stored_width

T = TypeVar("T")
_CELLS_IN_CHUNK = 1 << 22


@dataclass(frozen=True)
class Streamed:
    read: Callable[[], Iterable[Table]]  # one pass, in chunks of any size
    n_rows: int
    reservoir: Table  # a uniform sample, weighted to stand for all the rows
    form: Form
    centre: Array | None = None

    in_memory = False

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_rows, self.reservoir.X.shape[1]

    @property
    def dtype(self) -> Any:
        return self.form.dtype

    @property
    def intercept(self) -> bool:
        return self.form.intercept

    @property
    def is_dense(self) -> bool:
        return isinstance(self.reservoir.X, np.ndarray)

    def total(self, term: Term, *args: Any, least_rows: int = 0) -> Any:
        total: list[Any] = []
        for chunk in self._chunks():
            total = [add_on_host([*total, self._place(chunk).total(term, *args, least_rows=least_rows)])]
        return total[0]

    def typical_row(self) -> Array:
        return self.reservoir.place(self.form).typical_row()

    def centred(self, centre: Array) -> "Streamed":
        return replace(self, centre=centre)

    def preview(self, size: int) -> Rows:
        return self.reservoir.place(self.form).centred(self.centre)

    def draw(self, size: int, importance: Term, *args: Any) -> Rows:
        """Each chunk gives its share of the sample."""
        if len(self.reservoir) == self.n_rows:
            return self.preview(size)
        drawn = []
        for chunk in self._chunks():
            scores = np.asarray(self._place(chunk).per_row(importance, *args))
            drawn.append(chunk.take(choose_by_importance(scores, -(-size * len(chunk) // self.n_rows))))
        return Table.joined(drawn).place(self.form).centred(self.centre)

    def _chunks(self) -> Iterator[Table]:
        most = max(1, _CELLS_IN_CHUNK // stored_width(self.reservoir.X))
        return read_ahead(in_chunks_of(-(-self.n_rows // -(-self.n_rows // most)), self.read()))

    def _place(self, chunk: Table) -> Rows:
        return chunk.place_like_others(self.form, lambda size: 1 << size.bit_length()).centred(self.centre)


def in_chunks_of(size: int, tables: Iterable[Table]) -> Iterator[Table]:
    """Chunks of one size, which compile once. Rows are copied as they come: a source may reuse its buffer."""
    held: list[Table] = []
    room = size
    for table in tables:
        start = 0
        while start < len(table):
            piece = table[start : start + room]
            start, room = start + len(piece), room - len(piece)
            if room:
                held.append(Table.joined([piece]))
            else:
                yield Table.joined([*held, piece])
                held, room = [], size
    if held:
        yield Table.joined(held).window(0, size)


def read_ahead(items: Iterable[T]) -> Iterator[T]:
    """The same items, each fetched in another thread while the one before it is in use."""
    iterator = iter(items)
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, iterator, None)
        while (item := coming.result()) is not None:
            coming = reader.submit(next, iterator, None)
            yield item
