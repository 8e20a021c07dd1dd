"""What earlier releases stored, brought up to the present format. No other code knows of the earlier ones."""

import re
from typing import Any

import numpy as np

from jaxlogreg.inference.covariance import root_of
from jaxlogreg.inputs.terms import categories_named, sides
from jaxlogreg.model.tagged import tagged, untagged

Arrays = dict[str, np.ndarray]
Fields = dict[str, Any]

_MODEL_IN_SWEEP = {1: 3, 2: 4}  # a sweep's version -> that of the models that were written with it
_NO_VARIANCE = 1e-11  # what rounding left in a covariance of few clusters
_LEFT_OUT = "The scores are by approximate leave-one-out"


def upgrade(kind: str, version: int, arrays: Arrays, fields: Fields) -> None:
    """Change a file's record, in place, to what the present version would have written."""
    if kind == "model":
        _model(version, arrays, fields)
    elif kind == "sweep" and version in _MODEL_IN_SWEEP:
        _fits(_MODEL_IN_SWEEP[version], arrays, fields["encoding"], fields["statistics"])
        if fields["best"]:
            _model(_MODEL_IN_SWEEP[version], arrays, fields["best"], prefix="best.")
        for statistics in fields["statistics"]:
            if any(note.startswith(_LEFT_OUT) for note in statistics["notes"]):
                statistics["notes"][:1] = [f"{_LEFT_OUT}.", "Under a strong penalty its roc_auc is far too low."]


def second_copies(version: str, fits: list[str]) -> list[str]:
    """Return the files in which a release's `jaxlogreg run` saved its fits once more, under their bare names."""
    plain = [name for name in fits if re.fullmatch(r"[A-Za-z][\w-]{0,60}", name, re.ASCII)]
    return [f"{name}.safetensors" for name in plain if version == "0.1.0"]


def _model(version: int, arrays: Arrays, fields: Fields, prefix: str = "") -> None:
    if version >= 5:
        return
    _fits(version, arrays, fields["encoding"], [fields["statistics"]], prefix)
    _fill(fields, validation_history=None, best_step=None)
    if isinstance(posterior := fields["posterior"], dict):
        least = _NO_VARIANCE * (posterior["kind"] == "cluster")
        arrays[prefix + "covariance_root"] = root_of(arrays[prefix + "covariance"], least)


def _fits(version: int, arrays: Arrays, encoding: Fields, statistics: list[Fields], prefix: str = "") -> None:
    """Upgrade what a model and a sweep's members have alike."""
    _fill(encoding, formula=None, fills={}, by_position=False, offset=None)
    for each in statistics:
        _fill(each, notes=[], devices=[], fingerprint=[], sampling_weights=each["weight"] % 1 != 0)
    if not encoding["formula"]:
        return
    formula = untagged(encoding["formula"])
    left, right = sides(formula["text"])
    if formula.get("kinds") is None:  # of version 3, or of 4 if it was saved again
        formula["kinds"] = {name: _kind(name, levels, right) for name, levels in formula["variables"].items()}
        for each in statistics:
            each["counts"] = bool(re.fullmatch(r"cbind\(.*|[^()]+\+[^()]+", left)) or each.get("counts", False)
    _fill(formula, of_all_rows=[], trials=None)
    encoding["formula"] = tagged(formula)
    if version == 3 and re.fullmatch(r"C\([^,()]+\)", left):  # which modelled the first class for the second
        arrays |= {prefix + name: -arrays[prefix + name] for name in ("coef", "intercept")}


def _kind(name: str, levels: list[Any] | None, right: str) -> tuple[str, list[Any]]:
    """Return a `Variable`. A column with levels is a category, unless the formula also computes with its numbers."""
    calls = " ".join(re.findall(r"\w\((?:[^()]|\([^()]*\))*\)", right))
    computed = len(re.findall(rf"(?<![\w.]){re.escape(name)}(?!\w)", calls)) > categories_named(right).count(name)
    return ("category", levels) if levels and (isinstance(levels[0], str) or not computed) else ("as given", [])


def _fill(fields: Fields, **defaults: Any) -> None:
    fields |= defaults | fields
