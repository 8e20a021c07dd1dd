"""Successes out of trials, which are fitted as proportions that weigh their trials."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaln, xlogy

from jaxlogreg.inputs.labels import Labels
from jaxlogreg.inputs.numbers import finite_numbers
from jaxlogreg.interface.warning import warn


class Counts(NamedTuple):
    successes: np.ndarray
    trials: np.ndarray
    repeats: np.ndarray  # of each row, from `sample_weight`

    @classmethod
    def of(cls, y: Any, trials: Any, sample_weight: Any = None) -> "Counts":
        given = {"y": y, "trials": trials, "sample_weight": 1 if sample_weight is None else sample_weight}
        arrays = {name: finite_numbers(value, name, negative_allowed=False) for name, value in given.items()}
        shape = arrays["y"].shape[:1]
        for name, array in arrays.items():
            if array.shape not in (shape, (*shape, 1), ()) or not shape:
                raise ValueError(f"with trials, {name} must hold a number for each row, but has shape {array.shape}")
        successes, trials, repeats = (np.broadcast_to(array.ravel(), shape) for array in arrays.values())
        for row in np.flatnonzero((successes > trials) | (successes % 1 != 0) | (trials % 1 != 0))[:1]:
            raise ValueError(
                f"y must count successes out of trials, in whole numbers, but is {successes[row]:g} of "
                f"{trials[row]:g} at row {row}; proportions go with sample_weight"
            )
        return cls(successes, trials, repeats)

    @property
    def proportions(self) -> np.ndarray:
        return self.successes / np.maximum(self.trials, 1)

    @property
    def weight(self) -> np.ndarray:
        return self.trials * self.repeats

    def log_arrangements(self) -> float:
        """Σ ln C(trials, successes): what the binomial log likelihood adds to that of the trials one by one."""
        successes, trials, repeats = self
        return float(repeats @ (gammaln(trials + 1) - gammaln(successes + 1) - gammaln(trials - successes + 1)))


def entropy(proportions: np.ndarray) -> np.ndarray:
    """The loss of a model that predicts each exactly."""
    return -(xlogy(proportions, proportions) + xlogy(1 - proportions, 1 - proportions))


def hint_at_trials(labels: Labels, weight: np.ndarray | None) -> None:
    """Whole numbers with gaps between them, of which few repeat or none is above its weight, are seldom classes."""
    values = labels.values
    if len(values) > 2 and values.dtype.kind in "iuf" and values[0] >= 0 and np.ptp(values) >= len(values):
        within_weights = weight is not None and (values[labels.codes] <= weight).all()
        if within_weights or 2 * len(values) > len(labels.codes):
            warn(f"y looks like counts, and each of its {len(values):,} values is taken as a class: pass trials=.")
