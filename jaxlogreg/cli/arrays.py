"""Files that hold a matrix: NumPy's, and LIBSVM's."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jaxlogreg.inputs.encoding import Encoding
from jaxlogreg.inputs.numbers import some_of, to_array
from jaxlogreg.interface.text import unknown

_LIBSVM_SUFFIXES = (".libsvm", ".svm", ".svmlight")
ARRAY_SUFFIXES = (".npy", ".npz", *_LIBSVM_SUFFIXES)
MOST_LIBSVM_COLUMNS = 20_000_000


@dataclass(frozen=True)
class Arrays:
    X: Any
    y: np.ndarray | None
    names: list[str] | None = None


def read_arrays(path: Path, target: str | None, known: Encoding | None) -> Arrays | pa.Table:
    """A table where the file names its columns. `known` is given for a prediction, which needs no target."""
    if path.suffix.lower() in _LIBSVM_SUFFIXES:
        return _read_libsvm(path, known)
    try:
        loaded = np.load(path, allow_pickle=False)
        arrays = {"X": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"{path} is not a whole NumPy file of numbers or text (pickled objects are never loaded)"
        ) from error
    if isinstance(loaded, np.ndarray) and loaded.dtype.names:
        arrays = {name: loaded[name] for name in loaded.dtype.names}
    if not isinstance(loaded, np.ndarray) or loaded.dtype.names:
        if arrays and all(array.ndim == 1 for array in arrays.values()):
            return pa.table({name: to_array(array, f"in {path}, {name!r}") for name, array in arrays.items()})
        matrices = [name for name, array in arrays.items() if array.ndim == 2 and name != (target or "y")]
        if len(matrices) != 1 and "X" not in matrices:
            raise ValueError(f"{path} should hold one matrix, or one named 'X', and it holds {some_of(list(arrays))}")
        if not known and (target or "y") not in arrays:
            raise ValueError(f"in {path}, {unknown('array', target or 'y', list(arrays))} Give one as --target.")
        return Arrays(arrays["X" if "X" in matrices else matrices[0]], None if known else arrays[target or "y"])
    return Arrays(loaded, None) if known else _split_off_target(path, loaded, target)


def _split_off_target(path: Path, matrix: np.ndarray, target: str | None) -> Arrays:
    if matrix.ndim != 2:
        raise ValueError(f"{path} should hold a matrix, and its shape is {matrix.shape}")
    if target is None or target not in map(str, range(-matrix.shape[1], matrix.shape[1])):
        raise ValueError(f"--target must number one of the {matrix.shape[1]} columns of {path}, from 0; -1 is the last")
    return Arrays(np.delete(matrix, int(target), axis=1), matrix[:, int(target)])


def _read_libsvm(path: Path, known: Encoding | None) -> Arrays:
    """Features are named by their indices. The fit's file decides whether those start at 0 or at 1.

    An index that the fit's file never used was always 0 there, so it has no coefficient and is left out.
    """
    from sklearn.datasets import load_svmlight_file

    try:
        X, y = load_svmlight_file(str(path), zero_based=True)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{path} is not a LIBSVM file: {error}") from error
    if known is None and X.shape[1] > MOST_LIBSVM_COLUMNS:
        raise ValueError(f"{path} has the index {X.shape[1] - 1:,}, and the limit is {MOST_LIBSVM_COLUMNS:,}")
    lowest = int(X.indices.min(initial=1))
    first = min(lowest, 1) if known is None or known.columns is None else int(known.columns[0].name != "0")
    stop = X.shape[1] if known is None else first + known.n_features
    if lowest < first and X.shape[1] < stop:  # and so every index may be one too low
        raise ValueError(f"{path} has the index 0, and the model's run from 1 to {stop - 1}: number them alike")
    X.resize(X.shape[0], stop)
    return Arrays(X[:, first:], y.astype(int) if (y % 1 == 0).all() else y, list(map(str, range(first, stop))))
