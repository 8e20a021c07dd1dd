"""A stream dealt into piles, each of which fits in memory and is a fair sample, however the rows were sorted."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from jaxlogreg.data.observations import ModelSpec, Observations
from jaxlogreg.data.rows import Rows

CELLS_IN_PILE = 1 << 25


@dataclass(frozen=True)
class Piles:
    folder: Path | None  # a single pile is never written out
    count: int
    n_rows: int  # in each, with any that fill it out
    spec: ModelSpec
    _in_hand: dict[int, Rows] = field(default_factory=dict)

    def rows(self, index: int) -> Rows:
        """Return a pile, placed, with weights that make it stand for the whole stream."""
        if index not in self._in_hand:
            assert self.folder is not None
            self._in_hand.clear()
            with (self.folder / str(index)).open("rb") as file:  # which only this process has written
                parts = [pickle.load(file) for _ in iter(lambda: file.peek(1), b"")]
            pile = Observations.joined(parts).window(0, self.n_rows)
            self._in_hand[index] = replace(pile, weight=self.count * pile.weights()).place_like_others(self.spec)
        return self._in_hand[index]


@contextmanager
def dealt(chunks: Iterable[Observations], n_rows: int, count: int, spec: ModelSpec, seed: int) -> Iterator[Piles]:
    """Deal the rows, in one pass, into temporary files. Each run of `count` rows goes round in a random order."""
    if count == 1:
        whole = Observations.joined([Observations.joined([chunk]) for chunk in chunks])
        yield Piles(None, 1, n_rows, spec, {0: whole.place(spec, padded=False)})
        return
    random, to_deal = np.random.default_rng(seed), np.zeros(0, int)
    with tempfile.TemporaryDirectory(prefix="jaxlogreg-") as folder:
        for chunk in chunks:
            rounds = random.random((-(-(len(chunk) - len(to_deal)) // count), count)).argsort(1).ravel()
            piles, to_deal = np.split(np.append(to_deal, rounds), [len(chunk)])
            for index in np.unique(piles):
                with Path(folder, str(index)).open("ab") as file:
                    pickle.dump(chunk[np.flatnonzero(piles == index)], file)
        yield Piles(Path(folder), count, -(-n_rows // count), spec)
