"""The keywords `history` and `record`: where a fit has entries, and what else it records at them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxlogreg.inputs.scalars import check_count

MOST_ENTRIES = 10**8  # in a history


def read_history(history: Any) -> Any:
    """Return a list of steps as a tuple that rises, without repeats. Any other `history` is left as it is."""
    if isinstance(history, str) or not np.iterable(history):
        return history
    try:
        steps = np.array(history if hasattr(history, "shape") else list(history))
    except ValueError as error:
        raise ValueError(f"history must be a flat list of steps, but is {history!r}") from error
    if steps.ndim != 1 or steps.dtype.kind not in "iuf" or not steps.size:
        raise ValueError(f"history must be a list of one or more steps, such as [0, 10, 100], but is {history!r}")
    is_a_step = (steps >= 0) & (steps < 2**31) & (steps == steps.round())
    if not is_a_step.all():
        raise ValueError(
            f"the steps of history must be whole numbers from 0 to 2**31 - 1, but one is {steps[~is_a_step][0]}. "
            "For a log scale, round them, as in np.geomspace(1, 1000, 20).round()"
        )
    return tuple(np.unique(steps.astype(int)).tolist())


def check_history(history: Any) -> None:
    """Raise `ValueError` for a `history` that is not a flag, an interval, "epoch", or a result of `read_history`."""
    if isinstance(history, str):
        if history != "epoch":
            raise ValueError(f"history must be True, a number of steps, a list of steps or 'epoch', but is {history!r}")
    elif not isinstance(history, tuple):
        check_count("history", history, least=0)


def check_record(record: Any) -> None:
    """Raise `ValueError` unless `record` has functions under names. They are tried once the rows have been read."""
    if record is None:
        return
    if not isinstance(record, Mapping):
        raise ValueError(f"record must be a dict of named functions, such as {{'norm': f}}, but is {record!r}")
    for name, function in record.items():
        if not (isinstance(name, str) and callable(function)):
            raise ValueError(f"record must map names to functions of the parameters, but has {name!r}: {function!r}")
