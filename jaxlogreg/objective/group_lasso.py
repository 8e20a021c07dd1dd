"""The group lasso (Yuan and Lin 2006), which sets whole groups of coefficients to zero."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, is_traced, nonzero, put, pytree, static, xp
from jaxlogreg.matrix.base import gather, scatter_sum
from jaxlogreg.members import dot, total
from jaxlogreg.objective.lasso import solve_damped
from jaxlogreg.objective.likelihoods import over_classes
from jaxlogreg.objective.penalty import Nonsmooth
from jaxlogreg.runtime.control import while_any

_MOST_NEWTON_STEPS = 100
_SOLVED, _NEARLY_SOLVED = 1e-11, 1e-5  # the error in a group's slope, as a share of its strength


@dataclass(frozen=True, eq=False)
class GroupLasso:
    """For `penalty=`: adds strength · Σ ‖w_g‖₂ over the groups g. For K > 2 classes a group spans all the classes.

    `groups` has a label for each feature. By default a group is a column of the data: for a frame, a category's
    levels. `strength` is one number, or one for each group in the sorted order of their labels.
    """

    strength: Any = 1.0
    groups: Any = None

    def on_features(self, columns: np.ndarray) -> Nonsmooth:
        """Return it for the solvers. `columns` numbers the column of the data that each feature is from."""
        for name, given in (("strength", self.strength), ("groups", self.groups)):
            if hasattr(given, "keys") and not all(key == place for place, key in enumerate(given.keys())):
                raise ValueError(f"{name} is read by position, and not by name: pass a list")
        try:
            labels = np.asarray(columns if self.groups is None else self.groups)
            names, group = np.unique(labels, return_inverse=True)
            strength = jnp.asarray(self.strength) if is_traced(self.strength) else np.asarray(self.strength, float)
        except (TypeError, ValueError) as error:
            raise ValueError(
                "strength must be numbers, and groups a sortable label for each feature, not traced"
            ) from error
        if labels.shape != columns.shape:
            raise ValueError(f"groups needs a label for each of {len(columns)} features, but has shape {labels.shape}")
        if strength.shape not in ((), names.shape):
            raise ValueError(
                f"strength must be one number, or one for each of {len(names)} groups, but has shape {strength.shape}"
            )
        return _Groups(1.0 * (strength[group] if strength.shape else strength), group.astype(np.int32) + 1, len(names))


@pytree
class _Groups(Nonsmooth):
    group: Array  # from 1, since the intercept's is 0
    n_groups: int = static()

    @property
    def name(self) -> str:
        return "group lasso"

    def value(self, w: Array) -> Array:
        return dot(self.gradient(w), w)

    def change(self, w: Array, step: Array) -> Array:
        lengths = self._length(w) + self._length(w + step)
        return total(self.strength * step * (2 * w + step) / nonzero(lengths))

    def gradient(self, w: Array) -> Array:
        squares = self._total(w * w)
        return (squares > 0) * self.strength * w / xp.sqrt(nonzero(squares))

    def least_slope(self, w: Array, slope: Array) -> Array:
        beyond = xp.maximum(1 - self.strength / nonzero(self._length(slope)), 0)
        return xp.where(self._length(w) > 0, slope + self.gradient(w), beyond * slope)

    def proximal_step(self, w: Array, step: Array, curvature: Array) -> Array:
        """A group goes to r force / (r curvature + strength), where r is its own length there.

        Newton's method finds r from below, as for a trust region (Moré and Sorensen 1983).
        """
        force, strength = curvature * (w + step), nonzero(self.strength)
        moves = (self._length(force) > self.strength) & (self.strength > 0)

        def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            count, length, _ = state
            shrink = 1 / (length * curvature + strength)
            squares = (force * shrink) ** 2
            squared = self._total(squares)
            excess = xp.where(moves, xp.sqrt(squared) - 1, 0)
            length = length + squared * excess / nonzero(self._total(squares * curvature * shrink))
            return count + 1, length, xp.where(excess > 0, excess, 0).max()

        close = np.finfo(force.dtype).eps ** 0.5  # before a step that doubles the digits
        start = improve((np.int32(0), 0 * self.strength, 0))
        length = while_any(lambda state: (state[0] < _MOST_NEWTON_STEPS) & (state[2] > close), start, improve)[1]
        shrunk = step - (w + step) * self.strength / (length * curvature + strength)
        return xp.where(moves | (self.strength == 0), shrunk, -w)

    def needless_shift(self, w: Array, mean: Array, l2: Array) -> Array:
        """A group spans the classes, and is shortest when it sums to zero over them."""
        return mean

    def entry_ratio(self, slope: Array) -> Array:
        return self._length(slope) / self.strength

    def exact_step(self, w: np.ndarray, slope: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        strength, group = (np.broadcast_to(part, w.shape).ravel() for part in (self.strength, self.group))
        in_group = (group == np.unique(group[strength > 0])[:, None]).astype(float)
        return _AsRidges(matrix, slope.ravel(), w.ravel(), in_group, (in_group * strength).max(1, initial=0)).step()

    def response(self, w: Array, curvature: Array, forces: Array) -> Array:
        """Return it by Sherman and Morrison's formula. A group along u has the Hessian (I - u uᵀ) strength / length."""
        length = nonzero(self._length(w))
        unit, bend = w / length, self.strength / length
        own, along = forces / (curvature + bend), unit / (curvature + bend)
        return own + along * bend * self._total(unit * own) / nonzero(self._total(curvature * unit * along))

    def with_companions(self, chosen: Array) -> Array:
        return self._total(1.0 * chosen) > 0

    def _total(self, by_entry: Array) -> Array:
        """Return, for each column, the sum over its group and over classes."""
        group = self.group[0, 0]
        return gather(scatter_sum(over_classes(by_entry), group, self.n_groups + 1), group)

    def _length(self, w: Array) -> Array:
        return xp.sqrt(self._total(w * w))


