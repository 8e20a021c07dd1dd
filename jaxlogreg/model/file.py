"""The model file: safetensors, with the arrays as tensors and all else as JSON. Nothing in it is ever run."""

import json
import os
import zlib
from dataclasses import asdict
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jaxlogreg.files import write_atomically
from jaxlogreg.inference.posterior import Posterior
from jaxlogreg.inputs.encoding import Column, Encoding
from jaxlogreg.model.model import Model, Statistics
from jaxlogreg.objective.params import Params
from jaxlogreg.solvers.status import Status

VERSIONS = {"model": 2, "checkpoint": 1}  # a model of version 1 does not list its devices


def save(model: Model, path: str | os.PathLike[str]) -> None:
    if model.classes.dtype.kind not in "biufU":
        raise ValueError(
            f"a model file holds labels that are numbers or text, and these are {type(model.classes[0]).__name__}"
        )
    posterior = model._posterior
    arrays = {"coef": model.coef, "intercept": model.intercept, "history": model.history}
    fields = {
        "classes": model.classes.tolist(),
        "status": model.status.name,
        "steps": model.steps,
        "objective": model.objective,
        "statistics": asdict(model.statistics),
        "encoding": asdict(model._encoding),
        "posterior": posterior,
    }
    if isinstance(posterior, Posterior):
        arrays["covariance"] = posterior.covariance
        fields["posterior"] = {"kind": posterior.kind, "log_evidence": posterior._log_evidence}
    write_record(path, "model", {name: array for name, array in arrays.items() if array is not None}, fields)


def load(path: str | os.PathLike[str]) -> Model:
    """The model that `Model.save` wrote. A cut, damaged, foreign or newer file raises `ValueError`."""
    arrays, fields = read_record(path, "model")
    params, posterior = Params(arrays["coef"], arrays["intercept"][()]), fields["posterior"]
    if not isinstance(posterior, str):
        posterior = Posterior(params, arrays["covariance"], posterior["kind"], posterior["log_evidence"])
    columns, statistics = fields["encoding"]["columns"], fields["statistics"]
    if columns is not None:
        columns = tuple(Column(column["name"], column["levels"] and tuple(column["levels"])) for column in columns)
    return Model(
        params.coef,
        params.intercept,
        np.array(fields["classes"]),
        Status[fields["status"]],
        fields["steps"],
        fields["objective"],
        arrays.get("history"),
        Statistics(**statistics | {name: tuple(statistics.get(name, ())) for name in ("notes", "devices")}),
        Encoding(fields["encoding"]["n_features"], columns),
        posterior,
    )


def write_record(path: str | os.PathLike[str], kind: str, arrays: dict[str, Any], fields: dict[str, Any]) -> None:
    tensors = {name: np.array(array, np.float64, order="C") for name, array in arrays.items()}
    text = json.dumps(fields).encode()  # the header is too small for a million names
    tensors["fields"] = np.frombuffer(text, np.uint8)
    header = {"format": f"jaxlogreg {kind}", "version": str(VERSIONS[kind]), "crc32": _checksum(tensors)}
    write_atomically(path, safetensors.numpy.save(tensors, header))


def read_record(path: str | os.PathLike[str], kind: str) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    open(path, "rb").close()  # for Python's own account of a file that cannot be opened
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            if header.get("format") != f"jaxlogreg {kind}":
                raise ValueError(f"{path} is a safetensors file, but not a jaxlogreg {kind}")
            if header.get("version", "") not in map(str, range(1, VERSIONS[kind] + 1)):
                raise ValueError(
                    f"{path} has format version {header.get('version')}, "
                    f"newer than this release's {VERSIONS[kind]}: upgrade jaxlogreg"
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a jaxlogreg {kind} file, or was cut short ({error})") from error
    if header.get("crc32") != _checksum(tensors):
        raise ValueError(f"{path} is damaged: its contents do not match their checksum")
    return tensors, json.loads(tensors.pop("fields").tobytes())


def _checksum(tensors: dict[str, np.ndarray]) -> str:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].tobytes(), zlib.crc32(f"{name}{tensors[name].shape}".encode(), checksum))
    return str(checksum)
