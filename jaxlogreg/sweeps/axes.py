"""A grid's axes as columns, with an entry for each setting. A seed is no setting, but a replicate of one."""

from typing import Any

import numpy as np

from jaxlogreg.training.rules.optax_rule import is_optimiser


class Described(str):
    """What a stored sweep keeps of a function or an optimiser. Like those, it is known by its identity."""

    __slots__ = ()


def as_columns(points: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    """Return each key's values, with NaN for a point that lacks it. Schedules, None and mixtures are objects."""

    def as_column(values: list[Any]) -> np.ndarray:
        numbers = all(np.asarray(value).dtype.kind in "biuf" for value in values)
        return np.array(values) if numbers and len(set(map(np.shape, values))) == 1 else np.fromiter(values, object)

    names = dict.fromkeys(name for point in points for name in point)
    return {name: as_column([point.get(name, np.nan) for point in points]) for name in names}


def is_absent(value: Any) -> bool:
    """Return whether an entry of a column stands for a key that its point lacks."""
    return isinstance(value, float | np.floating) and bool(np.isnan(value))


def describe_value(value: Any) -> str:
    if is_absent(value):
        return ""
    if callable(value):
        return str(getattr(getattr(value, "func", value), "__qualname__", value)).partition(".")[0]
    if is_optimiser(value):
        return "optimiser"
    return f"{value:.4g}" if isinstance(value, float) else " ".join(str(value).split())


def levels(values: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """(each setting's place among an axis's distinct values, their labels)"""
    places: dict[Any, int] = {}
    found = np.array([places.setdefault(_key(value), len(places)) for value in values])
    distinct, labels = values[np.unique(found, return_index=True)[1]], []
    seen: dict[str, int] = {}
    for value in distinct:
        label = describe_value(value)
        seen[label] = seen.get(label, 0) + 1
        labels.append(f"{label} #{seen[label]}" if seen[label] > 1 and _is_opaque(value) else label)
    return found, labels


def labelled(values: np.ndarray) -> np.ndarray:
    places, labels = levels(values)
    return np.array(labels)[places]


def first_replicates(settings: dict[str, np.ndarray]) -> np.ndarray:
    """For each setting, the first that differs from it in nothing but the seed."""
    count = len(next(iter(settings.values())))
    if "seed" not in settings:
        return np.arange(count)
    others = [np.zeros(count, int), *(levels(values)[0] for name, values in settings.items() if name != "seed")]
    _, first, group = np.unique(others, axis=1, return_index=True, return_inverse=True)
    return first[group.ravel()]


def over_replicates(values: np.ndarray, first: np.ndarray) -> np.ndarray:
    """Each setting's values, along the first axis, replaced by the mean of its replicates'."""
    totals = np.zeros_like(values)
    np.add.at(totals, first, values)
    return (totals[first].T / np.bincount(first)[first]).T


def spread_of_replicates(values: np.ndarray, first: np.ndarray) -> np.ndarray:
    """(S,): their standard deviation."""
    count = np.bincount(first)[first]
    return np.sqrt(
        over_replicates((values - over_replicates(values, first)) ** 2, first) * count / np.maximum(count - 1, 1)
    )


def is_value(value: Any, wanted: Any) -> bool:
    """A function that has been stored is known by its name."""
    if isinstance(value, Described) and not isinstance(wanted, Described):
        return value == describe_value(wanted)
    return value is wanted or (not _is_opaque(value) and np.array_equal(value, wanted))


def _is_opaque(value: Any) -> bool:
    return callable(value) or is_optimiser(value) or isinstance(value, Described)


def _key(value: Any) -> Any:
    if _is_opaque(value):
        return id(value)
    return np.asarray(value).tobytes() if np.ndim(value) else str(value)
