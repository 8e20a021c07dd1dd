"""Cutting some items into consecutive chunks."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np


def in_chunks(items: Sequence[Any] | np.ndarray, length: int) -> list[Any]:
    """Return the items in consecutive chunks of at most `length`."""
    return [items[first : first + length] for first in range(0, len(items), length)]


def equal_chunk_size(total: int, most: int, n_workers: int = 1) -> int:
    """Return a size, up to `most`, that cuts `total` items into nearly equal chunks, equally many for each worker."""
    chunks_for_each_worker = math.ceil(total / (most * n_workers))
    return math.ceil(total / (n_workers * chunks_for_each_worker))
