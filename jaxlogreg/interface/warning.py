"""The one kind of warning."""

import inspect
import warnings
from pathlib import Path
from types import FrameType

_PACKAGE = str(Path(__file__).parent.parent)


class FitWarning(UserWarning):
    """A fit is not at a unique optimum, or its figures need care. The message says what to do."""


def warn(message: str) -> None:
    """Attributed to the first caller outside the package."""
    warnings.warn(message, FitWarning, stacklevel=callers_frame()[0])


def callers_frame() -> tuple[int, FrameType | None]:
    """(how many frames up, that frame): the first outside the package."""
    level, frame = 0, inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    return level, frame
