"""Results as JSON, CSV and images."""

import csv
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from jaxlogreg.interface.text import printable
from jaxlogreg.model.model import Model
from jaxlogreg.model.predictor import posterior_if_any
from jaxlogreg.sweeps.axes import describe_value, levels
from jaxlogreg.sweeps.result import SweepResult

Goal = tuple[str, float] | None
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def model_record(model: Model) -> dict[str, Any]:
    """For two classes `coef` and `stderr` are name -> value; for more, class -> name -> value."""
    names, stats = model.feature_names, model.statistics

    def by_name(coef: np.ndarray) -> dict[str, Any]:
        if coef.ndim == 1:
            return dict(zip(names, coef.tolist(), strict=True))
        return {str(label): by_name(row) for label, row in zip(model.classes, coef, strict=True)}

    posterior = posterior_if_any(model)
    stderr = posterior.stderr if posterior else None
    return {
        "status": model.status.name,
        "rows": stats.rows,
        "classes": model.classes,
        "intercept": model.intercept,
        "coef": by_name(model.coef),
        "stderr": stderr and by_name(stderr.coef),
        "intercept_stderr": stderr and stderr.intercept,
        "objective": model.objective,
        "deviance": stats.deviance,
        "steps": model.steps,
        "device": stats.device,
        "notes": stats.notes,
        "best_step": model.best_step,
        "history_steps": model.history_steps,
        "validation_history": model.validation_history,
        "history_cost": model.history_cost,
    }


def sweep_record(result: SweepResult) -> dict[str, Any]:
    best = result.best and model_record(result.best)
    return {"select": result.select, "best_setting": result.best_setting, "best": best, "members": result.table()}


def to_json(value: Any) -> str:
    return json.dumps(_plain(value), indent=2, allow_nan=False)


def save_json(value: Any, path: Path) -> None:
    path.write_text(to_json(value) + "\n", encoding="utf-8")


def write_csv(columns: Mapping[str, Any], file: TextIO) -> None:
    """Text that a spreadsheet would run as a formula is marked as text, with a leading apostrophe."""

    on_a_terminal = file.isatty()

    def guarded(cell: Any) -> Any:
        cell = printable(cell) if on_a_terminal and isinstance(cell, str) else cell
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell

    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(guarded, columns))
    arrays = map(np.asarray, columns.values())
    writer.writerows(
        zip(
            *(array.tolist() if array.dtype.kind in "biuf" else map(guarded, array.tolist()) for array in arrays),
            strict=True,
        )
    )


def save_csv(columns: Mapping[str, Any], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        write_csv(columns, file)


def check_can_write(*paths: Path | None, image: Path | None = None) -> None:
    """Before a fit, so that a long one is not lost."""
    for path in filter(None, (*paths, image)):
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(
                f"cannot write {path}: {'it is a folder' if path.is_dir() else 'its folder does not exist'}"
            )
    if image is not None:
        from matplotlib.backend_bases import FigureCanvasBase

        if image.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
            raise ValueError(f"cannot write {image}: a plot's name should end in .png, .svg or .pdf")


def save_plot(path: Path, draw: Callable[[Any, Any], Any]) -> None:
    """`draw(the plots module, axes)`"""
    from matplotlib.figure import Figure

    from jaxlogreg import plots

    figure = Figure(layout="constrained")
    draw(plots, figure.subplots())
    figure.savefig(path, dpi=150)


def read_goal(keywords: dict[str, Any]) -> Goal:
    """Return the goal of a sweep's `keywords` as (a curve's name, the value), and have it looked for at every step."""
    if (goal := keywords["goal"]) is None:
        return None
    if len(goal) != 1 or not all(isinstance(value, int | float) for value in goal.values()):
        raise ValueError(f"the goal must be one score and a number, such as log_loss=0.3, but is {goal}")
    keywords["history"] = keywords.get("history") or True
    return next(iter(goal.items()))


def save_sweep_plot(path: Path, result: SweepResult, goal: Goal) -> None:
    if goal and "batch_size" in result.settings and np.isfinite(result.steps_to(*goal)).any():
        by = "solver" if "solver" in result.settings else None
        save_plot(path, lambda plots, ax: plots.batch_scaling(result, *goal, ax, by=by))
        return
    several = sum(levels(values)[0].any() for name, values in result.settings.items() if name != "seed") > 1
    save_plot(path, lambda plots, ax: (plots.heat_map if several else plots.validation_curve)(result, ax))


def _plain(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if callable(value):
        return describe_value(value)
    return str(value) if isinstance(value, Path) else value
