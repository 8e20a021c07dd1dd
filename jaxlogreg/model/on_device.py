"""Predictions for an X that is on an accelerator, and stays there."""

from typing import Any

import jax
import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.data.block import Block, rows_first
from jaxlogreg.data.observations import ModelSpec, Observations, row_shards
from jaxlogreg.matrix.host import work_of
from jaxlogreg.objective.params import Params, shift_origin, to_theta
from jaxlogreg.placement import Placement
from jaxlogreg.programs import fetch


def log_odds_on_device(X: Any, params: Params) -> np.ndarray | None:
    """In the device's widest float, about a typical row. None if X is in host memory."""
    if not (isinstance(X, jax.Array) and len(X) and Placement.choose(X, work_of(X)).accelerated):
        return None
    return np.concatenate([_of_part(part, params) for part in [shard.data for shard in row_shards(X)] or [X]])


def _of_part(X: Array, params: Params) -> np.ndarray:
    spec = ModelSpec(Placement.choose(X, work_of(X)).widest(), len(params.coef) if params.coef.ndim == 2 else 2)
    with spec.placement.arithmetic():
        rows = Observations(X, jax.numpy.zeros(len(X), np.int8)).place(spec, padded=False)
        centre = rows.typical_row()
        return rows_first(fetch(rows.about(centre).per_row(Block.times, shift_origin(to_theta(params), centre))))
