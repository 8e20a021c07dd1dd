"""What the commands do. Each takes its arguments by name, and returns the exit code."""

import csv
import sys
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxlogreg import api
from jaxlogreg.cli import writing
from jaxlogreg.cli.experiment import run
from jaxlogreg.cli.reading import Selection, load, load_validation, note, note_dropped, parquet_batches
from jaxlogreg.cli.solvers import loss_from, solver_from
from jaxlogreg.inputs.encoding import Encoding
from jaxlogreg.inputs.numbers import some_of
from jaxlogreg.inputs.request import Request, keywords_of
from jaxlogreg.interface.progress_bar import showing
from jaxlogreg.model.summary import summarise
from jaxlogreg.sweeps.scoring.selection import needs_held_out

__all__ = ["fit", "predict", "run", "sweep"]

Given = dict[str, Any]
NOT_CONVERGED = 3  # the exit code
_OF_THE_FILE = ("trials", "formula", "offset", "clusters", "validation")  # options that name columns or files
_FOLDS = 5
_MOST_LINES = 500  # of a printed table


def fit(given: Given) -> int:
    selection, (out, plot) = _selection(given), _paths(given, "out", "plot")
    writing.check_can_write(out, image=plot)
    keywords = _keywords(given, "fit_stream" if given["stream"] else "fit", selection)
    keywords |= {
        "solver": solver_from(_solver(given)),
        "covariance": None if given["covariance"] == "none" else given["covariance"],
    }
    if given["group_lasso"] is not None:
        keywords["penalty"] = api.GroupLasso(given["group_lasso"])
    if given["stream"]:
        model, dropped = _fit_stream(selection, given, keywords)
    else:
        loaded = load(selection)
        keywords["validation"] = load_validation(given["validation"], selection, loaded)
        with showing("fitting"), loaded.pointing_into_file():
            model = api.fit(**loaded.arguments, **keywords)
        model = loaded.described(model)
        dropped = loaded.dropped
    _describe_columns(model)
    if out:
        model.save(out)
    print(writing.to_json(writing.model_record(model) | {"dropped": dropped}) if given["json"] else _summary(model))
    if plot:
        writing.save_plot(
            plot, lambda plots, ax: (plots.learning_curves if given["validation"] else plots.coefficients)(model, ax)
        )
    return _exit_code(model.status, keywords)


def sweep(given: Given) -> int:
    selection, (out, table, plot) = _selection(given), _paths(given, "out", "table", "plot")
    writing.check_can_write(out, table, image=plot)
    axes: dict[str, list[str]] = {name: list(given[name]) for name in ("l2", "l1", "alpha") if given[name]}
    axes |= {"strength": list(given["group_lasso"])} if given["group_lasso"] else {}
    for name, _, values in (axis.partition("=") for axis in given["grid"] or ()):
        axes.setdefault(name, []).append(values)
    grid: Given = {name: _values(name, ",".join(texts)) for name, texts in axes.items()} or {
        "l2": np.logspace(-2, 4, 13)
    }
    not_given = (*grid, "l2", "l1", "alpha")
    keywords = {name: value for name, value in _keywords(given, "sweep", selection).items() if name not in not_given}
    keywords |= {"select": given["select"], "rule": given["rule"]}
    keywords |= {"penalty": api.GroupLasso()} if given["group_lasso"] else {}
    if "solver" in grid:
        grid["solver"] = [solver_from(_solver(given) | {"name": name}, grid, in_grid=True) for name in grid["solver"]]
    else:
        keywords["solver"] = solver_from(_solver(given), grid)
    goal = writing.read_goal(keywords)
    cv = given["cv"] or ("0" if given["validation"] else str(_FOLDS))
    keywords["cv"] = int(cv) or None if cv.lstrip("-").isdecimal() else cv
    chooses = keywords["cv"] or given["validation"] or not needs_held_out(grid, given["select"])
    if out and not chooses:
        raise ValueError("the training rows choose no penalty, so --out would have no model: give --cv or --validation")
    loaded = load(selection)
    keywords["validation"] = load_validation(given["validation"], selection, loaded)
    with loaded.pointing_into_file():
        result = api.sweep(**loaded.arguments, grid=grid, **keywords)
    best = result.best and loaded.described(result.best)
    if best and out:
        best.save(out)
    if given["json"]:
        print(writing.to_json(writing.sweep_record(replace(result, best=best)) | {"dropped": loaded.dropped}))
    else:
        print(result.summary(_MOST_LINES), _summary(best) if best else "", sep="\n\n")
    if table:
        writing.save_csv(result.table(), table)
    if plot:
        writing.save_sweep_plot(plot, result, goal)
    if best:
        return _exit_code(best.status, keywords | (result.best_setting or {}))
    if chooses:
        return NOT_CONVERGED
    return max(
        _exit_code(api.Status(status), keywords | {name: values[index] for name, values in result.settings.items()})
        for index, status in enumerate(result.status[:, 0])
    )


