"""Each row's cluster."""

from typing import Any

import numpy as np

from jaxlogreg.inputs.labels import Labels
from jaxlogreg.inputs.numbers import finite_numbers, to_array

_FEW = 20


def read_clusters(clusters: Any, n_rows: int) -> np.ndarray:
    """As numbers from 0. An ID may be a float."""
    ids = np.asarray(to_array(clusters, "clusters"))
    if ids.dtype.kind == "O" and all(isinstance(each, float | int) for each in ids.flat):
        ids = np.array(ids.tolist())
    if ids.dtype.kind == "f":
        clusters = np.unique(finite_numbers(ids, "clusters"), return_inverse=True)[1]
    codes = Labels.of(clusters, "clusters").codes
    if len(codes) != n_rows:
        raise ValueError(f"X has {n_rows} rows, but clusters has {len(codes)}")
    return codes


def few_clusters(codes: np.ndarray, weight: np.ndarray | None) -> list[str]:
    """The caveat, if they are few."""
    count = np.count_nonzero(np.bincount(codes, weight))
    if count < 2:
        raise ValueError("clusters has only one cluster, and cluster-robust errors need many")
    return [
        f"There are only {count} clusters. With fewer than about {_FEW}, errors by cluster tend to be too small."
    ] * int(count < _FEW)
