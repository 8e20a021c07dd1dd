"""Using the host's cores. XLA runs a loop over small blocks on one, so ranges of blocks go to threads."""

import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import jax
from threadpoolctl import ThreadpoolController

T = TypeVar("T")
R = TypeVar("R")

_lock = threading.Lock()
_blas_limits: list[Any] = []  # one for each fit in progress


def cpu_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads(function: Callable[[T], R], items: Sequence[T], workers: int) -> list[R]:
    """`[function(item) for item in items]`, under the caller's float64 setting, which JAX keeps by thread."""
    if workers == 1 or len(items) == 1:
        return [function(item) for item in items]
    x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]

    def run(item: T) -> R:
        with jax.enable_x64(x64):
            return function(item)

    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(run, items))


@contextmanager
def quiet_blas() -> Iterator[None]:
    """One thread for NumPy's algebra. Its idle threads spin, and would halve the speed of the next pass."""
    with _lock:
        _blas_limits.append(_controller().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _lock:  # last in, first out, in whatever order concurrent fits end
            _blas_limits.pop().restore_original_limits()


@functools.cache
def _controller() -> Any:
    return ThreadpoolController()
