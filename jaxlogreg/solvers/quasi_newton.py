"""L-BFGS: a preconditioner, corrected by the last few steps and the changes in the gradient along them."""

from typing import NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, inner, matmul, put, xp
from jaxlogreg.control import repeat, when
from jaxlogreg.solvers.preconditioners.base import Preconditioner


class Memory(NamedTuple):
    """In the compact form of Byrd, Nocedal and Schnabel (1994). The newest pair takes the place of the oldest."""

    steps: Array  # (m, P), zero until filled
    changes: Array  # (m, P); each pair is scaled so that step · change = 1
    inverse: Array  # (m, m), of the triangle that holds each step's products with its own and later changes
    n_pairs: Array  # all that there have been
    scale: Array  # the inverse Hessian, before corrections, is scale M⁻¹

    @classmethod
    def empty(cls, size: int, theta: Array, scale: Array) -> "Memory":
        steps, changes, inverse = (np.zeros((size, width), theta.dtype) for width in (theta.size, theta.size, size))
        return cls(steps, changes, inverse, np.int32(0), xp.asarray(scale, dtype=theta.dtype))

    def after(self, step: Array, change: Array, preconditioner: Preconditioner, smooth: bool) -> "Memory":
        """It may write over this memory."""
        curvature = inner(step, change)
        if (
            preconditioner.is_hessian and not smooth
        ):  # its inverse says little about the few coefficients that L1 lets move
            scale = inner(step, preconditioner.times(step)) / curvature
        else:
            felt = change if smooth else change * (step != 0)
            scale = curvature / inner(felt, preconditioner.solve(felt))

        def with_the_pair() -> Memory:
            place, unit = self.n_pairs % len(self.steps), 1 / xp.sqrt(curvature)
            new_step, new_change = unit * step.ravel(), unit * change.ravel()
            is_new = (place == np.arange(len(self.steps))).astype(step.dtype)
            inverse = self.inverse * (1 - is_new) * (1 - is_new[:, None])  # the oldest is the first row and column
            column = is_new - matmul(inverse, matmul(self.steps, new_change))
            steps, changes = put(self.steps, place, new_step, True), put(self.changes, place, new_change, True)
            return Memory(
                steps, changes, inverse + column[:, None] * is_new, self.n_pairs + 1, xp.clip(scale, 0.01, 1e4)
            )

        return when((curvature > 0) & xp.isfinite(scale), with_the_pair, self)

    def solve(self, preconditioner: Preconditioner, gradient: Array) -> Array:
        """B⁻¹ gradient"""
        if not len(self.steps):
            return preconditioner.solve(gradient)
        flat = gradient.ravel()
        first = matmul(self.inverse, matmul(self.steps, flat))
        rest = self.scale * preconditioner.solve((flat - matmul(first, self.changes)).reshape(gradient.shape)).ravel()
        second = matmul(first - matmul(self.changes, rest), self.inverse)
        return (rest + matmul(second, self.steps)).reshape(gradient.shape)

    def curvature(self, preconditioner: Preconditioner) -> "Curvature":
        """B itself. Each pair adds its change's outer product, and removes what B said of its step."""
        size, shape = len(self.steps), preconditioner.diagonal.shape
        held = xp.minimum(self.n_pairs, size)

        def add_pair(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            i, added, removed = state
            step, change = (xp.take(part, (self.n_pairs - held + i) % size, axis=0) for part in self[:2])
            said = Curvature(preconditioner, self.scale, added, removed).times(step.reshape(shape)).ravel()
            curvature = inner(step, said)
            usable = (curvature > 0) & (i < held)
            said = said / xp.sqrt(xp.where(usable, curvature, 1))
            return i + 1, put(added, i, usable * change), put(removed, i, usable * said)

        most = int(held) if isinstance(held, np.integer) else size
        none = np.zeros((most, self.steps.shape[1]), self.steps.dtype)
        start: tuple[Array, Array, Array] = np.int32(0), none, none
        _, added, removed = repeat(most, add_pair, start, (self, preconditioner))
        return Curvature(preconditioner, self.scale, added, removed)


class Curvature(NamedTuple):
    """B = M / scale + addedᵀ added - removedᵀ removed"""

    preconditioner: Preconditioner
    scale: Array
    added: Array
    removed: Array

    def times(self, step: Array) -> Array:
        product, flat = self.preconditioner.times(step) / self.scale, step.ravel()
        if not len(self.added):
            return product
        correction = matmul(matmul(self.added, flat), self.added) - matmul(matmul(self.removed, flat), self.removed)
        return product + correction.reshape(step.shape)
