"""The model file: safetensors, with the arrays as tensors and all else as JSON. Only a trusted formula is ever run."""

import contextlib
import json
import os
import shutil
import uuid
import zlib
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors
import safetensors.numpy

from jaxlogreg.inference.posterior import Posterior
from jaxlogreg.inputs.encoding import Column, Encoding, Formula, Variable
from jaxlogreg.model.migrations import upgrade
from jaxlogreg.model.predictor import Predictor, Statistics
from jaxlogreg.model.tagged import tagged, untagged
from jaxlogreg.objective.params import Params
from jaxlogreg.scores.curves import Curves, curves_of
from jaxlogreg.solvers.status import Status

P = TypeVar("P", bound=Predictor)

VERSIONS = {"model": 6, "sweep": 5, "study": 1, "checkpoint": 5}  # `migrations.py` says what each earlier one lacks
_OPEN_FILES = "/proc/self/fd"


def storable_classes(classes: np.ndarray) -> list[Any]:
    if classes.dtype.kind not in "biufU":
        raise ValueError(f"a file holds labels that are numbers or text, and these are {type(classes[0]).__name__}")
    return classes.tolist()


def as_record(model: Predictor) -> tuple[dict[str, Any], dict[str, Any]]:
    """(arrays, fields)"""
    posterior = model._posterior
    arrays, fields = curves_as_record(curves_of(model))
    arrays |= {"coef": model.coef, "intercept": model.intercept}
    fields |= {
        "classes": storable_classes(model.classes),
        "status": model.status.name,
        "steps": model.steps,
        "best_step": model.best_step,
        "objective": model.objective,
        "statistics": asdict(model.statistics),
        "encoding": encoding_fields(model._encoding),
        "posterior": posterior,
    }
    if isinstance(posterior, Posterior):
        arrays["covariance"], arrays["covariance_root"] = posterior.covariance, posterior._root
        fields["posterior"] = {"kind": posterior.kind, "log_evidence": posterior._log_evidence}
    return arrays, fields


def curves_as_record(curves: Curves) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return (arrays, fields) for the curves of a model or of a sweep. Records are stored by their positions."""
    arrays: dict[str, Any] = {"history": curves.history, "history_steps": curves.history_steps}
    fields: dict[str, Any] = {"records": curves.records and list(curves.records)}
    for name in ("validation_history", "history_cost"):
        arrays[name], fields[name] = stacked_by_name(getattr(curves, name))
    arrays |= {f"record {index}": values for index, values in enumerate((curves.records or {}).values())}
    return arrays, fields


def curves_from(arrays: dict[str, np.ndarray], fields: dict[str, Any]) -> Curves:
    """Undo `curves_as_record`."""
    records = {name: arrays[f"record {index}"] for index, name in enumerate(fields["records"] or ())}
    return Curves(
        history=arrays.get("history"),
        history_steps=arrays.get("history_steps"),
        validation_history=by_name(arrays.get("validation_history"), fields["validation_history"]),
        history_cost=by_name(arrays.get("history_cost"), fields["history_cost"]),
        records=records or None,
    )


def from_record(kind: type[P], arrays: dict[str, np.ndarray], fields: dict[str, Any], trusted: bool) -> P:
    encoding, posterior = encoding_from(fields["encoding"], trusted), fields["posterior"]
    params = Params(arrays["coef"], arrays["intercept"][()])
    if not isinstance(posterior, str):
        described = posterior["kind"], posterior["log_evidence"]
        posterior = Posterior(params, arrays["covariance"], *described, arrays["covariance_root"])
    return kind(
        coef=params.coef,
        intercept=params.intercept,
        classes=np.array(fields["classes"]),
        status=Status[fields["status"]],
        steps=fields["steps"],
        objective=fields["objective"],
        statistics=statistics_from(fields["statistics"]),
        _encoding=encoding,
        _posterior=posterior,
        best_step=fields["best_step"],
        **curves_from(arrays, fields)._asdict(),
    )


def statistics_from(fields: dict[str, Any]) -> Statistics:
    tuples: dict[str, Any] = {name: tuple(fields[name]) for name in ("notes", "devices", "fingerprint")}
    return Statistics(**fields | tuples)


def encoding_fields(encoding: Encoding) -> dict[str, Any]:
    return asdict(replace(encoding, formula=None)) | {"formula": encoding.formula and tagged(vars(encoding.formula))}


def encoding_from(fields: dict[str, Any], trusted: bool) -> Encoding:
    formula = fields["formula"] and Formula(**untagged(fields["formula"]))
    if formula and not trusted:
        raise ValueError(
            f"the file holds the formula {formula.text!r}, which is code that prediction would run: "
            "if you trust it, load it with trusted=True, or --trusted"
        )
    if formula:
        formula = replace(formula, kinds={name: Variable(*kind) for name, kind in formula.kinds.items()})
    columns = fields["columns"]
    if columns is not None:
        columns = tuple(Column(column["name"], column["levels"] and tuple(column["levels"])) for column in columns)
    return Encoding(fields["n_features"], columns, formula, fields["fills"], fields["by_position"], fields["offset"])


def stacked_by_name(named: dict[str, np.ndarray] | None) -> tuple[np.ndarray | None, list[str] | None]:
    """(one array, the names), so that users' text is never the name of a tensor."""
    return (None, None) if named is None else (np.stack(list(named.values())), list(named))


