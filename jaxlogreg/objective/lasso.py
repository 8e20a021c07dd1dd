"""The L1 penalty, and its exact step, which serves any penalty that is piecewise linear in each coefficient."""

import numpy as np
from scipy.linalg import lapack

from jaxlogreg.arrays import Array, pytree, xp
from jaxlogreg.members import total
from jaxlogreg.objective.penalty import Nonsmooth

_MOST_SOLVES = 200  # from a warm start it takes a few, so beyond this it is cycling on rounding errors
_LEAST_ENTERING = 8  # at once; with more free coefficients, as many may enter as there are
_LENGTHS = 0.5 ** np.arange(12)  # of a move; to stop at each corner in turn could take hundreds of solves
_NONE = np.arange(0)
_DAMPINGS = (0, 1e-12, 1e-9, 1e-6, 1e-4)  # of the diagonal, tried in turn


@pytree
class Lasso(Nonsmooth):
    """Σ strength |w|"""

    @property
    def name(self) -> str:
        return "l1"

    def value(self, w: Array) -> Array:
        return total(self.strength * w * xp.sign(w))  # |w|, with a slope of 0 at 0

    def change(self, w: Array, step: Array) -> Array:
        return total(self.strength * xp.where(w * (w + step) > 0, xp.sign(w) * step, abs(w + step) - abs(w)))

    def gradient(self, w: Array) -> Array:
        return self.strength * xp.sign(w)

    def one_sided_slopes(self, w: Array) -> tuple[Array, Array]:
        """Return its derivatives from the left and from the right, which differ only at a corner."""
        return xp.where(w > 0, self.strength, -self.strength), xp.where(w < 0, -self.strength, self.strength)

    def next_corner(self, w: Array, move: Array) -> Array:
        """Return the first corner that each coefficient would meet, going the way of `move`, or else an infinity."""
        return np.where((w * move < 0) & (self.strength > 0), 0, np.copysign(np.inf, move))

    def least_slope(self, w: Array, slope: Array) -> Array:
        return slope + xp.clip(-slope, *self.one_sided_slopes(w))

    def proximal_step(self, w: Array, step: Array, curvature: Array) -> Array:
        reach = self.strength / curvature
        return xp.minimum(xp.maximum(-w, step - reach), step + reach)  # (w + s) - w would round a small step away

    def entry_ratio(self, slope: Array) -> Array:
        return abs(slope) / self.strength

    def exact_step(self, w: np.ndarray, slope: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """Guess which linear piece each coefficient is on, solve for the free ones by Cholesky, and mend the guess.

        This is the feature-sign search of Lee et al. (2007), with many coefficients entering at once. They do so only
        when the free ones have settled, since until then most of those that seem to want to would leave again.
        """
        shape, start, gradient = w.shape, w.ravel(), slope.ravel()
        at, step, slope, settled = start.copy(), np.zeros(w.size), gradient, False
        units = np.sqrt(np.maximum(matrix.diagonal(), 0))
        usable, units = units > 0, np.where(units > 0, units, np.inf)
        for _ in range(_MOST_SOLVES):
            left, right = (slope + side.ravel() for side in self.one_sided_slopes(at.reshape(shape)))
            free = (left == right) & (usable | (left != 0))
            entering = _NONE
            if settled and not len(entering := _entering(np.maximum(left, -right) - 1e-12 * abs(slope), units, free)):
                return step
            force = np.where(left > 0, left, right)  # the slope on the piece that leads downhill
            active, block, move = _solve_for_free(matrix, force, free, entering)
            if not np.isfinite(move).all():
                break
            if settled and len(active) == np.count_nonzero(free):  # only rounding asked for them
                return step

            moves = np.zeros(w.size)
            moves[active] = move
            corner = self.next_corner(at.reshape(shape), moves.reshape(shape)).ravel()[active]
            room = corner - at[active]
            if not (settled := not (abs(move) > abs(room)).any()):
                # Go at least to the first corner, and as far as is best, with each one held at any corner on its way.
                shares = abs(room / move)
                lengths = np.r_[first := np.nanmin(shares), _LENGTHS[first < _LENGTHS]][:, None]
                options = np.where(shares <= lengths, room, lengths * move)
                move = options[np.vecdot(options, force[active] + options @ block / 2).argmin()]
            step[active] = np.where(move == room, corner - start[active], step[active] + move)
            at[active] = np.where(move == room, corner, start[active] + step[active])
            slope = gradient + matrix @ step
        return step + np.nan


def _entering(excess: np.ndarray, units: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Return the held coefficients whose slope is the most in `excess` of what holds them."""
    excess = excess / units
    entering, most = np.flatnonzero((excess > 0) & ~free), max(_LEAST_ENTERING, int(np.count_nonzero(free)))
    return entering if len(entering) <= most else entering[np.argpartition(-excess[entering], most)[:most]]


def _solve_for_free(
    matrix: np.ndarray, force: np.ndarray, free: np.ndarray, entering: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return (the coefficients that move, their matrix, their move). One that would enter uphill is held after all."""
    count = np.count_nonzero(free)
    active = np.concatenate([np.flatnonzero(free), entering])
    while True:
        block, own_force = matrix.take(active, 0).take(active, 1), force[active]
        move = -solve_damped(block, own_force)
        if not (uphill := (own_force * move)[count:] > 0).any():
            return active, block, move
        active = np.concatenate([active[:count], active[count:][~uphill]])


def solve_damped(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Solve with the least damping that lets Cholesky through. Along a flat direction the move runs on to a corner."""
    if not len(vector):
        return vector
    for damping in _DAMPINGS:
        damped = matrix.copy()
        damped.flat[:: len(vector) + 1] *= 1 + damping
        _, solution, failed = lapack.dposv(damped.T, vector, lower=True, overwrite_a=True)
        if not failed:
            return np.asarray(solution)
    return vector + np.nan
