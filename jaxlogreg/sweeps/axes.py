"""A grid's axes as columns, with an entry for each setting. Settings that differ only in their seed are replicates."""

import collections
from typing import Any

import numpy as np

from jaxlogreg.training.rules.optax_rule import is_optimiser


class Described(str):
    """What a stored sweep keeps of a function or an optimiser. Like the original, it is compared by its identity."""

    __slots__ = ()


def as_columns(points: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    """Return each key's values, with NaN for a point that lacks it. Schedules, None and mixtures are objects."""

    def as_column(values: list[Any]) -> np.ndarray:
        arrays = list(map(np.asarray, values))
        are_numbers = all(array.dtype.kind in "biuf" for array in arrays)
        have_one_shape = len({array.shape for array in arrays}) == 1
        return np.array(values) if are_numbers and have_one_shape else np.fromiter(values, object)

    names = dict.fromkeys(name for point in points for name in point)
    return {name: as_column([point.get(name, np.nan) for point in points]) for name in names}


def is_absent(value: Any) -> bool:
    """Return whether an entry of a column stands for a key that its point lacks."""
    return isinstance(value, float | np.floating) and bool(np.isnan(value))


def describe_value(value: Any) -> str:
    """Return a short label for a value of a grid. A function is known by its name."""
    if is_absent(value):
        return ""
    if callable(value):
        return str(getattr(getattr(value, "func", value), "__qualname__", value)).partition(".")[0]
    if is_optimiser(value):
        return "optimiser"
    return f"{value:.4g}" if isinstance(value, float) else " ".join(str(value).split())


def levels(values: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Return the index of each setting's value among the axis's distinct values, and the labels of those values."""
    indices = _indices_of_levels(values)
    distinct = values[np.unique(indices, return_index=True)[1]]
    labels, uses = [], collections.Counter[str]()
    for value in distinct:
        label = describe_value(value)
        uses[label] += 1
        labels.append(f"{label} #{uses[label]}" if uses[label] > 1 and _is_opaque(value) else label)
    return indices, labels


def labelled(values: np.ndarray) -> np.ndarray:
    """Return the label of each setting's value."""
    indices, labels = levels(values)
    return np.array(labels)[indices]


def first_replicates(settings: dict[str, np.ndarray]) -> np.ndarray:
    """Return, for each setting, the index of the first setting that differs from it in nothing but the seed."""
    count = len(next(iter(settings.values())))
    if "seed" not in settings:
        return np.arange(count)
    others = [_indices_of_levels(values).tolist() for name, values in settings.items() if name != "seed"]
    first: dict[tuple[int, ...], int] = {}
    return np.array([first.setdefault(tuple(axis[index] for axis in others), index) for index in range(count)])


def over_replicates(values: np.ndarray, first: np.ndarray) -> np.ndarray:
    """Return each setting's values, along the first axis, replaced by their mean over the setting's seeds."""
    totals = np.zeros_like(values)
    np.add.at(totals, first, values)
    return (totals[first].T / np.bincount(first)[first]).T


def spread_of_replicates(values: np.ndarray, first: np.ndarray) -> np.ndarray:
    """Return the standard deviation of each setting's value over its seeds."""
    count = np.bincount(first)[first]
    mean_square = over_replicates((values - over_replicates(values, first)) ** 2, first)
    return np.sqrt(mean_square * count / np.maximum(count - 1, 1))


def is_value(value: Any, wanted: Any) -> bool:
    """Return whether a value of an axis is the `wanted` one. A function that has been stored is known by its name."""
    if isinstance(value, Described) and not isinstance(wanted, Described):
        return value == describe_value(wanted)
    return value is wanted or (not _is_opaque(value) and np.array_equal(value, wanted))


def _indices_of_levels(values: np.ndarray) -> np.ndarray:
    """Return the index of each value among the distinct ones, which are numbered as they first appear."""
    seen: dict[Any, int] = {}
    return np.array([seen.setdefault(_key(value), len(seen)) for value in values])


def _is_opaque(value: Any) -> bool:
    """Return whether a value can be compared only by its identity."""
    return callable(value) or is_optimiser(value) or isinstance(value, Described)


def _key(value: Any) -> Any:
    if _is_opaque(value):
        return id(value)
    return np.asarray(value).tobytes() if np.ndim(value) else str(value)
