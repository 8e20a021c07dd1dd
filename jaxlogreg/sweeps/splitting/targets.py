"""The targets of `fit_many`, which are the columns of Y.

Under missing="drop", each target leaves out the rows in which its own value is missing.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxlogreg.data.observations import Observations
from jaxlogreg.data.variant import Variant
from jaxlogreg.inputs.counts import Counts
from jaxlogreg.inputs.numbers import describe, to_numbers
from jaxlogreg.inputs.request import Request


def read_targets(Y: Any, missing: str) -> np.ndarray:
    """Return Y as a checked (N, T) array. Under missing="drop", missing values are kept as NaN."""
    targets = np.asarray(to_numbers(Y, "Y"))
    if targets.ndim != 2 or 0 in targets.shape:
        raise ValueError(
            f"Y must have a row for each of X's and a column for each target, but has shape {targets.shape}"
        )
    checked = np.nan_to_num(targets) if missing == "drop" else targets
    if not (checked.min() >= 0 and checked.max() <= 1):
        row, column = np.argwhere(~((checked >= 0) & (checked <= 1)))[0]
        raise ValueError(
            "Y must hold 0, 1 or proportions, "
            f"but is {describe(float(targets[row, column]))} at row {row}, column {column}"
        )
    return targets if targets.dtype.kind in "biuf" else targets.astype(float)


def as_proportions(Y: Any, request: Request) -> tuple[np.ndarray, Request]:
    """Return (the successes Y over the trials, the request with the trials as its weights).

    Under missing="drop", a proportion is NaN if its successes, its trials or its weight is missing.
    """
    successes = np.asarray(to_numbers(Y, "Y"))
    if successes.ndim != 2 or not successes.size:
        return successes, request
    trials = np.asarray(to_numbers(request.trials, "trials"))
    weight = np.asarray(to_numbers(1 if request.sample_weight is None else request.sample_weight, "sample_weight"))
    is_missing = np.zeros(successes.shape, bool)
    if request.missing == "drop":
        is_missing = np.isnan(successes + trials.reshape(-1, 1) + weight.reshape(-1, 1))
        successes = np.where(is_missing, 0, successes)
        trials = np.where(np.isnan(trials), 0, trials)
        weight = np.where(np.isnan(weight), 0, weight)
    counts = [Counts.of(column, trials, weight) for column in successes.T]
    proportions = np.where(is_missing, np.nan, np.stack([each.proportions for each in counts], 1))
    return proportions, replace(request, trials=None, sample_weight=counts[0].weight)


def placeholder_labels(targets: np.ndarray) -> np.ndarray:
    """Return a placeholder y, so that the rows can be read as for one fit. It is NaN where every target is missing."""
    if targets.dtype.kind != "f":
        return np.full(len(targets), 0.5)
    return np.where(np.isnan(targets).all(1), np.nan, 0.5)


def target_variant(targets: np.ndarray, rows: Observations, indices: np.ndarray) -> Variant:
    """Return the labels of the targets with some consecutive `indices`. A missing label has no weight."""
    members = np.arange(len(indices))
    columns = targets[:, indices[0] : indices[-1] + 1]
    if targets.dtype.kind != "f":
        return Variant.of(members, labels=columns.astype(np.int8).T)
    labels = columns.astype(float).T
    is_missing = np.isnan(labels)
    if not is_missing.any():
        return Variant.of(members, labels=labels)
    return Variant.of(members, labels=np.where(is_missing, 0, labels), counts=~is_missing * rows.weights())
