"""A two-pass shuffle of a stream.

The first pass assigns the rows to buckets at random, and writes them to a temporary file. Each bucket fits in memory,
and is a fair sample however the stream was sorted. Training then reads one bucket at a time.
"""

import math
import os
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import IO

import numpy as np

from jaxlogreg.data.observations import ModelSpec, Observations
from jaxlogreg.data.rows import Rows

CELLS_IN_BUCKET = 1 << 25


@dataclass(frozen=True)
class Buckets:
    """The buckets of a stream. Only the one that was read last is kept in memory."""

    file: IO[bytes] | None  # None if there is a single bucket, which is never written out
    positions: list[list[int]]  # for each bucket, the positions of its parts in the file
    n_rows: int  # the rows in each bucket, including padding
    spec: ModelSpec
    _loaded: dict[int, Rows] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return len(self.positions)

    def rows(self, index: int) -> Rows:
        """Return a bucket, placed, with weights that make it stand for the whole stream."""
        if index not in self._loaded:
            self._loaded.clear()
            parts = [self._part_at(position) for position in self.positions[index]]
            bucket = Observations.joined(parts).window(0, self.n_rows)
            bucket = replace(bucket, weight=self.count * bucket.weights())
            self._loaded[index] = bucket.place_like_others(self.spec)
        return self._loaded[index]

    def _part_at(self, position: int) -> Observations:
        assert self.file is not None
        self.file.seek(position)
        return pickle.load(self.file)  # safe, since only this process has written to the file


@contextmanager
def shuffled_into_buckets(
    chunks: Iterable[Observations], n_rows: int, count: int, spec: ModelSpec, seed: int
) -> Iterator[Buckets]:
    """Read the stream once, and yield its rows in `count` buckets.

    Of every `count` consecutive rows, each bucket receives one, in a random order. The file has no name, and so does
    not outlive the process, however the process ends.
    """
    if count == 1:
        # Each chunk is copied as it arrives, since a source may reuse its buffer.
        whole = Observations.joined([Observations.joined([chunk]) for chunk in chunks])
        yield Buckets(None, [[]], n_rows, spec, {0: whole.place(spec, padded=False)})
        return
    random = np.random.default_rng(seed)
    left_over = np.zeros(0, int)  # the part of the last permutation that the previous chunk did not use
    positions: list[list[int]] = [[] for _ in range(count)]
    with tempfile.TemporaryFile() as file:
        for chunk in chunks:
            n_permutations = math.ceil((len(chunk) - len(left_over)) / count)
            permutations = random.random((n_permutations, count)).argsort(1).ravel()
            bucket_of_row, left_over = np.split(np.append(left_over, permutations), [len(chunk)])
            for index in np.unique(bucket_of_row):
                positions[index].append(file.seek(0, os.SEEK_END))
                pickle.dump(chunk[np.flatnonzero(bucket_of_row == index)], file)
        yield Buckets(file, positions, math.ceil(n_rows / count), spec)