def by_name(array: np.ndarray | None, names: list[str] | None) -> dict[str, np.ndarray] | None:
    return None if array is None or names is None else dict(zip(names, array, strict=True))


def write_record(path: str | os.PathLike[str], kind: str, arrays: dict[str, Any], fields: dict[str, Any]) -> None:
    tensors = {name: np.asarray(array, order="C") for name, array in arrays.items() if array is not None}
    text = json.dumps(fields).encode()  # the header is too small for a million names
    tensors["fields"] = np.frombuffer(text, np.uint8)
    header = {"format": f"jaxlogreg {kind}", "version": str(VERSIONS[kind]), "crc32": _checksum(tensors)}
    write_atomically(path, safetensors.numpy.save(tensors, header))


def read_record(path: str | os.PathLike[str], *kinds: str) -> tuple[str, dict[str, np.ndarray], dict[str, Any]]:
    """Return (which of `kinds` it is, arrays, fields), as the present version would have written them."""
    wanted = " or ".join(kinds)
    open(path, "rb").close()  # for Python's own account of a file that cannot be opened
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            if (kind := {f"jaxlogreg {kind}": kind for kind in kinds}.get(header.get("format", ""))) is None:
                raise ValueError(f"{path} is a safetensors file, but not a jaxlogreg {wanted}")
            if header.get("version", "") not in map(str, range(1, VERSIONS[kind] + 1)):
                raise ValueError(
                    f"{path} has format version {header.get('version')}, "
                    f"newer than this release's {VERSIONS[kind]}: upgrade jaxlogreg"
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a jaxlogreg {wanted} file, or was cut short ({error})") from error
    if header.get("crc32") != _checksum(tensors):
        raise ValueError(f"{path} is damaged: its contents do not match their checksum")
    fields = json.loads(tensors.pop("fields").tobytes())
    upgrade(kind, int(header["version"]), tensors, fields)
    return kind, tensors, fields


def _checksum(tensors: dict[str, np.ndarray]) -> str:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(
            tensors[name].reshape(-1).data, zlib.crc32(f"{name}{tensors[name].shape}".encode(), checksum)
        )
    return str(checksum)


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Write so that a crash leaves the old file or the new one, and never part of one."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it is a folder, a device or a pipe, and not a file")
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    unnamed = _open_unnamed(target.parent)
    try:
        with open(partial if unnamed is None else unnamed, "wb") as file:
            if target.exists():
                shutil.copymode(target, partial if unnamed is None else f"{_OPEN_FILES}/{unnamed}")
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
            if unnamed is not None:  # with a descriptor for a folder, Python calls linkat, which follows the link
                os.link(f"{_OPEN_FILES}/{unnamed}", partial, src_dir_fd=unnamed)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _open_unnamed(folder: Path) -> int | None:
    """Return a file that has no name yet, and so dies with the process. Only Linux's local file systems have them."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_OPEN_FILES):
        with contextlib.suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return None
