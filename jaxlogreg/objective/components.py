"""The leading principal components of X, which `solvers/preconditioners/low_rank.py` turns into a preconditioner."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxlogreg.arrays import Array, in_dtype, nonzero, orthonormal_rows, pytree
from jaxlogreg.data.block import Block, Data
from jaxlogreg.objective.params import shift_gradient, shift_origin
from jaxlogreg.objective.sums import column_moments
from jaxlogreg.runtime import costs

_LEAST_SHARE_ACROSS = 0.01  # of a column; one that lies almost wholly along the components has no variance to speak of


@pytree
class PrincipalComponents:
    """The R leading principal components of X / units, in the dtype of X. In those units the ridge is one number."""

    directions: Array  # (R, D), orthonormal
    variances: Array  # (R,): along each direction
    variances_across: Array  # (D,): of each column's part outside the directions, for each unit of that part's length
    column_variances: Array  # (D,)
    units: Array  # (D,)

    @classmethod
    def of(cls, data: Data, units: np.ndarray, rank: int) -> "PrincipalComponents | None":
        """Find the components from three passes over a sample of the rows, or return None if their sums overflow.

        This is Nyström's approximation C ≈ C Qᵀ (Q C Qᵀ)⁻¹ Q C, where the rows of Q span C times some random vectors.
        """
        n_features, eps = data.shape[1], np.finfo(data.placement.dtype).eps
        data = replace(data, variant=None)  # type: ignore[type-var]
        size = max(costs.LEAST_ROWS_FOR_COMPONENTS, costs.SAMPLED_ROWS_FOR_EACH_COLUMN * rank)
        if data.shape[0] >= costs.ROWS_FOR_EACH_SAMPLED_ROW * size:
            data = data.sampled(data.preview(size))
        sums, squares = (part[0, 0] for part in data.total(column_moments))
        weight = sums[-1]
        mean, mean_squares = data.intercept * sums[:-1] / weight, squares[:-1] / weight

        def covariance_times(vectors: np.ndarray) -> np.ndarray:
            on_centred_rows = shift_origin(np.pad(vectors / units, [(0, 0), (0, 1)]), -mean)
            product = data.total(_gram_times, on_centred_rows[None], gram=rank)[0]
            return shift_gradient(product, -mean)[:, :-1] / units / weight

        basis = np.eye(n_features)
        if rank < n_features:
            basis = orthonormal_rows(covariance_times(np.random.default_rng(0).standard_normal((rank, n_features))))
        image = covariance_times(basis)
        if not (np.isfinite(image).all() and np.isfinite(mean_squares).all()):
            return None
        variances, directions = _nystrom(basis, image, eps)

        column_variances = np.maximum(mean_squares - mean**2, 0) / units**2
        left_over = np.maximum(column_variances - variances @ directions**2, eps * column_variances)
        across = left_over / np.maximum(1 - (directions**2).sum(0), _LEAST_SHARE_ACROSS)
        return in_dtype(cls(directions, variances, across, column_variances, units), data.placement.dtype)


def _nystrom(basis: np.ndarray, image: np.ndarray, eps: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the variances and the directions of the approximation to C, given a `basis` Q and its `image` Q C."""
    core = (image @ basis.T + basis @ image.T) / 2
    if len(basis) == basis.shape[1]:
        variances, vectors = np.linalg.eigh(core)
        return np.maximum(variances, 0), vectors.T @ basis
    # Scaled to a unit diagonal, the core keeps its small variances beside some that are vastly larger.
    scales = np.sqrt(nonzero(core.diagonal()))
    values, vectors = np.linalg.eigh(core / scales / scales[:, None])
    is_resolved = values > eps * len(core)
    root = (vectors[:, is_resolved] / np.sqrt(values[is_resolved])).T / scales @ image  # C ≈ rootᵀ root
    variances, vectors = np.linalg.eigh(root @ root.T)
    directions = vectors.T @ root
    lengths = np.linalg.norm(directions, axis=1)
    return lengths**2, directions / nonzero(lengths)[:, None]


def _gram_times(block: Block, vectors: Array) -> Array:
    """Return Σ weight x xᵀ v for each of the (1, R, P) vectors."""
    return block.transposed_times(block.weight * block.times(vectors))
