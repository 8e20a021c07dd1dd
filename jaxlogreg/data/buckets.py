"""A stream dealt into buckets, each of which fits in memory and is a fair sample, however the rows were sorted."""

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
    file: IO[bytes] | None  # a single bucket is never written out
    positions: list[list[int]]  # in the file, of each bucket's parts
    n_rows: int  # in each, with any that fill it out
    spec: ModelSpec
    _in_hand: dict[int, Rows] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return len(self.positions)

    def rows(self, index: int) -> Rows:
        """Return a bucket, placed, with weights that make it stand for the whole stream."""
        if index not in self._in_hand:
            self._in_hand.clear()
            bucket = Observations.joined(list(map(self._part_at, self.positions[index]))).window(0, self.n_rows)
            self._in_hand[index] = replace(bucket, weight=self.count * bucket.weights()).place_like_others(self.spec)
        return self._in_hand[index]

    def _part_at(self, position: int) -> Observations:
        assert self.file is not None
        self.file.seek(position)
        return pickle.load(self.file)  # which only this process has written


@contextmanager
def dealt(chunks: Iterable[Observations], n_rows: int, count: int, spec: ModelSpec, seed: int) -> Iterator[Buckets]:
    """Yield the buckets, after one pass. Each run of `count` rows goes round them in a random order.

    Their file has no name, and so does not outlive the process, however that ends.
    """
    if count == 1:
        whole = Observations.joined([Observations.joined([chunk]) for chunk in chunks])
        yield Buckets(None, [[]], n_rows, spec, {0: whole.place(spec, padded=False)})
        return
    random, to_deal = np.random.default_rng(seed), np.zeros(0, int)
    positions: list[list[int]] = [[] for _ in range(count)]
    with tempfile.TemporaryFile() as file:
        for chunk in chunks:
            rounds = random.random((-(-(len(chunk) - len(to_deal)) // count), count)).argsort(1).ravel()
            buckets, to_deal = np.split(np.append(to_deal, rounds), [len(chunk)])
            for index in np.unique(buckets):
                positions[index].append(file.seek(0, os.SEEK_END))
                pickle.dump(chunk[np.flatnonzero(buckets == index)], file)
        yield Buckets(file, positions, -(-n_rows // count), spec)
