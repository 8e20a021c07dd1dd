"""Writing out users' names and labels, which must stay text."""

import difflib
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any


def printable(value: Any) -> str:
    """With control characters spelled out, so that a name cannot move a terminal's cursor or break a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(value))


def unknown(what: str, name: Any, known: Sequence[str]) -> str:
    """The message for a name that is not among those known, with the nearest that is."""
    folded = {choice.casefold(): choice for choice in known}
    nearest = [folded[match] for match in difflib.get_close_matches(str(name).casefold(), folded, n=1, cutoff=0.5)]
    listed = ", ".join(map(repr, known[:30])) + (f" and {len(known) - 30:,} more" if len(known) > 30 else "")
    return (
        f"unknown {what} {name!r}: "
        + (f"did you mean {nearest[0]!r}? " if nearest else "")
        + f"The choices are {listed}."
    )


def aligned(columns: Mapping[str, Sequence[str]], left: int = 1) -> list[str]:
    """The lines of a table. The first `left` columns are names, and the rest are numbers."""
    padded = []
    for index, (heading, cells) in enumerate(columns.items()):
        texts = [printable(cell) for cell in (heading, *cells)]
        widest = max(map(_width, texts))
        gaps = [" " * (widest - _width(text)) for text in texts]
        padded.append([text + gap if index < left else gap + text for text, gap in zip(texts, gaps, strict=True)])
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def in_one_line(error: Exception) -> str:
    """Return an error's type, and the first line of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


@contextmanager
def about(place: str) -> Iterator[None]:
    """Say where any `ValueError` has arisen, as in "the features 'late'"."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"in {place}, {error}") from error
