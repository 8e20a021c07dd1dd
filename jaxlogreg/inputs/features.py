"""X, in whatever form it comes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse

from jaxlogreg.arrays import xp
from jaxlogreg.inputs.arrival import complete_rows
from jaxlogreg.inputs.encoding import Encoding
from jaxlogreg.inputs.labels import is_missing
from jaxlogreg.inputs.numbers import ABOUT_GAPS, describe, in_scipy, is_frame, to_numbers
from jaxlogreg.inputs.request import Request
from jaxlogreg.matrix.host import HostMatrix, first_non_finite
from jaxlogreg.runtime.processes import ALONE, Processes


def learn_features(X: Any, request: Request, weight: Any, processes: Processes = ALONE) -> tuple[HostMatrix, Encoding]:
    """Return X for a fit, and the encoding that later rows must follow."""
    by_position, modelled = not is_frame(X), request.missing == "indicator"
    if by_position and request.categorical is not None:
        raise ValueError("categorical names columns of a data frame, and X is an array: pass a frame")
    if by_position and not (modelled and any(processes.gather(not complete_rows(X=X).all()))):
        matrix = _read_matrix(X)
        return matrix, Encoding(int(matrix.shape[1]))
    from jaxlogreg.inputs.frames import Frame, choose_encoding, choose_fills

    X = as_frame(X)
    frame = Frame(X, choose_fills(processes.gather(Frame(X).tally_gaps(weight))) if modelled else {})
    surveys = processes.gather((frame.survey(request.categorical), frame.n_rows))
    encoding = replace(choose_encoding(surveys, request.categorical, frame.fills), by_position=by_position)
    return frame.matrix(encoding), encoding


def read_features(
    X: Any, encoding: Encoding, unseen: str = "error", missing: str = "error"
) -> tuple[HostMatrix, np.ndarray]:
    """Return X for a model that has an encoding, and flags on the rows that "nan" has made unusable."""
    X = _from_a_dict(X, encoding) if isinstance(X, Mapping) else X
    if not (encoding.formula or is_frame(X)) and any(column.levels for column in encoding.columns or ()):
        raise ValueError("the model has categories, so X must be a data frame with the columns of the fit")
    if encoding.fills and not encoding.formula and (encoding.by_position or not is_frame(X)):
        X = as_frame(_read_matrix(X), [column.name for column in encoding.inputs or ()])
    if encoding.formula or is_frame(X):
        from jaxlogreg.inputs.frames import Frame

        frame = Frame(X, encoding.fills, unseen, missing)
        if encoding.formula:
            from jaxlogreg.inputs.formula import design
        matrix, unusable = design(encoding, frame) if encoding.formula else frame.matrix(encoding), frame.unusable
    else:
        matrix, unusable = without_gaps(_read_matrix(X), missing)
    if matrix.shape[1] != encoding.n_features:
        raise ValueError(f"X has {matrix.shape[1]} columns, and the model has {encoding.n_features} features")
    return matrix, unusable


def column_of(X: Any, name: str) -> Any:
    """Return a column of a frame or a dict, with NaN for its gaps, or None if there is no such column."""
    if isinstance(X, Mapping):
        return np.atleast_1d(X[name]) if name in X else None
    if not is_frame(X):
        return None
    from jaxlogreg.inputs.frames import Frame

    return frame.with_gaps(name) if name in (frame := Frame(X)).names else None


def without_gaps(array: Any, missing: str) -> tuple[Any, np.ndarray]:
    """Under missing="nan", return the array with zeros for NaN, and flags on the rows that had any."""
    gaps = ~complete_rows(X=array) if missing == "nan" else np.zeros(array.shape[0], bool)
    if gaps.any() and scipy.sparse.issparse(array):
        return scipy.sparse.csr_array(
            (without_gaps(array.data, missing)[0], array.indices, array.indptr), array.shape
        ), gaps
    return xp.where(xp.isnan(array), 0, array) if gaps.any() else array, gaps


def as_frame(X: Any, names: list[str] | None = None) -> Any:
    """Return a frame as it is, and an array as a table whose columns are x0, x1, ... or `names`."""
    if is_frame(X):
        return X
    if scipy.sparse.issparse(in_scipy(X)):
        raise ValueError("missing='indicator' is for a frame or a dense array, and X is sparse: fill in its gaps first")
    import pyarrow

    columns = np.asarray(_read_matrix(X)).T
    if names and len(names) != len(columns):
        raise ValueError(f"X has {len(columns)} columns, and the model was fitted to {len(names)}")
    return pyarrow.table(list(columns), names or Encoding(len(columns)).feature_names)


def _from_a_dict(X: Mapping[Any, Any], encoding: Encoding) -> Any:
    """A dict of single values is one row, and one of lists is as many."""
    import pyarrow

    from jaxlogreg.inputs.vectors import columns_of

    given = {str(name): value for name, value in X.items()}
    wanted = {column.name for column in encoding.inputs or ()}
    vectors = set(columns_of(wanted, given)) - wanted
    used = {name: value for name, value in given.items() if name in wanted or name in vectors} or given
    return pyarrow.table({name: (_vectors if name in vectors else _cells)(value) for name, value in used.items()})


def _cells(value: Any) -> list[Any]:
    return [None if is_missing(cell) else cell for cell in (value if np.ndim(value) else [value])]


def _vectors(value: Any) -> list[np.ndarray | None]:
    """Return the rows of a value that is one vector, or is a list of vectors."""
    rows = value if np.iterable(value) and any(map(np.iterable, value)) else [value]
    return [np.asarray(row, float) if np.iterable(row) else None for row in rows]


def with_single_entries(X: HostMatrix) -> HostMatrix:
    """Return X with any repeated sparse entries added up, in a copy. Products need no such care, but squares do."""
    if scipy.sparse.issparse(X) and not X.has_canonical_format:
        X = X.astype(np.result_type(X.dtype, np.float32) if X.dtype.kind == "f" else float)
        X.sum_duplicates()
    return X


def refuse_non_finite(X: HostMatrix, encoding: Encoding, first_row: int = 0) -> None:
    """This costs a pass over X, so a fit calls it only once its own first pass has met a NaN."""
    if found := first_non_finite(X):
        row, column, value = found
        name = column if encoding.columns is None else repr(encoding.feature_names[column])
        hint = f". {ABOUT_GAPS}" if np.isnan(value) else ""
        raise ValueError(f"X must be finite, but is {describe(value)} at row {first_row + row}, column {name}{hint}")


def _read_matrix(X: Any) -> HostMatrix:
    X = in_scipy(X)
    matrix = X if scipy.sparse.issparse(X) else to_numbers(X, "X")
    if matrix.ndim != 2:
        raise ValueError(
            f"X must have two dimensions (rows, columns), but has shape {matrix.shape}; for one feature use X[:, None]"
        )
    if not scipy.sparse.issparse(matrix):
        return matrix
    if matrix.nnz >= 2**31:
        raise ValueError(f"X has {matrix.nnz:,} entries, and the limit in memory is 2**31 - 1: use fit_stream")
    matrix = scipy.sparse.csr_array(matrix)
    matrix.data = to_numbers(matrix.data, "X")
    return matrix
