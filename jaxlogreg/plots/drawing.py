"""What the plots share: axes, labels and legends."""

import itertools
from collections.abc import Iterator
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from jaxlogreg.interface.text import printable, unknown
from jaxlogreg.sweeps.axes import levels
from jaxlogreg.sweeps.result import SweepResult

MOST_LABELS = 12  # in a legend, or along an axis
_MOST_INSIDE = 4  # lines in a legend; a larger one would cover some curve
# Okabe and Ito's colours, which colour-blind readers can tell apart, without the yellow that is faint on white.
_COLOURS = "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#000000"
_DASHES = "-", (0, (5, 2)), (0, (5, 1.5, 1, 1.5)), (0, (2, 2)), (0, (9, 2))  # for print, and for lines that coincide


def new_or_given(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def plain(text: Any) -> str:
    """Dollar signs would start mathematics."""
    return printable(text).replace("$", r"\$")


def with_legend(ax: Axes, artists: Any, labels: Any, **options: Any) -> Axes:
    shown = [" " + plain(label) for label in labels]  # a leading _ would hide one
    ax.legend(list(artists), shown, fontsize="small", **options)
    return ax


def with_clear_legend(ax: Axes, lines: list[Any], labels: Any) -> Axes:
    """Add a legend for lines in `line_styles`. A large one goes below the axes."""
    below = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.14), "ncols": 2, "frameon": False}
    return with_legend(ax, lines, labels, handlelength=3.5, **(below if len(lines) > _MOST_INSIDE else {}))


def line_styles() -> Iterator[tuple[Any, str]]:
    """Return an endless series of (dashes, colour), of which the first 35 differ."""
    return zip(itertools.cycle(_DASHES), itertools.cycle(_COLOURS))


def term_names(classes: np.ndarray, features: list[str]) -> list[str]:
    return features if len(classes) == 2 else [f"{label}: {name}" for label in classes for name in features]


def grid_axis(result: SweepResult, name: str | None) -> str:
    """By default the axis with the most values, other than the seed."""
    if name is not None and name not in result.settings:
        raise ValueError(unknown("axis", name, list(result.settings)))
    return name or max(result.settings, key=lambda name: (name != "seed", len(plain_levels(result.settings[name])[1])))


def score_label(name: str) -> str:
    return plain(name.replace("_", " "))


def plain_levels(values: np.ndarray) -> tuple[np.ndarray, list[str]]:
    places, labels = levels(values)
    return places, list(map(plain, labels))


def positions(ax: Axes, values: np.ndarray, axis: str = "x") -> np.ndarray:
    """Return where each setting lies along an axis, which is given the scale that suits them."""
    if values.ndim > 1 or values.dtype.kind not in "iuf":
        places, labels = plain_levels(values)
        getattr(ax, f"set_{axis}ticks")(range(len(labels)), labels)
        return places
    if (positive := values[values > 0]).size and positive.max() > 20 * positive.min():
        scale = {"value": "symlog", "linthresh": positive.min()} if (values <= 0).any() else {"value": "log"}
        getattr(ax, f"set_{axis}scale")(**scale)
    return values
