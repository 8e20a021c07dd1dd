"""Labels and weights that are on an accelerator already. Only their totals come to the host."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.inputs.labels import MOST_CLASSES
from jaxlogreg.placement import Placement, Work
from jaxlogreg.programs import fetch, in_xla


def read_on_device(X: Any, y: Any, weight: Any) -> tuple[np.ndarray, np.ndarray, Array, int] | None:
    """(labels, the weight of each, each row's class index, rows with weight)

    None unless the labels are consecutive whole numbers and all is in order. The host then reads them, and says why.
    """
    given = [part for part in (X, y, weight) if part is not None]
    if not all(isinstance(part, jax.Array) and len(part.devices()) == 1 for part in given):
        return None
    placement = Placement.choose(y, Work(0, 0)).widest()
    real = all(part.shape == X.shape[:1] and part.dtype.kind in "biuf" for part in given[1:])
    if not (placement.accelerated and real and all(part.devices() == y.devices() for part in given)):
        return None
    with placement.arithmetic():
        low, high, in_order = fetch(in_xla(_survey, (), y, weight))
        if not (in_order and 0 < float(high) - float(low) < MOST_CLASSES and abs(float(low)) < 2**23):
            return None
        codes, *counts = in_xla(_count, (int(low), int(high) - int(low) + 1, placement.dtype), y, weight)
        totals, n_rows = fetch(counts)
    labels = np.arange(int(low), int(high) + 1).astype(float if y.dtype.kind == "f" else y.dtype)
    return (labels, totals.astype(float), codes, int(n_rows)) if totals.all() else None


def _survey(y: Array, weight: Array | None) -> tuple[Array, Array, Array]:
    whole = (y == jnp.round(y)).all() if y.dtype.kind == "f" else True
    return y.min(), y.max(), whole & (True if weight is None else (jnp.isfinite(weight) & (weight >= 0)).all())


def _count(low: int, n_classes: int, dtype: np.dtype, y: Array, weight: Array | None) -> tuple[Array, Array, Array]:
    codes = (y.astype(np.int32) - low).astype(np.int8 if n_classes < 128 else np.int32)
    weight = jnp.ones(len(y), np.int32) if weight is None else weight.astype(dtype)
    totals = jnp.where(codes == jnp.arange(n_classes, dtype=codes.dtype)[:, None], weight, 0).sum(1)
    return codes, totals, jnp.count_nonzero(weight)
