"""The sweep file, which follows the model file's rules."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from jaxlogreg.model import file
from jaxlogreg.model.model import Model
from jaxlogreg.sweeps.axes import Described, describe_value, is_absent, levels

_FLOATS, _COUNTS = (
    ("coef", "intercept", "objective", "history", "_shifts", "_marks", "_seconds"),
    ("status", "steps", "best_step", "_held_by", "_history_every"),
)
_BY_NAME = ("scores", "validation_history", "history_cost")
_WHOLE = ("batch_size", "epochs", "max_steps", "seed")
_BEST = "best."  # begins the names of the refit's arrays


def write_sweep(result: Any, path: str | os.PathLike[str]) -> None:
    """Write a `SweepResult`."""
    arrays = {name: getattr(result, name) for name in (*_FLOATS, *_COUNTS)}
    fields: dict[str, Any] = {
        "settings": {name: _stored_axis(values) for name, values in result.settings.items()},
        "select": result.select,
        "best_index": result.best_index,
        "best": None,
        "classes": file.storable_classes(result.classes),
        "encoding": file.encoding_fields(result._encoding),
        "statistics": list(map(asdict, result._statistics)),
    }
    for name in _BY_NAME:
        arrays[name], fields[name] = file.stacked_by_name(getattr(result, name))
    if result.best:
        of_best, fields["best"] = file.as_record(result.best)
        arrays |= {_BEST + name: array for name, array in of_best.items()}
    file.write_record(path, "sweep", arrays, fields)


def read_sweep(arrays: dict[str, np.ndarray], fields: dict[str, Any], trusted: bool) -> dict[str, Any]:
    """Return the fields of the `SweepResult` in a file's record."""
    settings, index = {name: _read_axis(axis) for name, axis in fields["settings"].items()}, fields["best_index"]
    of_best = {name.removeprefix(_BEST): array for name, array in arrays.items() if name.startswith(_BEST)}
    encoding = file.encoding_from(fields["encoding"], trusted)
    parts: dict[str, Any] = {name: arrays.get(name) for name in _FLOATS}
    parts |= {name: arrays[name].astype(np.int32) for name in _COUNTS if name in arrays}
    parts |= {name: file.by_name(arrays.get(name), fields[name]) for name in _BY_NAME}
    return dict(
        settings=settings,
        select=fields["select"],
        best_index=index,
        best_setting=None if index is None else _point(settings, index),
        best=fields["best"] and file.from_record(Model, of_best, fields["best"], trusted),
        classes=np.array(fields["classes"]),
        feature_names=encoding.feature_names,
        _encoding=encoding,
        _statistics=tuple(map(file.statistics_from, fields["statistics"])),
        **parts,
    )


def _point(settings: dict[str, np.ndarray], index: int) -> dict[str, Any]:
    """Return one setting. A column that some points lack holds its counts as floats, beside NaN."""
    point = {name: _plain(values[index]) for name, values in settings.items() if not is_absent(values[index])}
    return point | {name: int(point[name]) for name in _WHOLE if isinstance(point.get(name), float)}


def _stored_axis(values: np.ndarray) -> dict[str, Any]:
    if values.dtype != object:
        return {"numbers": values.tolist()}
    places = levels(values)[0]
    return {"places": places.tolist(), "values": list(map(_stored, values[np.unique(places, return_index=True)[1]]))}


def _stored(value: Any) -> dict[str, Any]:
    """Nothing that could be run."""
    value = _plain(value)
    if isinstance(value, float | int | str | None) and not isinstance(value, Described):
        return {"value": value}
    if isinstance(value, Mapping) and all(isinstance(key, str) and np.isreal(item) for key, item in value.items()):
        return {"value": {key: float(item) for key, item in value.items()}}
    if (array := np.asarray(value)).dtype.kind in "biuf":
        return {"value" if isinstance(value, list) else "array": array.tolist()}
    return {"described": describe_value(value)}


def _read_axis(axis: dict[str, Any]) -> np.ndarray:
    if "numbers" in axis:
        return np.array(axis["numbers"])
    readers: dict[str, Any] = {"value": lambda value: value, "array": np.array, "described": Described}
    values = [readers[kind](value) for stored in axis["values"] for kind, value in stored.items()]
    return np.fromiter(values, object)[axis["places"]]


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
