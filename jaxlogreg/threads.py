"""Running compiled code on several cores. XLA runs a loop over small blocks on one."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax

T = TypeVar("T")
R = TypeVar("R")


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
