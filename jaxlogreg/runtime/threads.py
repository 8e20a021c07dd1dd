"""Using the host's cores. XLA runs a loop over small blocks on one, so ranges of blocks go to threads."""

import contextvars
import functools
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

import scipy.linalg  # noqa: F401 (it brings a BLAS of its own)
from threadpoolctl import ThreadpoolController

from jaxlogreg.runtime.scopes import Scope

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 256
_BLAS = ThreadpoolController().select(user_api="blas")
_abandoned: contextvars.ContextVar[threading.Event] = contextvars.ContextVar("abandoned")
_limiting = threading.Lock()


def cpu_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads(function: Callable[[T], R], items: Sequence[T], workers: int) -> Iterator[R]:
    """Return `map(function, items)`, on threads that have the caller's context and its JAX settings.

    The caller's thread takes items too, so a call from within another never waits for a free thread.
    """
    if workers == 1 or len(items) == 1:
        return map(function, items)
    results: dict[int, R] = {}
    places, abandoned = itertools.count(), threading.Event()

    def work(_: None) -> None:
        while not abandoned.is_set() and (place := next(places)) < len(items):
            results[place] = function(items[place])

    token = _abandoned.set(abandoned)
    helpers: list[Future[None]] = []
    try:
        helpers += (_start(work, None) for _ in range(min(workers, len(items)) - 1))
        work(None)
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    finally:
        abandoned.set()
        wait([helper for helper in helpers if not helper.cancel()])
        _abandoned.reset(token)
    return map(results.__getitem__, range(len(items)))


@functools.cache
def _pool() -> ThreadPoolExecutor:
    """Its threads start when first needed, and are kept: starting one costs as much as a small pass."""
    return ThreadPoolExecutor(_MOST_THREADS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def stop_if_abandoned() -> None:
    """For long work under `map_in_threads`, where only the caller's thread hears Ctrl-C."""
    if (abandoned := _abandoned.get(None)) and abandoned.is_set():
        raise CancelledError


def map_overlapping(function: Callable[[T], R], items: Iterable[T], workers: int) -> Iterator[R]:
    """`map(function, items)`. The caller's thread goes on to the next item while `workers` others are in hand."""
    begun: deque[Future[R]] = deque()
    try:
        for item in items:
            if len(begun) == workers:
                yield begun.popleft().result()
            begun.append(_start(function, item))
        yield from (future.result() for future in begun)
    finally:
        wait(begun)


def _start(function: Callable[[T], R], item: T) -> Future[R]:
    """Start `function(item)` in another thread, which is given the caller's context variables and JAX settings."""
    try:
        return _pool().submit(contextvars.copy_context().run, Scope.current().bind(function), item)
    except RuntimeError:  # once the main thread has ended, Python gives no more work to other threads
        done: Future[R] = Future()
        done.set_result(function(item))
        return done


@contextmanager
def quiet_blas() -> Iterator[None]:
    """Hold NumPy's algebra to one thread. Its idle threads spin, and would halve the speed of the next pass.

    Of fits that overlap, only the first does so: threadpoolctl lets only the thread that set a limit lift it.
    """
    if not _limiting.acquire(blocking=False):
        yield
        return
    try:
        with _BLAS.limit(limits=1):
            yield
    finally:
        _limiting.release()
