"""`load`, which reads any saved result."""

import os
from typing import Any

from jaxlogreg.model.file import from_record, read_record
from jaxlogreg.model.model import Model
from jaxlogreg.sweeps.file import read_sweep
from jaxlogreg.sweeps.probes.file import read_sweeps
from jaxlogreg.sweeps.probes.result import Sweeps
from jaxlogreg.sweeps.result import SweepResult


def load(path: str | os.PathLike[str], *, trusted: bool = False) -> Any:
    """Return the `Model`, the `SweepResult` or the `Sweeps` that was saved.

    A file that is truncated, damaged, not jaxlogreg's, or of a newer format raises `ValueError`.
    A formula is code, so a file that holds one opens only if it is `trusted`.
    """
    kind, arrays, fields = read_record(path, "model", "sweep", "study")
    if kind == "model":
        return from_record(Model, arrays, fields, trusted)
    if kind == "sweep":
        return SweepResult(**read_sweep(arrays, fields, trusted))
    return Sweeps(**read_sweeps(arrays, fields, trusted))
