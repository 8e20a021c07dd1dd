"""A uniform sample of a stream whose length is not known."""

from dataclasses import replace

import numpy as np

from jaxlogreg.data.table import Table
from jaxlogreg.matrix.host import stored_width


class Reservoir:
    """Each row gets a random key, and the rows with the smallest keys are kept."""

    def __init__(self) -> None:
        self._generator = np.random.default_rng(0)
        self._tables: list[Table] = []
        self._keys: list[np.ndarray] = []
        self._threshold, self._seen, self._held, self._size = 1.0, 0, 0, 0

    def add(self, table: Table) -> None:
        width = stored_width(table.X)
        self._size = self._size or max(8 * min(width, 2048), 10**7 // (width + 100))
        self._seen += len(table)
        self._threshold = min(self._threshold, 1.2 * self._size / self._seen)  # over the final cut-off, all but surely
        keys = self._generator.random(len(table))
        kept = np.flatnonzero(keys < self._threshold)
        self._tables.append(table[kept])
        self._keys.append(keys[kept])
        self._held += len(kept)
        if self._held > 1.5 * self._size:
            self._trim()

    def sample(self) -> Table:
        """Weighted to stand for all the rows seen."""
        self._trim()
        table = self._tables[0]
        return replace(table, weight=table.weights() * self._seen / len(table))

    def _trim(self) -> None:
        keys = np.concatenate(self._keys)
        kept = np.sort(np.argsort(keys)[: self._size])
        self._tables, self._keys, self._held = [Table.joined(self._tables)[kept]], [keys[kept]], len(kept)
        if len(kept) < len(keys):
            self._threshold = keys[kept].max()