class _AsRidges(NamedTuple):
    """strength ‖w‖ is the least, over v ≥ 0, of (‖w‖² / v + strength² v) / 2: a ridge, with a variance for each group.

    What remains after solving for w is smooth and convex in the variances, and Newton's method finds them.
    """

    matrix: np.ndarray
    slope: np.ndarray
    w: np.ndarray
    in_group: np.ndarray  # (groups, P), of 0 and 1
    strength: np.ndarray  # of each group

    def step(self) -> np.ndarray:
        variances = np.sqrt(self.in_group @ self.w**2) / self.strength
        at, error, last_error = self._at(variances), np.inf, np.inf
        for _ in range(_MOST_NEWTON_STEPS):
            ratios = np.sqrt(self.in_group @ at.slope**2) / self.strength
            error = np.where(variances > 0, abs(ratios - 1), ratios - 1).max(initial=0)
            if error <= _SOLVED or last_error / 2 <= error <= _NEARLY_SOLVED:  # then only rounding is left
                break
            for target in self._targets(variances, ratios, at):
                if (found := self._at(target)).value <= at.value + 1e-14 * at.size:
                    break
            else:
                break
            variances, at, last_error = target, found, error
        return at.step if error <= _NEARLY_SOLVED else at.step + np.nan

    def _at(self, variances: np.ndarray) -> "_Ridge":
        variance, penalised = variances @ self.in_group, self.in_group.any(0)
        free = np.flatnonzero(np.where(penalised, variance > 0, self.matrix.diagonal() > 0))
        precision = penalised / np.where(variance > 0, variance, np.inf)
        step = np.where(penalised & (variance == 0), -self.w, 0)
        system = self.matrix[np.ix_(free, free)] + np.diag(precision[free])
        step[free] = -solve_damped(system, (self.slope + self.matrix @ step + precision * self.w)[free])
        product = self.matrix @ step
        terms = [
            step @ (self.slope + product / 2),
            precision @ (self.w + step) ** 2 / 2,
            self.strength**2 @ variances / 2,
        ]
        size = np.abs(terms).sum() + abs(step) @ abs(self.matrix) @ abs(step) / 10
        # The ridge balances the slope of a free group, and gives it without the cancellation that alike columns cause.
        slope = np.where(precision > 0, -precision * (self.w + step), self.slope + product)
        return _Ridge(step, slope, sum(terms), size, precision, free, system)

    def _targets(self, variances: np.ndarray, ratios: np.ndarray, at: "_Ridge") -> Iterator[np.ndarray]:
        """Yield Newton's step on 1 / entry ratio, nearly linear in a variance; then on the value, ever shorter."""
        from scipy.optimize import nnls  # slow to load

        moving = np.flatnonzero((variances > 0) | (ratios > 1))
        slopes = self.in_group[moving] * at.slope
        product = slopes @ self.matrix
        responses = solve_damped(at.system, product[:, at.free].T)
        hessian = product @ slopes.T - product[:, at.free] @ responses
        is_free = variances[moving] > 0
        hessian[is_free] = (slopes * at.precision)[is_free][:, at.free] @ responses  # the same, with no difference
        hessian[:, is_free] = hessian[is_free].T
        least = 1e-14 * (product * slopes).sum(1) * ~is_free
        units = np.sqrt(np.maximum(hessian.diagonal(), least) + np.finfo(float).tiny)
        values, vectors = np.linalg.eigh(np.nan_to_num(hessian / units / units[:, None], posinf=0, neginf=0))
        root = np.sqrt(np.maximum(values, 1e-12))[:, None] * vectors.T
        ratio, squared = ratios[moving], self.strength[moving] ** 2
        for force, shares in ((ratio**2 * (ratio - 1), [1.0]), ((ratio**2 - 1) / 2, 0.5 ** np.arange(30))):
            wanted = root @ (units * variances[moving]) + (root @ (squared * force / units)) / np.maximum(values, 1e-12)
            if np.isfinite(wanted).all():
                target = put(np.zeros_like(variances), moving, nnls(root, wanted, maxiter=50 * len(moving))[0] / units)
                yield from (target if share == 1 else variances + share * (target - variances) for share in shares)


class _Ridge(NamedTuple):
    step: np.ndarray
    slope: np.ndarray  # of the quadratic, after the step
    value: float
    size: float  # of the value's terms
    precision: np.ndarray  # the ridge on each entry
    free: np.ndarray  # the entries that were solved for,
    system: np.ndarray  # and their matrix
