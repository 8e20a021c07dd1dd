"""`jaxlogreg run`: from a config to a folder of results."""

import importlib.metadata
import importlib.util
import platform
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxlogreg
from jaxlogreg import api
from jaxlogreg.cli import datasets, writing
from jaxlogreg.cli.config import Config, read_config
from jaxlogreg.cli.folder import Folder, Writers, checkpoints_of, model_files_of, stems_of, sweeps_of
from jaxlogreg.cli.reading import Loaded, Selection, as_proportions, load, load_validation, note
from jaxlogreg.cli.solvers import loss_from, penalty_from, solver_from, with_schedules
from jaxlogreg.inputs.dataset import read_dataset
from jaxlogreg.inputs.encoding import level_name
from jaxlogreg.inputs.labels import Labels
from jaxlogreg.inputs.request import Request
from jaxlogreg.interface.progress_bar import showing
from jaxlogreg.interface.text import about, aligned, printable
from jaxlogreg.model.predictor import posterior_if_any
from jaxlogreg.model.summary import coefficient_table

_MOST_LINES = 100  # of a printed sweep


def run(
    path: Path, out: Path | None, overrides: Sequence[str] = (), trusted: bool = False, overwrite: bool = False
) -> int:
    """Return the exit code. A fit that does not converge is one of an experiment's results, so that is still 0."""
    config = read_config(path, overrides)
    if (formula := config["data"].get("formula")) and not trusted:
        raise ValueError(f"the config holds the formula {formula!r}, which is code: if you trust it, give --trusted")
    folder = Folder(out or Path("results") / path.stem, config, overwrite)
    folder.check()
    data, loaded = _data(config["data"])
    fits = {name: _keywords(keywords, data) for name, keywords in config["fits"].items()}
    sweeps = {stem: _keywords(keywords, data) for stem, keywords in sweeps_of(config).items()}
    goals = {stem: writing.read_goal(keywords) for stem, keywords in sweeps.items()}
    for (kind, name), checkpoint in checkpoints_of(config).items():
        if kind == "fits":
            folder.path.mkdir(parents=True, exist_ok=True)
            fits[name]["checkpoint"] = folder.path / checkpoint
    for stem, keywords in sweeps.items():
        keywords["checkpoint"] = folder.for_a_sweep(stem)
    can_plot = importlib.util.find_spec("matplotlib") is not None
    if not can_plot:
        note("There will be no plots, which need matplotlib: the `plot` extra has it.")

    results: dict[str, Any] = {}
    if config["check_gradient"]:
        _check_gradient(data)
        results["gradient_check"] = "passed"
        print("The analytic gradient agrees with autodiff.\n")
    models: dict[str, api.Model] = {}
    try:
        if fits:
            results["fits"] = _run_fits(fits, loaded, models)
        found = {stem: _run_sweep(keywords, loaded, stem) for stem, keywords in sweeps.items()}
    except BaseException:
        folder.set_aside({file: models[name].save for name, file in model_files_of(fits).items() if name in models})
        raise
    tuned = dict(zip(config["sweeps"], found.values(), strict=False))  # a lone `[sweep]` has no name
    writers = _files_of(models) | _loss_curves_of(tuned | models)
    for stem, result in found.items():
        writers |= _files_of_a_sweep(stem, result, goals[stem])
    if tuned:
        results["sweeps"] = {name: writing.sweep_record(result) for name, result in tuned.items()}
        print(*(f"\n{printable(name)}: {result.summary(_MOST_LINES)}" for name, result in tuned.items()), sep="\n")
    elif found:
        results["sweep"] = writing.sweep_record(found["sweep"])
        print(found["sweep"].summary(_MOST_LINES))
    devices = {
        model.statistics.device for model in (*models.values(), *(each.best for each in found.values())) if model
    }
    writers = {name: write for name, write in writers.items() if can_plot or not name.endswith(".png")}
    folder.publish(results, writers, _environment())
    ran_on = f"Ran on {' and '.join(sorted(devices))}. " if devices else ""
    print(f"\n{ran_on}The results are in {printable(folder.path)}")
    return 0