def predict(given: Given) -> int:
    model = api.load(given["model"], trusted=given["trusted"])
    if (model := model if isinstance(model, api.Model) else model.best) is None:
        raise ValueError(f"{given['model']} is a sweep that was not refitted, so it has no one model")
    if model.statistics.offset and not (given["offset"] or model._encoding.offset):
        raise ValueError("the model was fitted with an offset: name its column in --offset, or give --offset 0")
    offset = (
        None if given["offset"] == "0" and model._encoding.offset != "0" else given["offset"] or model._encoding.offset
    )
    inputs = model._encoding.inputs
    encoding = model._encoding if inputs is None else Encoding.of(list(inputs), fills=model._encoding.fills)
    names = model.feature_names if inputs is None else [column.name for column in inputs]
    loaded = load(replace(_selection(given), features=names or None, known=encoding, offset=offset))
    rows = loaded.arguments["X"], loaded.arguments.get("offset", 0)
    untidy = {"unseen": given["unseen"], "missing": given["missing"].replace("drop", "error")}
    with loaded.pointing_into_file():
        probabilities = model.predict_proba(*rows, **untidy)
    as_labelled = replace(model, classes=model.classes.astype(object))  # or a NaN would turn 1 into 1.0
    columns: Given = {"row": np.flatnonzero(loaded.kept) + 1} if given["missing"] == "drop" else {}
    columns["prediction"] = as_labelled.predict(*rows, threshold=given["threshold"], **untidy)
    columns |= {f"p({label})": p for label, p in zip(model.classes, probabilities.T, strict=True)}
    for name in columns.keys() & loaded.carried.keys():
        raise ValueError(f"--keep names {name!r}, which is a column of the output too: rename it in the file")
    if (lacking := np.isnan(probabilities[:, 0])).any():
        note(f"{lacking.sum():,} of {len(lacking):,} rows have no prediction, and their cells are empty.")
        columns |= {name: np.where(lacking, None, cells) for name, cells in columns.items() if name != "row"}
    writing.write_csv(loaded.carried | columns, sys.stdout)
    return 0


def _fit_stream(selection: Selection, given: Given, keywords: Given) -> tuple[api.Model, int]:
    if selection.offset or selection.clusters or selection.trials or selection.formula:
        raise ValueError("--stream cannot be combined with --offset, --clusters, --trials or --formula")
    keywords["validation"] = load_validation(given["validation"], selection)
    batches, counts = parquet_batches(selection), [0, 0]

    def chunks() -> Iterator[tuple[Any, ...]]:
        dropped = total = 0
        for batch in batches():
            dropped, total = dropped + batch.dropped, total + len(batch.kept)
            yield tuple(batch.arguments.values())
        counts[:] = dropped, total

    model = api.fit_stream(chunks, **keywords)
    note_dropped(*counts)
    return model, counts[0]


