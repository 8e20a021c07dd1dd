"""Minibatches without a sort: each epoch's order is a keyed bijection of the row numbers."""

import math

import numpy as np

from jaxlogreg.arrays import Array, xp


def shuffled(places: Array, n_rows: int, seed: Array, epoch: Array) -> Array:
    """Return the rows at some `places` of an epoch's random order, without making that order.

    A Feistel network permutes the cells of a grid of nearly N. The few rows beyond the grid are reached by a second
    network, after the order has been reversed.
    """
    width = math.isqrt(n_rows)
    sides = np.uint32(width), np.uint32(n_rows // width)
    key = _hashed(_hashed(seed.astype(np.uint32)) + epoch.astype(np.uint32))
    at = places.astype(np.uint32) + 0 * key
    for _ in range(2):
        cell = [at // sides[1], _modulo(at, sides[1])]
        for side in (0, 1, 0, 1):
            key = _hashed(key + np.uint32(1))
            cell[side] = _modulo(cell[side] + _modulo(_hashed(cell[1 - side] ^ key), sides[side]), sides[side])
        at = np.uint32(n_rows - 1) - xp.where(at < sides[0] * sides[1], cell[0] * sides[1] + cell[1], at)
    return _modulo(at + key % np.uint32(n_rows), np.uint32(n_rows)).astype(np.int32)


def _modulo(numbers: Array, divisor: np.uint32) -> Array:
    """Return numbers % divisor. NumPy has vector code for the quotient, and not for the remainder."""
    return numbers - numbers // divisor * divisor


def _hashed(bits: Array) -> Array:
    """Return 32 bits, each of which depends on all those given."""
    for odd in (0x9E3779B1, 0x85EBCA77):
        bits = (bits ^ (bits >> 16)) * np.uint32(odd)
    return bits ^ (bits >> 16)
