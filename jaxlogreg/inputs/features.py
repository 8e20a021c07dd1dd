"""X, in whatever form it comes."""

from typing import Any

import numpy as np
import scipy.sparse

from jaxlogreg.data.hosts import Gather, alone
from jaxlogreg.inputs.encoding import Encoding
from jaxlogreg.inputs.numbers import describe, is_frame, to_numbers
from jaxlogreg.matrix.host import HostMatrix, first_non_finite


def learn_features(X: Any, categorical: Any = None, gather: Gather = alone) -> tuple[HostMatrix, Encoding]:
    """X for a fit, and the encoding that later rows must follow."""
    if is_frame(X):
        from jaxlogreg.inputs.frames import Frame, choose_encoding

        frame = Frame(X)
        encoding = choose_encoding(gather((frame.survey(categorical), frame.n_rows)), categorical)
        return frame.matrix(encoding), encoding
    if categorical is not None:
        raise ValueError("categorical names columns of a data frame, and X is an array")
    matrix = _read_matrix(X)
    return matrix, Encoding(int(matrix.shape[1]))


def read_features(X: Any, encoding: Encoding, first_row: int = 0) -> HostMatrix:
    """X for a model that has an encoding."""
    if encoding.formula:
        from jaxlogreg.inputs.formula import design
        from jaxlogreg.inputs.frames import Frame

        matrix = design(encoding.formula, Frame(X, first_row))
    elif is_frame(X):
        from jaxlogreg.inputs.frames import Frame

        matrix = Frame(X, first_row).matrix(encoding)
    elif any(column.levels for column in encoding.columns or ()):
        raise ValueError("the model has categories, so X must be a data frame with the columns of the fit")
    else:
        matrix = _read_matrix(X)
    if matrix.shape[1] != encoding.n_features:
        raise ValueError(f"X has {matrix.shape[1]} columns, and the model has {encoding.n_features} features")
    return matrix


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
        raise ValueError(f"X must be finite, but is {describe(value)} at row {first_row + row}, column {name}")


def _read_matrix(X: Any) -> HostMatrix:
    if type(X).__module__.startswith("jax.experimental.sparse"):
        X = (X.to_bcoo() if hasattr(X, "to_bcoo") else X).sum_duplicates().update_layout(n_batch=0, n_dense=0)
        real = np.asarray(X.indices[:, 0]) < X.shape[0]  # the rest is padding
        X = scipy.sparse.coo_array((np.asarray(X.data)[real], tuple(np.asarray(X.indices)[real].T)), shape=X.shape)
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