def _keywords(given: Given, function: str, selection: Selection) -> Given:
    """Return the options that are named as its keywords. Incomplete rows are dropped as the file is read."""
    keywords = {name: given[name] for name in keywords_of(function) if name in given and name not in _OF_THE_FILE}
    keywords |= {"scores": _items(given["scores"]) or (), "categorical": selection.categories}
    keywords |= {"missing": selection.missing.replace("drop", "error")}
    score, _, value = (given["goal"] or "").partition("=")
    keywords |= {"history": _history(",".join(given["history"] or ["0"])), "loss": loss_from(given["loss"])}
    keywords |= {"goal": {score: (_values("goal", value) or [None])[0]} if score else None}
    factors = given["penalty_factor"] and _values("penalty_factor", ",".join(given["penalty_factor"]))
    sides = [_values("bounds", text) for text in given["bounds"] or ()]
    bounds = [side[0] if len(side) == 1 else side for side in sides]
    return keywords | {"penalty_factor": factors or None, "bounds": bounds or None}


def _history(text: str) -> Any:
    """Return an interval, a list of steps, or a word such as "epoch"."""
    return _values("history", text) if "," in text else int(text) if text.isdecimal() else text


def _selection(given: Given) -> Selection:
    plain = {field.name: given[field.name] for field in fields(Selection) if given.get(field.name) is not None}
    references = (
        item.rpartition("=")[::2] if "=" in item else (item, None) for item in _items(given.get("categorical")) or ()
    )
    parsed: Given = {
        "file": Path(given["file"]),
        "features": _items(given.get("features")),
        "categorical": dict(references),
        "na": _items(given.get("na")),
        "keep": _items(given.get("keep")) or (),
    }
    return Selection(**plain | parsed)


def _items(texts: Sequence[str] | None) -> list[str] | None:
    """Of an option that may be repeated. They are separated by commas; one that holds a comma goes in double quotes."""
    if not texts:
        return None
    return [item.strip() for text in texts for item in next(csv.reader([text], skipinitialspace=True))]


def _paths(given: Given, *names: str) -> list[Path | None]:
    paths = [Path(given[name]) if given[name] else None for name in names]
    for source in filter(None, (given["file"], given["validation"])):
        if any(path and path.exists() and path.samefile(source) for path in paths):
            raise ValueError(f"{source} is the input, and would be overwritten")
    if len(set(written := [path.resolve() for path in paths if path])) < len(written):
        raise ValueError(f"two of --{', --'.join(names)} name the same file")
    return paths


def _solver(given: Given) -> Given:
    rate = {} if given["learning_rate"] is None else {"learning_rate": given["learning_rate"]}
    return {"name": given["solver"]} | rate


def _exit_code(status: api.Status, keywords: Given) -> int:
    of_a_run: Given = {name: keywords.get(name) for name in ("solver", "tol", "batch_size", "epochs", "loss")}
    of_a_run["record_objective"] = keywords["record_objective"]
    every_step = Request(**of_a_run).with_default_tol().takes_every_step
    as_asked = status == api.Status.STOPPED_EARLY or (every_step and status == api.Status.MAX_STEPS)
    return 0 if status == api.Status.CONVERGED or as_asked else NOT_CONVERGED


def _values(name: str, text: str) -> Any:
    if text == "auto":
        return text
    if name == "solver":
        return _items([text])
    words, whole = {"true": True, "false": False, "none": None}, name in ("seed", "batch_size", "epochs", "max_steps")
    try:
        return [
            words[item.lower()] if item.lower() in words else int(item) if whole else float(item)
            for item in _items([text]) or ()
        ]
    except ValueError:
        raise ValueError(f"the values of {name} must be numbers separated by commas, but are {text!r}") from None


def _describe_columns(model: api.Model) -> None:
    columns = () if model._encoding.formula else model._encoding.columns or ()
    if numbers := [column.name for column in columns if column.levels is None]:
        note(f"Read as numbers: {some_of(numbers)}.")
    for column in columns:
        if column.levels:
            note(
                f"Read as categories: {column.name!r}, "
                f"with {len(column.levels):,} levels and the reference {column.levels[0]!r}."
            )


def _summary(model: api.Model) -> str:
    return summarise(model, most_rows=_MOST_LINES, more="--json")
