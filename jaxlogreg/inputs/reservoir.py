"""A uniform sample of a stream whose length is not known."""

from dataclasses import replace

import numpy as np

from jaxlogreg.data.observations import Observations
from jaxlogreg.matrix.host import stored_width


class Reservoir:
    """Each row gets a random key, and the rows with the smallest keys are kept."""

    def __init__(self) -> None:
        self._generator = np.random.default_rng(0)
        self._parts: list[Observations] = []
        self._keys: list[np.ndarray] = []
        self._threshold, self._seen, self._held, self._size = 1.0, 0, 0, 0

    def add(self, observations: Observations) -> None:
        width = stored_width(observations.X)
        self._size = self._size or max(8 * min(width, 2048), 10**7 // (width + 100))
        self._seen += len(observations)
        self._threshold = min(self._threshold, 1.2 * self._size / self._seen)  # over the final cut-off, all but surely
        keys = self._generator.random(len(observations))
        kept = np.flatnonzero(keys < self._threshold)
        self._parts.append(observations[kept])
        self._keys.append(keys[kept])
        self._held += len(kept)
        if self._held > 1.5 * self._size:
            self._trim()

    def sample(self) -> Observations:
        """Weighted to stand for all the rows seen."""
        self._trim()
        observations = self._parts[0]
        return replace(observations, weight=observations.weights() * self._seen / len(observations))

    def _trim(self) -> None:
        keys = np.concatenate(self._keys)
        kept = np.sort(np.argsort(keys)[: self._size])
        self._parts, self._keys, self._held = [Observations.joined(self._parts)[kept]], [keys[kept]], len(kept)
        if len(kept) < len(keys):
            self._threshold = keys[kept].max()
