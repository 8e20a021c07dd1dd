"""One of many fits as a `Model`, for sweeps, resamples and targets alike."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxlogreg.fitting.finish import device_names
from jaxlogreg.inputs.dataset import Dataset
from jaxlogreg.interface.warning import warn
from jaxlogreg.model.model import Model
from jaxlogreg.model.predictor import Statistics
from jaxlogreg.scores.curves import curves_of
from jaxlogreg.solvers.status import UNUSABLE, Status
from jaxlogreg.sweeps.shared_data import SharedData


def model_of_member(fits: Any, member: Any, statistics: Statistics) -> Model:
    """Return the fit at one index of the arrays of a `SweepResult` or of `Fits`."""
    status, coef = Status(fits.status[member]), fits.coef[member]
    if status in (*UNUSABLE, Status.SEPARATED, Status.STALLED):
        warn(f"This fit ended as {status.name}, so its coefficients cannot be trusted.")
    n_contrasts = len(fits.classes) - 1
    n_coefficients = min(int(np.count_nonzero(coef)), n_contrasts * coef.shape[-1])
    return Model(
        coef=coef.copy(),
        intercept=fits.intercept[member].copy(),
        classes=fits.classes,
        status=status,
        steps=int(fits.steps[member]),
        objective=float(fits.objective[member]),
        statistics=replace(statistics, n_parameters=n_coefficients + (n_contrasts if statistics.intercept else 0)),
        _encoding=fits._encoding,
        _posterior="it is one of many fits; only a sweep's refit has one, given covariance=",
        best_step=None if fits.best_step is None else int(fits.best_step[member]),
        **curves_of(fits).of_member(member)._asdict(),
    )


def shared_statistics(shared_data: SharedData, dataset: Dataset) -> Statistics:
    """Return the statistics that all the fits have in common. The caller fills in each one's rows and description."""
    rows = shared_data.rows
    return replace(
        Statistics("", 0, 0, rows.intercept, 0, None, None, rows.placement.device_kind),
        devices=tuple(map(str, shared_data.devices)) or device_names(rows),
        dropped=dataset.dropped,
        offset=dataset.observations.offset is not None,
    )


def status_names(status: np.ndarray) -> np.ndarray:
    """Return an array of statuses as their names."""
    return np.array([each.name for each in Status])[status]
