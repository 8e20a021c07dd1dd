"""The one kind of warning."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import FrameType

_PACKAGE = str(Path(__file__).parent.parent)
_held: ContextVar[list[str] | None] = ContextVar("held", default=None)


class FitWarning(UserWarning):
    """A fit is not at a unique optimum, or its figures need care. The message says what to do."""


def warn(message: str) -> None:
    """Attributed to the first caller outside the package."""
    if (held := _held.get()) is not None:
        held.append(message)
    else:
        warnings.warn(message, FitWarning, stacklevel=callers_frame()[0])


@contextmanager
def holding_warnings(messages: list[str]) -> Iterator[None]:
    """Add the messages of `warn` to a list instead, so that the caller can say which of many fits each is about."""
    token = _held.set(messages)
    try:
        yield
    finally:
        _held.reset(token)


def callers_frame() -> tuple[int, FrameType | None]:
    """(how many frames up, that frame): the first outside the package."""
    level, frame = 0, inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    return level, frame
