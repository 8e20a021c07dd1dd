"""What earlier releases stored, brought up to the present format.

How earlier checkpoints identified a call is in `checkpoints/earlier.py`.
"""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxlogreg.inference.covariance import root_of
from jaxlogreg.inputs.terms import categories_named, sides
from jaxlogreg.model.tagged import tagged, untagged

Arrays = dict[str, np.ndarray]
Fields = dict[str, Any]

_MODEL_IN_SWEEP = {1: 3, 2: 4, 3: 5, 4: 5}  # a sweep's version -> that of the models that were written with it
_NO_VARIANCE = 1e-11  # what rounding left in a covariance of few clusters
_LEFT_OUT = "The scores are by approximate leave-one-out"


def upgrade(kind: str, version: int, arrays: Arrays, fields: Fields) -> None:
    """Change a file's record, in place, to what the present version would have written."""
    if kind == "model":
        _model(version, arrays, fields)
    elif kind == "checkpoint" and version < 4:
        _checkpoint(arrays, fields)
    elif kind == "sweep" and version < 5:
        _sweep(version, arrays, fields)


def files_of_unlisted_run(version: str, results: Fields, stems: Iterable[str], models: Iterable[str]) -> set[str]:
    """Return the files that a `jaxlogreg run` before 0.3.0, which did not list them, wrote beside its `results`."""
    suffixes = [".csv", ".png", ".safetensors"] if version == "0.1.0" else [".csv", ".png"]
    files = {"results.json", *models, *(stem + suffix for stem in stems for suffix in suffixes)}
    for fit in results.get("fits", {}).values():
        if fit.get("history") is not None:
            files.add("loss_curves.png")
        if fit.get("validation_history"):
            files.add("learning_curves.png")
    if sweep := results.get("sweep"):
        files |= {"sweep.csv", "sweep.png", "sweep.safetensors"}
        if sweep["best"]:
            files.add("sweep-best.safetensors")
    return files


def run_of_version_3(
    arrays: Arrays, fields: Fields, like: list[np.ndarray], null_value: float, divisor: float, share: float
) -> tuple[Arrays, Fields]:
    """Return the record of a training run, given the leaves of one `like` it, and the `share` of rows in its batch.

    Its optimiser was shown `coef` as (classes, features), and its objectives were those of the sum.
    """
    theta, step, first = arrays["theta"][0], fields["step"], arrays["first_value"].item() / divisor
    stored = [arrays[name][0, 0, 0] for name in sorted(arrays) if name.startswith("memory")]
    kernel = theta[:, :-1].T
    if [leaf.size for leaf in stored] != [leaf.size for leaf in like[2:]]:  # sm3 has a leaf for each axis, in order
        stored[:2] = stored[1::-1] if len(theta) > 1 else [stored[0], stored[0].max(keepdims=True)]
    state = [
        leaf.swapaxes(-1, -2)
        if leaf.shape[-2:] == kernel.shape[::-1]
        else leaf.reshape(own.shape)
        if leaf.size == own.size
        else leaf
        for leaf, own in zip(stored, like[2:], strict=False)
    ]
    record = {
        f"run{place:06}": leaf for place, leaf in enumerate([kernel, theta[:, -1], *state, *stored[len(state) :]])
    }
    numbers = {"step": step, "first_value": first, "ceiling": max(first, null_value), "stopped_at": 0, "verdict": None}
    numbers |= {"collinear": False, "stepping": 0.0, "evaluating": 0.0, "last": [step - 1, first, np.nan]}
    record["last"] = theta
    if "best.theta" in arrays:
        record["best"] = arrays["best.theta"][0]
        numbers["best"] = [
            int(arrays["best.step"].item()),
            arrays["best.value"].item() / divisor,
            arrays["best.loss"].item(),
        ]
    if "history" in arrays:  # whose seconds were not kept
        passes = np.arange(arrays["history"].shape[1]) * fields["every"] * share
        record["history"] = np.column_stack([passes, np.zeros_like(passes), arrays["history"][0]])
    return record, numbers


def _checkpoint(arrays: Arrays, fields: Fields) -> None:
    """Upgrade the one fit that it holds. What it has no comparable record of is left out of its identity."""
    own: Fields = {"progress": []}
    if "run" in fields:
        identity = fields["run"] | {"kind of solver": "training", "goal": None, "average": None, "lazy": False}
        identity["score_class_weights"] = identity["scores"].pop()
        if isinstance(identity["data"][0], list):  # a stream's, whose other checksum depended on the chunks' order
            identity["data"] = identity["data"][0]
        if identity["mesh"] is None:  # which it also was for an X that came sharded
            del identity["mesh"]
        own |= {"version 3": True, "step": fields["steps"], "every": int(identity["history"])}
    elif "checksum" in fields:
        identity = {"kind of solver": "exact", "data": fields["checksum"]}
    else:  # whatever the rows were, its parameters are a sound start
        identity = {"kind of solver": "exact", "rows": fields["fingerprint"][0]}
    for name in list(arrays):
        arrays[f"0.{name}"] = arrays.pop(name)
    fields.clear()
    fields |= {"identity": identity, "versions": None, "finished": False, "fits": {"0": own}}


def _sweep(version: int, arrays: Arrays, fields: Fields) -> None:
    if version < 3:
        _sweep_before_3(version, arrays, fields)
    if version < 4:
        arrays["_draws"] = np.zeros(len(arrays["status"]))  # only the first seed's folds were described
    if fields["best"]:
        _model(_MODEL_IN_SWEEP[version], arrays, fields["best"], prefix="best.")
    intervals, fields["records"] = arrays.pop("_history_every"), None
    if "history" in arrays:
        steps = intervals[:, None, None] * np.arange(arrays["history"].shape[-1])
        arrays["history_steps"] = np.where(np.isnan(arrays["history"]), np.nan, steps)
    for statistics in fields["statistics"]:
        statistics.pop("history_every", None)


def _sweep_before_3(version: int, arrays: Arrays, fields: Fields) -> None:
    status = arrays["status"]
    fields["history_cost"] = None
    arrays["_history_every"] = np.full(len(status), fields["statistics"][0].get("history_every", 1))
    arrays["_seconds"] = np.full(status.shape, np.nan)
    _fits(_MODEL_IN_SWEEP[version], arrays, fields["encoding"], fields["statistics"])
    for statistics in fields["statistics"]:
        if any(note.startswith(_LEFT_OUT) for note in statistics["notes"]):
            statistics["notes"][:1] = [f"{_LEFT_OUT}.", "Under a strong penalty its roc_auc is far too low."]


def _model(version: int, arrays: Arrays, fields: Fields, prefix: str = "") -> None:
    if version < 5:
        _model_before_5(version, arrays, fields, prefix)
    if version < 6:
        interval, fields["records"] = fields["statistics"].pop("history_every", 1), None
        if prefix + "history" in arrays:
            arrays[prefix + "history_steps"] = interval * np.arange(len(arrays[prefix + "history"]))


def _model_before_5(version: int, arrays: Arrays, fields: Fields, prefix: str) -> None:
    _fits(version, arrays, fields["encoding"], [fields["statistics"]], prefix)
    _fill(fields, validation_history=None, history_cost=None, best_step=None)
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