def _run_fits(fits: dict[str, Config], loaded: Loaded | None, models: dict[str, api.Model]) -> dict[str, Any]:
    """Return each fit's record, and print a line for each. Each model is added to `models` as soon as it is fitted."""
    seconds = {}
    for index, (name, keywords) in enumerate(fits.items(), 1):
        start = time.perf_counter()
        with showing(f"fit {index} of {len(fits)}"):
            model = api.fit(**keywords)
        models[name], seconds[name] = loaded.described(model) if loaded else model, time.perf_counter() - start
    accuracy = {name: model.score(*_labelled(fits[name])) for name, model in models.items()}
    columns = {
        "fit": list(models),
        "status": [model.status.name for model in models.values()],
        "steps": [f"{model.steps:,}" for model in models.values()],
        "objective": [f"{model.objective:.8g}" for model in models.values()],
        "|w|": [f"{np.linalg.norm(model.coef):.4g}" for model in models.values()],
        "training accuracy": [f"{value:.4f}" for value in accuracy.values()],
    }
    if any(model.validation_history for model in models.values()):
        columns["held-out log loss"] = [f"{_held_out_loss(model):.5f}" for model in models.values()]
    print("\n".join(aligned(columns, left=2)))
    return {
        name: writing.model_record(model) | {"seconds": seconds[name], "history": model.history}
        for name, model in models.items()
    }


def _run_sweep(keywords: Config, loaded: Loaded | None, stem: str) -> api.SweepResult:
    with nullcontext() if stem == "sweep" else about(stem):
        result = api.sweep(**keywords)
    if not (loaded and result._encoding):
        return result
    return replace(
        result, best=result.best and loaded.described(result.best), _encoding=loaded.encoding(result._encoding)
    )


def _plot(name: str, shown: Any, **options: Any) -> Callable[[Path], None]:
    """Return what writes the plot of that `name`."""
    return partial(writing.save_plot, draw=lambda plots, ax: getattr(plots, name)(shown, ax, **options))


def _files_of(models: dict[str, api.Model]) -> Writers:
    writers: Writers = {file: models[name].save for name, file in model_files_of(models).items()}
    for stem, model in zip(stems_of(models).values(), models.values(), strict=True):
        writers[f"{stem}.csv"] = partial(writing.save_csv, coefficient_table(model, posterior_if_any(model), 0.95))
        writers[f"{stem}.png"] = _plot("coefficients", model)
    if validated := {name: model for name, model in models.items() if model.validation_history}:
        writers["learning_curves.png"] = _plot("learning_curves", validated)
    return writers


def _files_of_a_sweep(stem: str, result: api.SweepResult, goal: writing.Goal) -> Writers:
    writers: Writers = {
        f"{stem}.csv": partial(writing.save_csv, result.table()),
        f"{stem}.safetensors": result.save,
        f"{stem}.png": partial(writing.save_sweep_plot, result=result, goal=goal),
    }
    return writers | ({f"{stem}-best.safetensors": result.best.save} if result.best else {})


def _loss_curves_of(fitted: dict[str, Any]) -> Writers:
    """Return the figure that compares the named fits and sweeps, if any has a curve of its objective."""
    models = {name: each if isinstance(each, api.Model) else _best_run(each) for name, each in fitted.items()}
    drawn = {
        name: model
        for name, model in models.items()
        if model and model.history is not None and not np.isnan(model.history).any()
    }
    if not drawn:
        return {}
    have_one_objective = len({model.statistics.estimate for model in drawn.values()}) == 1
    solved = [model.objective for model in drawn.values() if model.converged]
    optimum = min(solved) if have_one_objective and solved else None
    passes = [fitted[name].history_cost["passes"][~np.isnan(fitted[name].history)] for name in drawn]
    x = "steps" if np.isnan(np.concatenate(passes)).any() else "passes"
    return {"loss_curves.png": _plot("loss_curves", {name: fitted[name] for name in drawn}, optimum=optimum, x=x)}


