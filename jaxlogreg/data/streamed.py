"""Rows that pass through memory a chunk at a time.

The caller's thread reads the next chunk while another thread computes with the previous one.
"""

import math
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
    """A stream of rows, which each pass reads again. `Data` documents the methods that it requires."""

    read: Callable[[], Iterable[Observations]]  # reads all the rows once, in chunks of any size
    n_rows: int
    reservoir: Observations  # a uniform sample, weighted to stand for all the rows
    sample: Rows  # the reservoir, placed for computing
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

    def budget(self) -> int:
        return self.placement.budget()

    def total(self, term: Term, *args: Any, gram: int = 0) -> Any:
        sums = None
        for of_chunk in self._map_chunks(lambda _, rows: rows.total(term, *args, gram=gram)):
            sums = of_chunk if sums is None else add_up([sums, of_chunk])
        return sums

    def typical_row(self) -> Array:
        return self.sample.typical_row()

    def minus(self, centre: Array) -> "Streamed":
        return replace(self, centre=centre)

    def centred(self, centre: Array) -> "Streamed":
        return self.minus(centre)

    def preview(self, size: int) -> Rows:
        return self.sample.minus(self.centre)

    def draw(self, size: int, importance: Term, *args: Any) -> Rows:
        """Return a sample that is drawn by importance, to which each chunk contributes in proportion to its length."""
        if len(self.reservoir) == self.n_rows:
            return self.preview(size)

        def share_of(chunk: Observations, rows: Rows) -> Observations:
            choice = rows.choose(math.ceil(size * len(chunk) / self.n_rows), importance, *args)
            indices = np.minimum(choice.indices.ravel(), len(chunk) - 1)
            return chunk.take(indices, choice.factor.ravel())

        sample = Observations.joined(list(self._map_chunks(share_of)))
        return sample.place(self.spec).minus(self.centre)

    def sampled(self, sample: Sample) -> Rows:
        return sample

    def pooled(self) -> "Streamed":
        return self

    def with_variant(self, variant: Any) -> "Streamed":
        raise ValueError("a stream's rows have no fixed places, and so no folds: pass validation=(X, y) in place of cv")

    def widened(self) -> "Streamed":
        return replace(self, sample=self.sample.widened(), spec=replace(self.spec, placement=self.placement.widest()))

    def put_on_device(self, tree: T) -> T:
        return self.sample.put_on_device(tree)

    def _map_chunks(self, function: Callable[[Observations, Rows], T]) -> Iterator[T]:
        """Read the stream once, and yield `function(chunk, the chunk placed and centred)` for each chunk."""
        most_rows = max(1, costs.CELLS_IN_A_CHUNK // stored_width(self.reservoir.X))
        n_chunks = math.ceil(self.n_rows / most_rows)
        chunks = in_chunks_of(math.ceil(self.n_rows / n_chunks), self.read())

        def of_chunk(chunk: Observations) -> T:
            return function(chunk, chunk.place_like_others(self.spec).minus(self.centre))

        # On an accelerator, a second worker sends one chunk while the previous chunk is being computed.
        return map_overlapping(of_chunk, chunks, 2 if self.placement.accelerated else 1)


def in_chunks_of(size: int, parts: Iterable[Observations]) -> Iterator[Observations]:
    """Yield the rows in chunks of exactly `size`, so that one program serves them all. The last chunk is padded.

    Rows are copied as they arrive, since a source may reuse its buffer.
    """
    held: list[Observations] = []
    room = size
    for observations in parts:
        start = 0
        while start < len(observations):
            piece = observations[start : start + room]
            start += len(piece)
            room -= len(piece)
            if room:
                held.append(Observations.joined([piece]))
            else:
                yield Observations.joined([*held, piece])
                held = []
                room = size
    if held:
        yield Observations.joined(held).window(0, size)
