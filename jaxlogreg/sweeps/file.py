"""Writing a `SweepResult` to a file, and reading it back. The file follows the same rules as a model's file."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from jaxlogreg.model import file
from jaxlogreg.model.model import Model
from jaxlogreg.scores.curves import curves_of
from jaxlogreg.sweeps.axes import Described, describe_value, is_absent, levels

# The fields of a `SweepResult` that hold arrays. Their names are also the names in the file.
_FLOAT_ARRAYS = ("coef", "intercept", "objective", "_shifts", "_marks", "_seconds", "_steps_to_goal")
_INTEGER_ARRAYS = ("status", "steps", "best_step", "_held_by", "_draws")

_INTEGER_SETTINGS = ("batch_size", "epochs", "max_steps", "seed")
_REFIT_PREFIX = "best."  # begins the names of the refit's arrays


def sweep_as_record(result: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the arrays and the fields of a `SweepResult`'s file."""
    arrays, fields = file.curves_as_record(curves_of(result))
    arrays |= {name: getattr(result, name) for name in (*_FLOAT_ARRAYS, *_INTEGER_ARRAYS)}
    fields |= {
        "settings": {name: _stored_axis(values) for name, values in result.settings.items()},
        "select": result.select,
        "best_index": result.best_index,
        "best": None,
        "classes": file.storable_classes(result.classes),
        "encoding": file.encoding_fields(result._encoding),
        "statistics": list(map(asdict, result._statistics)),
    }
    arrays["scores"], fields["scores"] = file.stacked_by_name(result.scores)
    if result.best:
        refit_arrays, fields["best"] = file.as_record(result.best)
        arrays |= {_REFIT_PREFIX + name: array for name, array in refit_arrays.items()}
    return arrays, fields


def read_sweep(arrays: dict[str, np.ndarray], fields: dict[str, Any], trusted: bool) -> dict[str, Any]:
    """Return the keyword arguments of a `SweepResult`, from the arrays and the fields of its file."""
    settings = {name: _read_axis(axis) for name, axis in fields["settings"].items()}
    best_index = fields["best_index"]
    refit_arrays = {
        name.removeprefix(_REFIT_PREFIX): array for name, array in arrays.items() if name.startswith(_REFIT_PREFIX)
    }
    encoding = file.encoding_from(fields["encoding"], trusted)
    parts: dict[str, Any] = {name: arrays.get(name) for name in _FLOAT_ARRAYS}
    parts |= {name: arrays[name].astype(np.int32) for name in _INTEGER_ARRAYS if name in arrays}
    parts |= file.curves_from(arrays, fields)._asdict()
    return dict(
        settings=settings,
        scores=file.by_name(arrays["scores"], fields["scores"]),
        select=fields["select"],
        best_index=best_index,
        best_setting=None if best_index is None else _setting_at(settings, best_index),
        best=fields["best"] and file.from_record(Model, refit_arrays, fields["best"], trusted),
        classes=np.array(fields["classes"]),
        feature_names=encoding.feature_names,
        _encoding=encoding,
        _statistics=tuple(map(file.statistics_from, fields["statistics"])),
        **parts,
    )


def _setting_at(settings: dict[str, np.ndarray], index: int) -> dict[str, Any]:
    """Return one setting as a dict of the axes that it has a value for."""
    setting = {name: _plain(values[index]) for name, values in settings.items() if not is_absent(values[index])}
    # An axis that some settings lack has NaN for them, and so holds even its integers as floats.
    for name in _INTEGER_SETTINGS:
        if isinstance(setting.get(name), float):
            setting[name] = int(setting[name])
    return setting


def _stored_axis(values: np.ndarray) -> dict[str, Any]:
    """Return an axis of the grid for JSON: its numbers, or its distinct values and each setting's index among them."""
    if values.dtype != object:
        return {"numbers": values.tolist()}
    indices, _ = levels(values)
    _, first_uses = np.unique(indices, return_index=True)
    return {"places": indices.tolist(), "values": [_stored_value(value) for value in values[first_uses]]}


def _stored_value(value: Any) -> dict[str, Any]:
    """Return a value of the grid for JSON. Of anything that could be run, only a description is stored."""
    value = _plain(value)
    if isinstance(value, float | int | str | None) and not isinstance(value, Described):
        return {"value": value}
    if isinstance(value, Mapping) and all(isinstance(key, str) and np.isreal(item) for key, item in value.items()):
        return {"value": {key: float(item) for key, item in value.items()}}
    array = np.asarray(value)
    if array.dtype.kind in "biuf":
        kind = "value" if isinstance(value, list) else "array"
        return {kind: array.tolist()}
    return {"described": describe_value(value)}


def _read_axis(axis: dict[str, Any]) -> np.ndarray:
    """Return each setting's value on an axis. This is the inverse of `_stored_axis`."""
    if "numbers" in axis:
        return np.array(axis["numbers"])
    readers: dict[str, Any] = {"value": lambda value: value, "array": np.array, "described": Described}
    distinct = [readers[kind](value) for stored in axis["values"] for kind, value in stored.items()]
    return np.fromiter(distinct, object)[axis["places"]]


def _plain(value: Any) -> Any:
    """Return a NumPy scalar as Python's, and anything else as it is."""
    return value.item() if isinstance(value, np.generic) else value
