"""A stream dealt into piles, each of which fits in memory and is a fair sample, however the rows were sorted."""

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

CELLS_IN_PILE = 1 << 25


@dataclass(frozen=True)
class Piles:
    file: IO[bytes] | None  # a single pile is never written out
    positions: list[list[int]]  # in the file, of each pile's parts
    n_rows: int  # in each, with any that fill it out
    spec: ModelSpec
    _in_hand: dict[int, Rows] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return len(self.positions)

    def rows(self, index: int) -> Rows:
        """Return a pile, placed, with weights that make it stand for the whole stream."""
        if index not in self._in_hand:
            self._in_hand.clear()
            pile = Observations.joined(list(map(self._part_at, self.positions[index]))).window(0, self.n_rows)
            self._in_hand[index] = replace(pile, weight=self.count * pile.weights()).place_like_others(self.spec)
        return self._in_hand[index]

    def _part_at(self, position: int) -> Observations:
        assert self.file is not None
        self.file.seek(position)
        return pickle.load(self.file)  # which only this process has written


@contextmanager
def dealt(chunks: Iterable[Observations], n_rows: int, count: int, spec: ModelSpec, seed: int) -> Iterator[Piles]:
    """Yield the piles, after one pass. Each run of `count` rows goes round them in a random order.

    Their file has no name, and so does not outlive the process, however that ends.
    """
    if count == 1:
        whole = Observations.joined([Observations.joined([chunk]) for chunk in chunks])
        yield Piles(None, [[]], n_rows, spec, {0: whole.place(spec, padded=False)})
        return
    random, to_deal = np.random.default_rng(seed), np.zeros(0, int)
    positions: list[list[int]] = [[] for _ in range(count)]
    with tempfile.TemporaryFile() as file:
        for chunk in chunks:
            rounds = random.random((-(-(len(chunk) - len(to_deal)) // count), count)).argsort(1).ravel()
            piles, to_deal = np.split(np.append(to_deal, rounds), [len(chunk)])
            for index in np.unique(piles):
                positions[index].append(file.seek(0, os.SEEK_END))
                pickle.dump(chunk[np.flatnonzero(piles == index)], file)
        yield Piles(file, positions, -(-n_rows // count), spec)
