"""`jaxlogreg run`: from a config to a folder of results."""

import importlib.metadata
import importlib.util
import platform
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxlogreg
from jaxlogreg import api
from jaxlogreg.cli import datasets, writing
from jaxlogreg.cli.config import Config, read_config
from jaxlogreg.cli.reading import Selection, as_proportions, load, load_validation, note
from jaxlogreg.cli.solvers import penalty_from, solver_from, with_schedules
from jaxlogreg.inputs.dataset import read_dataset
from jaxlogreg.inputs.encoding import level_name
from jaxlogreg.inputs.labels import Labels
from jaxlogreg.inputs.request import Request
from jaxlogreg.model.predictor import posterior_if_any
from jaxlogreg.model.summary import coefficient_table
from jaxlogreg.progress import showing
from jaxlogreg.text import aligned, printable


def run(path: Path, folder: Path | None, overrides: Sequence[str] = (), trusted: bool = False) -> int:
    """A fit that does not converge is one of an experiment's results, so the exit code is still 0."""
    config, folder = read_config(path, overrides), folder or Path("results") / path.stem
    if (formula := config["data"].get("formula")) and not trusted:
        raise ValueError(f"the config holds the formula {formula!r}, which is code: if you trust it, give --trusted")
    data = _data(config["data"])
    fits = {name: _keywords(keywords, data) for name, keywords in config["fits"].items()}
    sweep = config["sweep"] and _keywords(config["sweep"], data)
    goal = writing.read_goal(sweep.pop("goal"), sweep) if sweep else None
    folder.mkdir(parents=True, exist_ok=True)
    can_plot = importlib.util.find_spec("matplotlib") is not None
    if not can_plot:
        note("There will be no plots, which need matplotlib: the `plot` extra has it.")

    results: dict[str, Any] = {}
    if config["check_gradient"]:
        _check_gradient(data)
        results["gradient_check"] = "passed"
        print("The analytic gradient agrees with autodiff.\n")
    if fits:
        results["fits"] = _run_fits(fits, folder, can_plot)
    devices = {record["device"] for record in results.get("fits", {}).values()}
    if sweep:
        result = api.sweep(**sweep)
        print(result.summary(100))
        results["sweep"] = writing.sweep_record(result)
        writing.save_csv(writing.sweep_table(result, goal), folder / "sweep.csv")
        result.save(folder / "sweep.safetensors")
        if result.best:
            devices.add(result.best.statistics.device)
            result.best.save(folder / "sweep-best.safetensors")
        if can_plot:
            writing.save_sweep_plot(folder / "sweep.png", result, goal)
    for name, content in (("results", results), ("config", config), ("environment", _environment())):
        (folder / f"{name}.json").write_text(writing.to_json(content) + "\n", encoding="utf-8")
    ran_on = f"Ran on {' and '.join(sorted(devices))}. " if devices else ""
    print(f"\n{ran_on}The results are in {printable(folder)}")
    return 0