def _best_run(result: api.SweepResult) -> api.Model | None:
    """Return a fit of the best setting. Without folds the refit is that fit, and its `estimate` names its objective."""
    if result.best and result.status.shape[1] == 1:
        return result.best
    return None if result.best_index is None else result.model(result.best_index)


def _labelled(data: Config) -> tuple[Any, ...]:
    """(X, y, sample_weight, offset)"""
    return as_proportions(*map(data.get, ("X", "y", "sample_weight", "offset", "trials", "formula")))


def _held_out_loss(model: api.Model) -> float:
    """The entry at the step whose parameters it has, or the last before it."""
    assert model.validation_history is not None and model.history_steps is not None
    step = model.steps if model.best_step is None else model.best_step
    so_far = model.validation_history["log_loss"][model.history_steps <= step]
    return float(so_far[-1]) if so_far.size else np.nan


def _data(config: Config) -> tuple[Config, Loaded | None]:
    """Return (the data as keywords, the file that it is from)."""
    if "file" in config:
        selection = Selection(**{name: value for name, value in config.items() if name not in ("validation", "event")})
        loaded = load(selection)
        validation = load_validation(config["validation"], selection, loaded)
        event = {} if config["event"] is None else {"event": config["event"]}
        event |= {"missing": "indicator"} if config["missing"] == "indicator" else {}
        return loaded.arguments | event | {"categorical": selection.categories, "validation": validation}, loaded
    X, y = (datasets.generate if "generator" in config else datasets.bundled)(**config)
    return {"X": X, "y": y}, None


def _keywords(config: Config, data: Config) -> Config:
    keywords, grids = config | data, config.get("grid", {})
    swept = {name for grid in (grids if isinstance(grids, list) else [grids]) for name in grid}
    keywords |= (
        {"grid": list(map(_grid, grids)) if isinstance(grids, list) else _grid(grids)} if "grid" in config else {}
    )
    keywords |= {"solver": solver_from(config["solver"], swept)} if "solver" in config else {}
    keywords |= {"loss": loss_from(config["loss"])}
    keywords |= {"penalty": penalty_from(config["penalty"])} if config["penalty"] else {}
    if config.get("cv") is not None:  # it has its own held-out rows
        keywords.pop("validation", None)
    if isinstance(weights := config["class_weight"], dict):  # TOML's keys are text
        labels = {level_name(label): label for label in Labels.of(_labelled(data)[1]).values.tolist()}
        keywords["class_weight"] = {labels.get(name, name): weight for name, weight in weights.items()}
    return keywords


def _grid(given: Config) -> Config:
    """Return a grid, or a single point, with its solvers and schedules made."""
    grid = {name: with_schedules(values) for name, values in given.items() if name != "solver"}
    if isinstance(solvers := given.get("solver"), list):
        return {name: grid.get(name) for name in given} | {
            "solver": [solver_from(each, given, in_grid=True) for each in solvers]
        }
    return grid if solvers is None else {"solver": solver_from(solvers, given, in_grid=True)} | grid


def _check_gradient(data: Config) -> None:
    """At a random point, on the first rows."""
    dataset = read_dataset(
        data["X"],
        data["y"],
        Request(**{name: data[name] for name in data.keys() & {"categorical", "formula", "trials", "missing"}}),
    )
    rows, class_axis = dataset.observations[:2000], dataset.class_axis
    X = np.asarray(rows.X @ np.eye(rows.X.shape[1], min(rows.X.shape[1], 200)))
    coef = np.random.default_rng(0).standard_normal((*class_axis, X.shape[1])) / (1 + abs(X).max(0))
    api.check_gradient(api.Params(coef, np.zeros(class_axis)), X, rows.y, l2=1.0)


def _environment() -> dict[str, Any]:
    versions = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "optax", "numpy", "scipy")}
    return {
        "versions": {"jaxlogreg": jaxlogreg.__version__, "python": platform.python_version(), **versions},
        "device": jax.local_devices()[0].device_kind,
        "backend": jax.default_backend(),
        "system": platform.platform(),
    }
