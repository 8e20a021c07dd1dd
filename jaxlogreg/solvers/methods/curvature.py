"""The matrix B in a proximal step's model: a preconditioner plus a correction of low rank."""

from typing import NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, as_diagonal, diagonal_of, inverse_root, matmul, xp
from jaxlogreg.members import dot, flat
from jaxlogreg.objective.penalty import Nonsmooth
from jaxlogreg.objective.problem import Point
from jaxlogreg.runtime.control import upper_bound
from jaxlogreg.solvers.methods.lbfgs import Pairs
from jaxlogreg.solvers.preconditioners import Preconditioner


class Curvature(NamedTuple):
    """B = preconditioner / scale + Uᵀ diag(signs) U, for a few rows U."""

    preconditioner: Preconditioner
    scale: Array = np.ones((1, 1, 1), np.float32)
    rows: Array | None = None  # U, (M, r, Q)
    signs: Array | None = None  # (r,)

    @classmethod
    def corrected(cls, preconditioner: Preconditioner, pairs: Pairs) -> "Curvature":
        """Return L-BFGS's B = B₀ + YᵀY - WᵀC⁻¹W, where W = S B₀ + L Y and C = S B₀ Sᵀ + L Lᵀ.

        L_ij is s_i · y_j if pair i is newer than pair j, and otherwise 0.
        """
        size = pairs.inverse.shape[1]
        used = upper_bound(pairs.n_added, size)
        if not used:
            return cls(preconditioner, pairs.scale)
        age = (pairs.n_added - 1 - np.arange(used, dtype=np.int32)) % size
        steps, changes = (part[:, :used] * (age < pairs.n_added).mT for part in (pairs.steps, pairs.changes))
        products = preconditioner.times(steps.reshape(*steps.shape[:2], *preconditioner.diagonal.shape[1:]))
        products = products.reshape(steps.shape) / pairs.scale
        lower = matmul(steps, changes.mT) * (age.mT < age)
        inner = matmul(products, steps.mT) + matmul(lower, lower.mT)
        damping = 100 * np.finfo(inner.dtype).eps * diagonal_of(inner) + (diagonal_of(inner) <= 0)
        removed = matmul(inverse_root(inner + as_diagonal(damping)).mT, products + matmul(lower, changes))
        rows = xp.concatenate([changes, xp.where(xp.isfinite(removed), removed, 0)], axis=1)
        return cls(preconditioner, pairs.scale, rows, np.repeat(np.array([1, -1], np.float32), used))

    def times(self, step: Array) -> Array:
        """Return B step, (M, K, P)."""
        product = self.preconditioner.times(step[:, None])[:, 0] / self.scale
        if self.rows is None:
            return product
        return product + matmul(matmul(flat(step), self.rows.mT) * self.signs, self.rows).reshape(product.shape)


def model_decrease(point: Point, penalty: Nonsmooth, step: Array, product: Array) -> Array:
    """Return the decrease in the model gᵀd + dᵀBd / 2 + h(θ + d) along the step d, given the `product` B d."""
    return abs(dot(point.gradient + product / 2, step) + penalty.change(point.theta, step))
