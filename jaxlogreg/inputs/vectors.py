"""A column of vectors, such as embeddings. The elements of a column "v" are the features "v[0]", "v[1]" and so on."""

import re
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def holds_vectors(kind: Any) -> bool:
    """Return whether an Arrow type is that of lists or tensors of numbers."""
    kind = getattr(kind, "storage_type", kind)
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return bool(is_list and (pa.types.is_floating(kind.value_type) or pa.types.is_integer(kind.value_type)))


def columns_of(features: Iterable[str], columns: Collection[str]) -> list[str]:
    """Return the column that holds each feature: "v" for "v[3]", if only "v" is among the `columns`."""
    known = set(columns)
    stems = ((name, re.sub(r"\[[0-9]+\]$", "", name)) for name in features)
    return [stem if stem in known and name not in known else name for name, stem in stems]


def elements(name: str, vectors: Any, length: int | None = None) -> dict[str, Any]:
    """Return each element's name -> its column, with NaN where the vector is missing. `length` is that of a fit."""
    vectors = getattr(vectors, "storage", vectors)
    present = np.asarray(vectors.is_valid())
    if not present.any():  # such a column may have come with any type
        vectors = pa.nulls(len(vectors), pa.list_(pa.float32()))
    if not holds_vectors(vectors.type):
        raise ValueError(f"column {name!r} must hold vectors of numbers, as at the fit, but holds {vectors.type}")
    lengths = sorted(pc.unique(pc.list_value_length(vectors)).drop_null().to_pylist())
    if len(lengths) > 1 or 0 in lengths:
        raise ValueError(f"column {name!r} must hold vectors of one length, and their lengths are {lengths[:8]}")
    if length is None and not lengths:
        raise ValueError(f"column {name!r} has nothing but missing values: leave it out")
    length = length or lengths[0]
    if lengths and lengths[0] != length:
        raise ValueError(f"the vectors in column {name!r} have length {lengths[0]}, and the fit's had length {length}")
    values = vectors.flatten().to_numpy(zero_copy_only=False).reshape(-1, length)
    by_element = np.full((length, len(vectors)), np.nan, np.result_type(values, np.float32))
    by_element[:, present] = values.T
    return {f"{name}[{place}]": pa.array(element) for place, element in enumerate(by_element)}


def incomplete_cells(column: Any) -> np.ndarray:
    """Return whether each cell of an Arrow column is missing, or is a vector with a missing element."""
    if not holds_vectors(column.type):
        return np.asarray(pc.is_null(column, nan_is_null=True), bool)
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    vectors = getattr(column, "storage", column)
    ends = np.cumsum(pc.list_value_length(vectors).fill_null(0))
    missing = np.flatnonzero(np.isnan(vectors.flatten().to_numpy(zero_copy_only=False)))
    gaps = np.array(vectors.is_null(), bool)
    gaps[np.searchsorted(ends, missing, side="right")] = True
    return gaps
