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
    """Yield a function that returns the timing so far. Threads that compile at the same time count once."""
    spans: list[tuple[float, float]] = []
    began, token = time.perf_counter(), _spans.set(spans)

    def so_far() -> Timing:
        compiling, reached = 0.0, began
        for start, end in sorted(spans):
            compiling, reached = compiling + max(end - max(start, reached), 0), max(end, reached)
        return Timing(time.perf_counter() - began - compiling, compiling)

    try:
        yield so_far
    finally:
        _spans.reset(token)


def count_as_compiling(seconds: float) -> None:
    """Record that the last `seconds` went to compiling."""
    if (spans := _spans.get()) is not None:
        spans.append((time.perf_counter() - seconds, time.perf_counter()))


def _on_event(event: str, duration_secs: float, **_: Any) -> None:
    if event.endswith(_COMPILING):
        count_as_compiling(duration_secs)


jax.monitoring.register_event_duration_secs_listener(_on_event)
