"""How long a call took, with compiling told apart from running."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax

_COMPILING = ("jaxpr_to_mlir_module_duration", "backend_compile_duration")  # JAX's events, after tracing
_spans: ContextVar[list[tuple[float, float]] | None] = ContextVar("spans", default=None)


class Timing(NamedTuple):
    seconds: float  # of the whole call, but for
    compile_seconds: float  # those in which a program was traced or compiled


@contextmanager
def stopwatch() -> Iterator[Callable[[], Timing]]:
    """Yield a function that returns the timing so far."""
    began, token = time.perf_counter(), _spans.set([])

    def so_far() -> Timing:
        compiling = _compile_seconds()
        return Timing(time.perf_counter() - began - compiling, compiling)

    try:
        yield so_far
    finally:
        _spans.reset(token)


def running_seconds() -> float:
    """Return the time on a clock that stands still while the call in hand is compiling."""
    return time.perf_counter() - _compile_seconds()


def _compile_seconds() -> float:
    """Return those of the call in hand. Threads that compile at the same time count once."""
    compiling = reached = 0.0
    for start, end in sorted(_spans.get() or ()):
        compiling, reached = compiling + max(end - max(start, reached), 0), max(end, reached)
    return compiling


def count_as_compiling(seconds: float) -> None:
    """Record that the last `seconds` went to compiling."""
    if (spans := _spans.get()) is not None:
        spans.append((time.perf_counter() - seconds, time.perf_counter()))


def _on_event(event: str, duration_secs: float, **_: Any) -> None:
    if event.endswith(_COMPILING):
        count_as_compiling(duration_secs)


jax.monitoring.register_event_duration_secs_listener(_on_event)
