"""Using the host's cores. XLA runs a loop over small blocks on one core, so ranges of blocks are given to threads."""

import contextvars
import functools
import itertools
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Generic, TypeVar

import scipy.linalg  # noqa: F401 (SciPy has a BLAS of its own, which must be loaded for `_BLAS` to find it)
from threadpoolctl import ThreadpoolController

from jaxlogreg.runtime.scopes import Scope

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 256
_BLAS = ThreadpoolController().select(user_api="blas")
_abandoned: contextvars.ContextVar[threading.Event] = contextvars.ContextVar("abandoned")
_sharers = contextvars.ContextVar("sharers", default=1)  # the threads among which the cores are divided
_limiting = threading.Lock()


def cpu_cores() -> int:
    """Return the number of cores that this process may use, or under `sharing_cores` this thread's share."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // _sharers.get())


@contextmanager
def sharing_cores(n_threads: int) -> Iterator[None]:
    """Divide the cores among some threads, whose work would otherwise take all of them in each."""
    token = _sharers.set(_sharers.get() * n_threads)
    try:
        yield
    finally:
        _sharers.reset(token)


class Pool(Generic[T]):
    """Some things, such as devices, of which a thread needs one to itself while it works."""

    def __init__(self, items: Sequence[T]) -> None:
        self.size = len(items)
        self._idle: queue.SimpleQueue[T] = queue.SimpleQueue()
        for item in items:
            self._idle.put(item)

    @contextmanager
    def borrowed(self) -> Iterator[T]:
        """Wait for an idle item, and give it back at the end of the block."""
        item = self._idle.get()
        try:
            yield item
        finally:
            self._idle.put(item)


def map_in_threads(function: Callable[[T], R], items: Sequence[T], workers: int) -> Iterator[R]:
    """Return `map(function, items)`, computed on threads that have the caller's context variables and JAX settings.

    The caller's thread is one of the workers, so a nested call never waits for a free thread.
    """
    if workers == 1 or len(items) == 1:
        return map(function, items)
    results: dict[int, R] = {}
    failures: list[BaseException] = []  # the first is the cause, and any later one may be only a CancelledError
    indices = itertools.count()  # shared by the workers, each of which takes the next index
    abandoned = threading.Event()

    def work(_: None) -> None:
        try:
            while not abandoned.is_set() and (index := next(indices)) < len(items):
                results[index] = function(items[index])
        except BaseException as error:
            failures.append(error)
            abandoned.set()

    token = _abandoned.set(abandoned)
    others: list[Future[None]] = []
    try:
        for _ in range(min(workers, len(items)) - 1):
            others.append(_start(work, None))
        work(None)
        wait([worker for worker in others if not worker.cancel()])
    finally:  # Ctrl-C may have ended that wait
        abandoned.set()
        wait([worker for worker in others if not worker.cancel()])
        _abandoned.reset(token)
    if failures:
        raise failures[0]
    return map(results.__getitem__, range(len(items)))


@functools.cache
def _pool() -> ThreadPoolExecutor:
    """Return the shared pool. Its threads are kept once started, since starting one costs as much as a small pass."""
    return ThreadPoolExecutor(_MOST_THREADS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def stop_if_abandoned() -> None:
    """Raise CancelledError if the enclosing `map_in_threads` has met an exception, in any of its threads.

    Only the caller's thread receives Ctrl-C, so long work on the other threads should call this from time to time.
    """
    abandoned = _abandoned.get(None)
    if abandoned is not None and abandoned.is_set():
        raise CancelledError


def map_overlapping(function: Callable[[T], R], items: Iterable[T], workers: int) -> Iterator[R]:
    """Yield `map(function, items)`. The caller's thread reads the next item while up to `workers` are computed."""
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
    """Limit NumPy's BLAS to one thread. Its idle threads spin, and would halve the speed of the next pass.

    If fits overlap, only the first sets the limit, because threadpoolctl lets only that thread lift it.
    """
    if not _limiting.acquire(blocking=False):
        yield
        return
    try:
        with _BLAS.limit(limits=1):
            yield
    finally:
        _limiting.release()
