"""The steps at which a history has entries, or at which a run is evaluated: every k-th, or those of a list."""

import functools
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from jaxlogreg.arrays import Array

_NEVER = 2**31  # beyond the last step of any fit


class StepSet(ABC):
    """Some steps of a fit, in rising order. The methods take numbers or arrays."""

    @abstractmethod
    def count_through(self, steps: Array) -> Array:
        """Return how many of the set's steps come no later than each of `steps`."""

    @abstractmethod
    def at(self, indices: Array) -> Array:
        """Return the steps at some indices of the set."""

    @abstractmethod
    def mean_interval(self, max_steps: int) -> int:
        """Return about how many steps lie between two of the set's, in a run of the given length."""

    def includes(self, steps: Array) -> Array:
        """Return whether each step is in the set."""
        return self.count_through(steps) > self.count_through(steps - 1)

    def next_after(self, step: int) -> int:
        """Return the first of the set's steps that is later than `step`."""
        return int(self.at(self.count_through(step)))


@dataclass(frozen=True)
class RegularSteps(StepSet):
    """Step 0, and every multiple of `interval`."""

    interval: int

    def count_through(self, steps: Array) -> Array:
        return steps // self.interval + 1

    def at(self, indices: Array) -> Array:
        return indices * self.interval

    def mean_interval(self, max_steps: int) -> int:
        return self.interval


@dataclass(frozen=True)
class ListedSteps(StepSet):
    """The steps that the user has listed."""

    steps: tuple[int, ...]

    def count_through(self, steps: Array) -> Array:
        return self._with_an_end.searchsorted(steps, "right")

    def at(self, indices: Array) -> Array:
        return self._with_an_end.take(indices, mode="clip")

    def mean_interval(self, max_steps: int) -> int:
        return math.ceil(self.intervals(max_steps).mean())

    def intervals(self, max_steps: int) -> np.ndarray:
        """Return the lengths of the pieces into which the steps cut a run."""
        return np.diff(np.unique([0, *self._with_an_end.clip(max=max(max_steps, 1))]))

    @functools.cached_property
    def _with_an_end(self) -> np.ndarray:
        return np.array([*self.steps, _NEVER])
