"""Rows that pass through memory a chunk at a time. The caller's thread reads one while the last is computed with."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.data.block import Sample, Term
from jaxlogreg.data.buckets import Buckets
from jaxlogreg.data.observations import ModelSpec, Observations
from jaxlogreg.data.passes import add_up
from jaxlogreg.data.rows import Rows
from jaxlogreg.matrix.host import stored_width
from jaxlogreg.runtime import costs
from jaxlogreg.runtime.placement import Placement
from jaxlogreg.runtime.threads import map_overlapping

T = TypeVar("T")


@dataclass(frozen=True)
class Streamed:
    read: Callable[[], Iterable[Observations]]  # one pass, in chunks of any size
    n_rows: int
    reservoir: Observations  # a uniform sample, weighted to stand for all the rows,
    sample: Rows  # and the same, placed
    spec: ModelSpec
    centre: Array | None = None
    buckets: Buckets | None = None  # for minibatches

    in_memory = False
    variant = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_rows, self.sample.shape[1]

    @property
    def placement(self) -> Placement:
        return self.spec.placement

    @property
    def intercept(self) -> bool:
        return self.spec.intercept

    @property
    def is_dense(self) -> bool:
        return self.sample.is_dense

    def total(self, term: Term, *args: Any, gram: int = 0) -> Any:
        total: list[Any] = []
        for sums in self._map(lambda _, rows: rows.total(term, *args, gram=gram)):
            total = [add_up([*total, sums])]
        return total[0]

    def typical_row(self) -> Array:
        return self.sample.typical_row()

    def about(self, centre: Array) -> "Streamed":
        return replace(self, centre=centre)

    def centred(self, centre: Array) -> "Streamed":
        return self.about(centre)

    def preview(self, size: int) -> Rows:
        return self.sample.about(self.centre)

    def draw(self, size: int, importance: Term, *args: Any) -> Rows:
        """Each chunk gives its share of the sample."""
        if len(self.reservoir) == self.n_rows:
            return self.preview(size)

        def share(chunk: Observations, rows: Rows) -> Observations:
            choice = rows.choose(-(-size * len(chunk) // self.n_rows), importance, *args)
            return chunk.take(np.minimum(choice.indices.ravel(), len(chunk) - 1), choice.factor.ravel())

        return Observations.joined(list(self._map(share))).place(self.spec).about(self.centre)

    def sampled(self, sample: Sample) -> Rows:
        return sample

    def pooled(self) -> "Streamed":
        return self

    def with_variant(self, variant: Any) -> "Streamed":
        raise ValueError("a stream's rows have no fixed places, and so no folds: pass validation=(X, y) in place of cv")

    def widened(self) -> "Streamed":
        return replace(self, sample=self.sample.widened(), spec=replace(self.spec, placement=self.placement.widest()))

    def beside(self, tree: T) -> T:
        return self.sample.beside(tree)

    def _map(self, function: Callable[[Observations, Rows], T]) -> Iterator[T]:
        """The caller's thread reads. On an accelerator one chunk is sent while the one before is computed with."""
        most = max(1, costs.CELLS_IN_A_CHUNK // stored_width(self.reservoir.X))
        chunks = in_chunks_of(-(-self.n_rows // -(-self.n_rows // most)), self.read())

        def placed(chunk: Observations) -> T:
            return function(chunk, chunk.place_like_others(self.spec).about(self.centre))

        return map_overlapping(placed, chunks, 2 if self.placement.accelerated else 1)


def in_chunks_of(size: int, parts: Iterable[Observations]) -> Iterator[Observations]:
    """Chunks of one size, which compile once. Rows are copied as they come: a source may reuse its buffer."""
    held: list[Observations] = []
    room = size
    for observations in parts:
        start = 0
        while start < len(observations):
            piece = observations[start : start + room]
            start, room = start + len(piece), room - len(piece)
            if room:
                held.append(Observations.joined([piece]))
            else:
                yield Observations.joined([*held, piece])
                held, room = [], size
    if held:
        yield Observations.joined(held).window(0, size)