def _run_fits(fits: dict[str, Config], folder: Path, can_plot: bool) -> dict[str, Any]:
    models, seconds = {}, {}
    for index, (name, keywords) in enumerate(fits.items(), 1):
        start = time.perf_counter()
        if keywords["checkpoint"]:  # each fit has its own, beside the results
            keywords = keywords | {"checkpoint": folder / f"{index}-{Path(keywords['checkpoint']).name}"}
        with showing(f"fit {index} of {len(fits)}"):
            models[name] = model = api.fit(**keywords)
        seconds[name] = time.perf_counter() - start
        stem = f"{index}-{re.sub(r'[^A-Za-z0-9]+', '-', name)[:40]}"  # a name is no path
        model.save(folder / f"{stem}.safetensors")
        if _is_a_file_name(name, fits):
            model.save(folder / f"{name}.safetensors")
        posterior = posterior_if_any(model)
        writing.save_csv(coefficient_table(model, posterior, 0.95), folder / f"{stem}.csv")
        if can_plot:
            writing.save_plot(folder / f"{stem}.png", lambda plots, ax: plots.coefficients(model, ax))  # noqa: B023
    accuracy = {name: model.score(*_labelled(fits[name])) for name, model in models.items()}
    columns = {
        "fit": list(models),
        "status": [model.status.name for model in models.values()],
        "steps": [f"{model.steps:,}" for model in models.values()],
        "objective": [f"{model.objective:.8g}" for model in models.values()],
        "|w|": [f"{np.linalg.norm(model.coef):.4g}" for model in models.values()],
        "training accuracy": [f"{value:.4f}" for value in accuracy.values()],
    }
    if validated := {name: model for name, model in models.items() if model.validation_history}:
        columns["held-out log loss"] = [f"{_held_out_loss(model):.5f}" for model in models.values()]
    print("\n".join(aligned(columns, left=2)))
    if can_plot and validated:
        writing.save_plot(folder / "learning_curves.png", lambda plots, ax: plots.learning_curves(validated, ax))
    if can_plot and (curves := {name: model for name, model in models.items() if model.history is not None}):
        one_objective = len({model.statistics.estimate for model in curves.values()}) == 1
        solved = [model.objective for model in curves.values() if model.converged]
        optimum = min(solved) if one_objective and solved else None
        writing.save_plot(folder / "loss_curves.png", lambda plots, ax: plots.loss_curves(curves, ax, optimum=optimum))
    return {
        name: writing.model_record(model) | {"seconds": seconds[name], "history": model.history}
        for name, model in models.items()
    }


def _labelled(data: Config) -> tuple[Any, ...]:
    """(X, y, sample_weight, offset)"""
    return as_proportions(*map(data.get, ("X", "y", "sample_weight", "offset", "trials", "formula")))


def _is_a_file_name(name: str, fits: Config) -> bool:
    """On any system, and that of no other result."""
    others = ["sweep", "sweep-best", *(other.lower() for other in fits if other != name)]
    return bool(re.fullmatch(r"[A-Za-z][\w-]{0,60}", name, re.ASCII)) and name.lower() not in others


def _held_out_loss(model: api.Model) -> float:
    """The entry at the step whose parameters it has, or the last before it."""
    assert model.validation_history is not None
    step = model.steps if model.best_step is None else model.best_step
    return float(model.validation_history["log_loss"][step // model.statistics.history_every])


def _data(config: Config) -> Config:
    if "file" in config:
        selection = Selection(**{name: value for name, value in config.items() if name not in ("validation", "event")})
        loaded = load(selection)
        validation = load_validation(config["validation"], selection, loaded)
        event = {} if config["event"] is None else {"event": config["event"]}
        event |= {"missing": "indicator"} if config["missing"] == "indicator" else {}
        return loaded.arguments | event | {"categorical": config["categorical"] or None, "validation": validation}
    X, y = (datasets.generate if "generator" in config else datasets.bundled)(**config)
    return {"X": X, "y": y}


def _keywords(config: Config, data: Config) -> Config:
    keywords, grid = config | data, dict(config.get("grid", {}))
    for name, values in grid.items():
        if name == "solver" and isinstance(values, list):
            grid[name] = [solver_from(solver, grid, in_grid=True) for solver in values]
        else:
            grid[name] = with_schedules(values)
    keywords |= {"grid": grid} if "grid" in config else {}
    keywords |= {"solver": solver_from(config["solver"], grid)} if "solver" in config else {}
    keywords |= {"penalty": penalty_from(config["penalty"])} if config["penalty"] else {}
    if config.get("cv") is not None:  # it has its own held-out rows
        keywords.pop("validation", None)
    if isinstance(weights := config["class_weight"], dict):  # TOML's keys are text
        labels = {level_name(label): label for label in Labels.of(_labelled(data)[1]).values.tolist()}
        keywords["class_weight"] = {labels.get(name, name): weight for name, weight in weights.items()}
    return keywords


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
