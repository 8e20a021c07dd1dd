"""An experiment's config: read, checked, and filled in with the defaults."""

import inspect
import json
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from jaxlogreg import api
from jaxlogreg.cli import datasets
from jaxlogreg.solvers.request import keywords_of
from jaxlogreg.text import unknown

Config = dict[str, Any]

_FROM_DATA = ("X", "y", "sample_weight", "offset", "clusters", "categorical", "init", "mesh", "validation")
_FILE: Config = {
    "file": "", "target": None, "features": None, "categorical": {}, "weight": None, "offset": None, "clusters": None,
    "missing": "error", "na": None, "separator": None, "decimal": None, "encoding": None,
}  # fmt: skip
_KINDS: dict[str, Any] = {
    **{name: field.type for name, field in keywords_of("sweep").items() if field.type is not Any},
    **dict.fromkeys(
        ["file", "target", "weight", "offset", "clusters", "missing", "separator", "decimal", "encoding"], str
    ),
    **dict.fromkeys(["generator", "dataset", "precision", "select", "rule"], str),
    **dict.fromkeys(["rows", "columns", "classes"], int),
    **dict.fromkeys(["standardise", "check_gradient", "refit"], bool),
    **dict.fromkeys(["data", "fit", "fits", "sweep", "grid"], dict),
    "features": list,
    "na": list,
    "categorical": list | dict,
    "solver": str | dict,
    "correlation": int | float,
}


def read_config(path: Path) -> Config:
    try:
        text = path.read_text(encoding="utf-8-sig")
        raw = json.loads(text) if path.suffix == ".json" else tomllib.loads(text)
    except ValueError as error:
        raise ValueError(f"{path} cannot be read: {error}") from error
    config = _filled(raw, {"data": None, "fit": {}, "fits": {}, "sweep": None, "check_gradient": False}, "the config")
    if config["data"] is None:
        raise ValueError(f"{path} needs a [data] table")
    shared, fit_defaults = config.pop("fit"), _defaults(api.fit)
    _filled(shared, fit_defaults, "[fit]")
    if config["sweep"] is not None:
        config["sweep"] = _sweep(config["sweep"], shared, fit_defaults)
    fits = config["fits"] or ({} if config["sweep"] else {"fit": {}})
    config["fits"] = {
        name: _filled(own, fit_defaults | {"history": True} | shared, f"[fits.{name}]") for name, own in fits.items()
    }
    config["data"] = _data(config["data"], path.parent)
    return config


def _sweep(given: Config, shared: Config, fit_defaults: Config) -> Config:
    sweep = _filled(given, fit_defaults | _defaults(api.sweep) | {"grid": None} | shared, "[sweep]")
    if not isinstance(sweep["grid"], dict):
        raise ValueError("[sweep] needs a grid, such as grid = { l2 = [0.1, 1, 10] }")
    return {
        name: value for name, value in sweep.items() if name not in sweep["grid"] or name in given or name in shared
    }


def _data(given: Config, folder: Path) -> Config:
    if "generator" in given:
        return _filled(given, _defaults(datasets.generate) | {"generator": ""}, "[data]")
    if "dataset" in given:
        return _filled(given, _defaults(datasets.bundled) | {"dataset": ""}, "[data]")
    data = _filled(given, _FILE, "[data]", also=["generator", "dataset"])
    if not data["file"]:
        raise ValueError("[data] needs a file, a generator or a dataset")
    for name, choices in (("missing", ["error", "drop"]), ("decimal", [None, ".", ","])):
        if data[name] not in choices:
            raise ValueError(unknown(f"value of {name}", data[name], list(filter(None, choices))))
    categorical = data["categorical"]
    categorical = categorical if isinstance(categorical, dict) else dict.fromkeys(map(str, categorical))
    return data | {"file": (folder / data["file"]).resolve(), "categorical": categorical}


def _defaults(function: Any) -> Config:
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty and p.name not in _FROM_DATA}


def _filled(given: Any, defaults: Config, where: str, also: Collection[str] = ()) -> Config:
    if not isinstance(given, Mapping):
        raise ValueError(f"{where} must be a table of keys and values, but is {given!r}")
    for key, value in given.items():
        if key not in defaults:
            raise ValueError(f"in {where}, {unknown('key', key, [*defaults, *also])}")
        if value is not None and not isinstance(value, _KINDS.get(key, object)):
            raise ValueError(
                f"in {where}, {key} must be of type {getattr(_KINDS[key], '__name__', _KINDS[key])}, but is {value!r}"
            )
    return defaults | dict(given)
