"""Checksums of a stream: sums over rows of integers, so that neither their order nor the chunks' sizes matter."""

import zlib

import numpy as np
import scipy.sparse

from jaxlogreg.inputs.labels import Labels
from jaxlogreg.matrix.host import Codes, HostMatrix


def checksum(X: HostMatrix, labels: Labels, weight: np.ndarray | None) -> int:
    """Each row is hashed with its label and its weight, so that a change of partners shows."""
    if scipy.sparse.issparse(X):
        entries = _mixed(_bits(X.data.astype(float))) * (_mixed(X.indices.astype(np.uint64) + 1) | 1)
        by_row = scipy.sparse.csr_array((entries, X.indices, X.indptr), X.shape).sum(1)
    else:
        by_row = _mixed(_hashes(X.numbers)) + _hashes(X.codes) if isinstance(X, Codes) else _hashes(X)
    marks = _hashes(labels.codes) if labels.codes.ndim == 2 else _marks(labels)
    return int(_mixed(_mixed(_mixed(by_row) + marks) + _weights(weight, len(marks))).sum())


def _hashes(numbers: np.ndarray) -> np.ndarray:
    """Of each row, 32 bits at a time: in 64, the few that a float such as 1.0 sets would overflow."""
    words = np.ascontiguousarray(numbers).view(np.uint32)
    return np.einsum("nd,d->n", words, _mixed(np.arange(1, words.shape[1] + 1, dtype=np.uint64)) | 1)


def _mixed(bits: np.ndarray) -> np.ndarray:
    """So that each bit bears on all the others."""
    for _ in range(2):
        bits = (bits ^ (bits >> 32)) * np.uint64(0x9E3779B97F4A7C15)
    return bits ^ (bits >> 32)


def _marks(labels: Labels) -> np.ndarray:
    if labels.are_proportions or labels.values.dtype.kind in "biuf":
        return _bits((labels.codes if labels.are_proportions else labels.values[labels.codes]).astype(float))
    return np.array([zlib.crc32(str(label).encode()) for label in labels.values], np.uint64)[labels.codes]


def _weights(weight: np.ndarray | None, n_rows: int) -> np.ndarray:
    return _bits(np.ones(n_rows) if weight is None else weight)


def _bits(numbers: np.ndarray) -> np.ndarray:
    return numbers.view(f"u{numbers.itemsize}")
