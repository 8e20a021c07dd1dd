"""The columns of `fit_many`'s Y. Under missing="drop", each target leaves out the rows where it has a gap."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxlogreg.data.observations import Observations
from jaxlogreg.data.variant import Variant
from jaxlogreg.inputs.counts import Counts
from jaxlogreg.inputs.numbers import describe, to_numbers
from jaxlogreg.inputs.request import Request


def read_targets(Y: Any, missing: str) -> np.ndarray:
    """Return Y, (N, T), with NaN for any gaps that are to be dropped."""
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
    """Return (successes over trials, the request with the trials as weights). Gaps to be dropped stay NaN."""
    successes = np.asarray(to_numbers(Y, "Y"))
    if successes.ndim != 2 or not successes.size:
        return successes, request
    trials = np.asarray(to_numbers(request.trials, "trials"))
    weight = np.asarray(to_numbers(1 if request.sample_weight is None else request.sample_weight, "sample_weight"))
    gaps = np.zeros(successes.shape, bool)
    if request.missing == "drop":
        gaps = np.isnan(successes + trials.reshape(-1, 1) + weight.reshape(-1, 1))
        successes = np.where(gaps, 0, successes)
        trials, weight = (np.where(np.isnan(part), 0, part) for part in (trials, weight))
    counts = [Counts.of(column, trials, weight) for column in successes.T]
    proportions = np.where(gaps, np.nan, np.stack([each.proportions for each in counts], 1))
    return proportions, replace(request, trials=None, sample_weight=counts[0].weight)


def stand_in(targets: np.ndarray) -> np.ndarray:
    """Return a y with which to read the rows. It is missing only where every target is."""
    return np.where(np.isnan(targets).all(1), np.nan, 0.5) if targets.dtype.kind == "f" else np.full(len(targets), 0.5)


def target_variant(targets: np.ndarray, rows: Observations, run: np.ndarray) -> Variant:
    """Return the labels of a run of targets, with no weight on each one's gaps."""
    table = targets[:, run[0] : run[-1] + 1].astype(float if targets.dtype.kind == "f" else np.int8).T
    if table.dtype.kind != "f" or not (gaps := np.isnan(table)).any():
        return Variant.of(np.arange(len(run)), labels=table)
    return Variant.of(np.arange(len(run)), labels=np.where(gaps, 0, table), counts=~gaps * rows.weights())
