"""The minimum of a quadratic plus an L1 penalty, exactly, where the quadratic's matrix is at hand.

It guesses the signs, solves for the nonzero coefficients by Cholesky, and mends the guess: the feature-sign
search of Lee et al. (2007), with many coefficients entering at once. From a warm start it takes a few solves.
"""

import numpy as np
import scipy.linalg

_MOST_SOLVES = 200
_LEAST_ENTERING = 8


def minimise_by_signs(matrix: np.ndarray, gradient: np.ndarray, theta: np.ndarray, l1: np.ndarray) -> np.ndarray:
    """The step s that minimises gradient · s + s · matrix s / 2 + l1 · |theta + s|, or NaN if it is not found."""
    step, slope, free, settled = np.zeros_like(theta), gradient, l1 == 0, False
    units = np.sqrt(np.maximum(matrix.diagonal(), 0))
    usable, units = units > 0, np.where(units > 0, units, 1)
    for _ in range(_MOST_SOLVES):
        at = theta + step
        excess = np.where((at == 0) & usable & ~free, abs(slope) - l1 * (1 + 1e-12), 0) / units
        entering = np.flatnonzero(excess > 0)
        if settled and not len(entering):
            return step
        signs = np.sign(at)
        if len(entering) > (most := max(_LEAST_ENTERING, int(np.count_nonzero(signs)))):
            entering = entering[np.argpartition(-excess[entering], most)[:most]]
        signs[entering] = -np.sign(slope[entering])
        while True:
            active = np.flatnonzero((signs != 0) | (free & usable))
            block, pull = matrix.take(active, 0).take(active, 1), (slope + l1 * signs)[active]
            move = -solve_damped(block, pull)
            backwards = (at[active] == 0) & (signs[active] * move < 0)
            if not backwards.any():
                break
            signs[active[backwards]] = 0
        if not np.isfinite(move).all():
            break
        if settled and not signs[entering].any():  # only rounding asked for them
            return step
        start = at[active]
        crossing = (start * (start + move) < 0) & ~free[active]
        if settled := not crossing.any():
            step[active] += move
        else:  # stop at the first zero, unless it is better to hold at zero all that would cross
            shares = np.where(crossing, -start / move, np.inf)
            moves = [np.where(shares <= share, -start, share * move) for share in (shares.min(), 1)]
            move = min(moves, key=lambda move: move @ (pull + block @ move / 2))
            step[active] = np.where(move == -start, -theta[active], step[active] + move)
        slope = gradient + matrix @ step
    return step + np.nan


def solve_damped(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """With the least damping that lets Cholesky through. Along a flat direction the move runs on to a zero."""
    if not len(vector):
        return vector
    for damping in (1e-12, 1e-9, 1e-6, 1e-4):
        damped = matrix.copy()
        damped.flat[:: len(vector) + 1] *= 1 + damping
        _, solution, failed = scipy.linalg.lapack.dposv(damped.T, vector, lower=True, overwrite_a=True)
        if not failed:
            return np.asarray(solution)
    return vector + np.nan
