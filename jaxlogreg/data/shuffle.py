"""Minibatches without a sort: each epoch's order is a keyed bijection of the row numbers."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.data.block import Choice


class Turn(NamedTuple):
    """Which minibatch each member is at. Every part is (M, 1, 1)."""

    seed: Array
    epoch: Array
    place: Array  # among the epoch's batches

    def choice(self, n_rows: int, size: int, dtype: np.dtype) -> Choice:
        """Return the batch's rows. Their sums, scaled by N / size, estimate the sums over all the rows."""
        indices = shuffled(self.place * size + np.arange(size, dtype=np.int32), n_rows, self.seed, self.epoch)
        return Choice(indices, np.full((1, 1, size), n_rows / size, dtype))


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
        cell = list(jnp.divmod(at, sides[1]))
        for side in (0, 1, 0, 1):
            key = _hashed(key + np.uint32(1))
            cell[side] = (cell[side] + _hashed(cell[1 - side] ^ key) % sides[side]) % sides[side]
        at = np.uint32(n_rows - 1) - jnp.where(at < sides[0] * sides[1], cell[0] * sides[1] + cell[1], at)
    at = (at + key % np.uint32(n_rows)) % np.uint32(n_rows)
    return jax.lax.optimization_barrier(at.astype(np.int32))  # or XLA would work it out again for each column


def _hashed(bits: Array) -> Array:
    """Return 32 bits, each of which depends on all those given."""
    for odd in (0x9E3779B1, 0x85EBCA77):
        bits = (bits ^ (bits >> 16)) * np.uint32(odd)
    return bits ^ (bits >> 16)
