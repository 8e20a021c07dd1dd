"""A formula's state as JSON."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def tagged(value: Any, name: Any = None) -> Any:
    """Return a value in the terms of JSON, whose keys are text and which has no arrays."""
    if isinstance(value, Mapping):
        return {"items": [[tagged(key, name), tagged(item, key)] for key, item in value.items()]}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"array": value.tolist()}
    if isinstance(value, list | tuple):
        return [tagged(item, name) for item in value]
    if isinstance(value := value.item() if isinstance(value, np.generic) else value, float | int | str | None):
        return value
    raise ValueError(
        f"the formula depends on {name!r}, a {type(value).__name__}, and a file holds only numbers and text: "
        "make that term a column of the frame"
    )


def untagged(value: Any) -> Any:
    """Return the value that was `tagged`."""
    if isinstance(value, dict):
        return np.array(value["array"]) if "array" in value else {key: untagged(item) for key, item in value["items"]}
    return list(map(untagged, value)) if isinstance(value, list) else value
