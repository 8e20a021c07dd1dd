"""L-BFGS: a metric, corrected by the last few steps and the changes in the gradient along them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, inner, matmul, put, solve_triangular, xp
from jaxlogreg.control import select, while_loop
from jaxlogreg.solvers.metrics.base import Metric


class Memory(NamedTuple):
    steps: Array  # (m, P), oldest first, and zero until filled
    changes: Array  # (m, P); each pair is scaled so that step · change = 1
    scale: Array  # the inverse Hessian, before corrections, is scale M⁻¹

    @classmethod
    def empty(cls, size: int, theta: Array, scale: Array) -> "Memory":
        zeros = xp.broadcast_to(0 * theta.ravel()[0], (size, theta.size))
        return cls(zeros, zeros, xp.asarray(scale, dtype=theta.dtype))

    def after(self, step: Array, change: Array, metric: Metric, smooth: bool) -> "Memory":
        curvature = inner(step, change)
        if metric.is_hessian and not smooth:  # its inverse says little about the few coefficients that L1 lets move
            scale = inner(step, metric.times(step)) / curvature
        else:
            felt = change if smooth else change * (step != 0)
            scale = curvature / inner(felt, metric.solve(felt))
        steps, changes = (
            xp.concatenate([old[1:], new.reshape(1, -1) / xp.sqrt(curvature)])
            for old, new in ((self.steps, step), (self.changes, change))
        )
        return select((curvature > 0) & xp.isfinite(scale), Memory(steps, changes, xp.clip(scale, 0.01, 1e4)), self)

    def solve(self, metric: Metric, gradient: Array) -> Array:
        """B⁻¹ gradient: the two loops of L-BFGS, written as two triangular systems."""
        if not len(self.steps):
            return metric.solve(gradient)
        steps, changes, flat = self.steps, self.changes, gradient.ravel()
        triangle = xp.triu(matmul(steps, changes.T), 1) + np.eye(len(steps), dtype=flat.dtype)
        first = solve_triangular(triangle, matmul(steps, flat), lower=False)
        rest = self.scale * metric.solve((flat - matmul(first, changes)).reshape(gradient.shape)).ravel()
        second = solve_triangular(triangle.T, first - matmul(changes, rest), lower=True)
        return (rest + matmul(second, steps)).reshape(gradient.shape)

    def multiplier(self, metric: Metric) -> Callable[[Array], Array]:
        """step -> B step. Each pair adds its change's outer product, and removes what B said of its step."""
        size, shape = len(self.steps), metric.diagonal.shape

        def times(step: Array, added: Array, removed: Array) -> Array:
            flat = step.ravel()
            correction = matmul(matmul(added, flat), added) - matmul(matmul(removed, flat), removed)
            return metric.times(step) / self.scale + correction.reshape(shape)

        def add_pair(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            i, added, removed = state
            step = xp.take(self.steps, i, axis=0)
            said = times(step.reshape(shape), added, removed).ravel()
            curvature = inner(step, said)
            usable = curvature > 0
            change, said = xp.take(self.changes, i, axis=0), said / xp.sqrt(xp.where(usable, curvature, 1))
            return i + 1, put(added, i, usable * change), put(removed, i, usable * said)

        if not size:
            return metric.times
        _, added, removed = while_loop(
            lambda state: state[0] < size, add_pair, (np.int32(0), 0 * self.steps, 0 * self.steps)
        )
        return lambda step: times(step, added, removed)
