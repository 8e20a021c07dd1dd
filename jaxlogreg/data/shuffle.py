"""Minibatches without a sort: the order of each epoch is a keyed bijection of the row indices."""

import math

import numpy as np

from jaxlogreg.arrays import Array, xp


def shuffled(positions: Array, n_rows: int, seed: Array, epoch: Array) -> Array:
    """Return the indices of the rows at some `positions` in an epoch's random order, without forming the whole order.

    The indices are laid out on a nearly square grid, whose cells a Feistel network permutes. A few indices lie beyond
    the grid. So the order is then reversed, and a second network permutes those indices too.
    """
    side = math.isqrt(n_rows)
    sides = np.uint32(side), np.uint32(n_rows // side)
    key = _hashed(_hashed(seed.astype(np.uint32)) + epoch.astype(np.uint32))
    indices = positions.astype(np.uint32) + 0 * key  # broadcast against the key
    for _ in range(2):
        cell = [indices // sides[1], _modulo(indices, sides[1])]
        for axis in (0, 1, 0, 1):  # each round shifts one coordinate by a hash of the other
            key = _hashed(key + np.uint32(1))
            shift = _modulo(_hashed(cell[1 - axis] ^ key), sides[axis])
            cell[axis] = _modulo(cell[axis] + shift, sides[axis])
        on_the_grid = indices < sides[0] * sides[1]
        permuted = xp.where(on_the_grid, cell[0] * sides[1] + cell[1], indices)
        indices = np.uint32(n_rows - 1) - permuted
    rotation = key % np.uint32(n_rows)
    return _modulo(indices + rotation, np.uint32(n_rows)).astype(np.int32)


def _modulo(numbers: Array, divisor: np.uint32) -> Array:
    """Return numbers % divisor. NumPy has vector code for the quotient, and not for the remainder."""
    return numbers - numbers // divisor * divisor


def _hashed(bits: Array) -> Array:
    """Return a 32-bit hash, each bit of which depends on all the given bits."""
    for odd in (0x9E3779B1, 0x85EBCA77):
        bits = (bits ^ (bits >> 16)) * np.uint32(odd)
    return bits ^ (bits >> 16)
