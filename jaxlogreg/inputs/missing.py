"""`missing="drop"`: finding the incomplete rows of any input, and leaving them out of all."""

import functools
from typing import Any

import numpy as np
import scipy.sparse

from jaxlogreg.inputs.features import in_narwhals, is_frame
from jaxlogreg.inputs.labels import is_missing
from jaxlogreg.inputs.numbers import to_array


def check_missing(missing: str) -> None:
    if missing not in ("error", "drop"):
        raise ValueError(f"missing must be 'error' or 'drop', but is {missing!r}")


def complete_rows(**inputs: Any) -> np.ndarray:
    """Whether each row has a value in all the inputs. One that is None, or one number, has all."""
    gaps = {name: _incomplete(value, name) for name, value in inputs.items() if _has_rows(value)}
    if len(set(map(len, gaps.values()))) > 1:
        raise ValueError(
            "the rows differ in number: " + ", ".join(f"{name} has {len(of)}" for name, of in gaps.items())
        )
    return ~functools.reduce(np.logical_or, gaps.values())


def rows_kept(value: Any, kept: np.ndarray) -> Any:
    if not _has_rows(value) or kept.all():
        return value
    if is_frame(value):
        return in_narwhals(value)[np.flatnonzero(kept)].to_native()
    if scipy.sparse.issparse(value):
        return scipy.sparse.csr_array(value)[kept]
    return _as_array(value, "the data")[kept]


def _has_rows(value: Any) -> bool:
    return value is not None and not np.isscalar(value) and getattr(value, "ndim", 1) > 0


def _as_array(value: Any, name: str) -> Any:
    """NumPy would spell a NaN among words "nan"."""
    if isinstance(value, np.ndarray):
        return value
    array = to_array(value, name)
    return np.asarray(value, object) if array.dtype.kind == "U" else array


def _incomplete(value: Any, name: str) -> np.ndarray:
    if is_frame(value):
        from jaxlogreg.inputs.frames import Frame

        return Frame(value).incomplete()
    if scipy.sparse.issparse(value):
        entries = scipy.sparse.coo_array(value)
        return np.bincount(entries.row[np.isnan(entries.data)], minlength=value.shape[0]) > 0
    array = _as_array(value, name)
    if array.dtype.kind == "O":
        gaps = np.vectorize(is_missing, otypes=[bool])(array)
    else:
        gaps = np.ma.filled(array != array, True) if np.ma.isMaskedArray(array) else array != array
    return np.asarray(gaps.any(tuple(range(1, gaps.ndim))))
