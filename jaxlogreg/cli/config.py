"""An experiment's config: read, checked, and filled in with the defaults."""

import inspect
import json
import tomllib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxlogreg import api
from jaxlogreg.cli import datasets
from jaxlogreg.inputs.request import keywords_of
from jaxlogreg.interface.text import unknown

Config = dict[str, Any]

_FROM_DATA = (
    "X",
    "y",
    "sample_weight",
    "offset",
    "clusters",
    "categorical",
    "init",
    "callback",
    "record",
    "mesh",
    "validation",
    "formula",
    "trials",
    "missing",
)
_FILE: Config = {
    "file": "", "validation": None, "target": None, "features": None, "categorical": {}, "weight": None, "offset": None,
    "formula": None, "trials": None, "event": None,
    "clusters": None, "missing": "error", "na": None, "separator": None, "decimal": None, "encoding": None,
    "header": True, "exact_levels": False,
}  # fmt: skip
_KINDS: dict[str, Any] = {
    **{name: field.type for name, field in keywords_of("sweep").items() if field.type is not Any},
    **dict.fromkeys(
        ["file", "target", "weight", "offset", "clusters", "missing", "separator", "decimal", "encoding"], str
    ),
    **dict.fromkeys(["validation", "trials", "generator", "dataset", "precision", "select", "rule", "checkpoint"], str),
    **dict.fromkeys(["rows", "columns", "classes"], int),
    **dict.fromkeys(["header", "exact_levels", "standardise", "check_gradient", "refit"], bool),
    **dict.fromkeys(["data", "fit", "fits", "sweep", "sweeps", "goal"], dict),
    "grid": dict | list,
    "loss": str | dict,
    "history": int | str | list,
    "features": list,
    "na": list,
    "categorical": list | dict,
    "solver": str | dict,
    "penalty": str | dict,
    "scores": list,
    "correlation": int | float,
}


def read_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    try:
        text = path.read_text(encoding="utf-8-sig")
        raw = json.loads(text) if path.suffix == ".json" else tomllib.loads(text)
    except ValueError as error:
        raise ValueError(f"{path} cannot be read: {error}") from error
    changed = [_override(raw, override) for override in overrides]
    tables: Config = {"data": None, "fit": {}, "fits": {}, "sweep": None, "sweeps": {}}
    config = _filled(raw, tables | {"check_gradient": False}, "the config")
    if config["data"] is None:
        raise ValueError(f"{path} needs a [data] table")
    shared, fit_defaults = config.pop("fit"), _defaults(api.fit)
    _filled(shared, fit_defaults, "[fit]")
    given = [*config["fits"].values(), *config["sweeps"].values(), *filter(None, [config["sweep"]])]
    if clashes := sorted(config["sweeps"].keys() & config["fits"].keys()):
        raise ValueError(f"{clashes[0]!r} names both a fit and a sweep, which share one figure: rename one")
    if config["sweeps"]:  # `[sweep]` then holds what they share
        of_sweeps, config["sweep"] = config["sweep"] or {}, None
        _filled(of_sweeps, fit_defaults | _defaults(api.sweep) | {"grid": None}, "[sweep]")
        config["sweeps"] = {
            name: _sweep(own, {"history": "epoch"} | shared | of_sweeps, f"[sweeps.{name}]")
            for name, own in config["sweeps"].items()
        }
    elif config["sweep"] is not None:
        config["sweep"] = _sweep(config["sweep"], shared, "[sweep]")
    fits = config["fits"] or ({} if config["sweep"] or config["sweeps"] else {"fit": {}})
    config["fits"] = {
        name: _filled(own, fit_defaults | {"history": True} | shared, f"[fits.{name}]") for name, own in fits.items()
    }
    for key in (keys[1] for keys in changed if keys[0] == "fit" and len(keys) > 1):
        if given and all(key in table for table in given):
            raise ValueError(f"--set fit.{key} would change nothing: each fit sets its own, as in fits.NAME.{key}")
    config["data"] = _data(config["data"], path.parent)
    return config


def _override(config: Config, assignment: str) -> list[str]:
    """Returns the keys that lead to the value. That is TOML, or else text."""
    dotted, equals, text = assignment.partition("=")
    try:
        nested = tomllib.loads(f"{dotted}{equals}0")
    except ValueError:
        raise ValueError(f"--set needs the form table.key=value, but is {assignment!r}") from None
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except ValueError:
        value = text
    keys, table = [], config
    while isinstance(table, dict) and nested:
        [(key, nested)] = nested.items()
        keys.append(key)
        if not nested:
            table[key] = value
            return keys
        if keys[:-1] in (["fits"], ["sweeps"]) and key not in table:
            raise ValueError(f"--set {dotted}: {unknown(keys[0].removesuffix('s'), key, list(table))}")
        table[key] = {} if table.get(key) is None else table[key]
        table = table[key]
    raise ValueError(f"--set {dotted}: {'.'.join(keys) or 'the config'} is not a table")


def _sweep(given: Config, shared: Config, where: str) -> Config:
    sweep = _filled(given, _defaults(api.fit) | _defaults(api.sweep) | {"grid": None} | shared, where)
    grids = sweep["grid"] if isinstance(sweep["grid"], list) else [sweep["grid"]]
    if not (grids and all(isinstance(grid, dict) for grid in grids)):
        raise ValueError(f"{where} needs a grid, such as grid = {{ l2 = [0.1, 1, 10] }}, or a list of points")
    swept = {name for grid in grids for name in grid}
    return {name: value for name, value in sweep.items() if name not in swept or name in given or name in shared}


def _data(given: Config, folder: Path) -> Config:
    if "generator" in given:
        return _filled(given, _defaults(datasets.generate) | {"generator": ""}, "[data]")
    if "dataset" in given:
        return _filled(given, _defaults(datasets.bundled) | {"dataset": ""}, "[data]")
    data = _filled(given, _FILE, "[data]", also=["generator", "dataset"])
    if not data["file"]:
        raise ValueError("[data] needs a file, a generator or a dataset")
    for name, choices in (("missing", ["error", "drop", "indicator"]), ("decimal", [None, ".", ","])):
        if data[name] not in choices:
            raise ValueError(unknown(f"value of {name}", data[name], list(filter(None, choices))))
    categorical = data["categorical"]
    categorical = categorical if isinstance(categorical, dict) else dict.fromkeys(map(str, categorical))
    files = {name: (folder / data[name]).resolve() for name in ("file", "validation") if data[name]}
    return data | files | {"categorical": categorical}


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
