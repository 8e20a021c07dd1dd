"""Plots of histories."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxlogreg.interface.text import unknown
from jaxlogreg.model.model import Model
from jaxlogreg.plots.drawing import (
    MOST_LABELS,
    grid_axis,
    line_styles,
    new_or_given,
    plain,
    score_label,
    with_clear_legend,
    with_legend,
)
from jaxlogreg.scores.curves import Curves, curves_of
from jaxlogreg.solvers.status import Status
from jaxlogreg.sweeps.axes import first_replicates, is_absent, labelled, levels
from jaxlogreg.sweeps.result import SweepResult

_COST_LABELS = {"steps": "steps", "passes": "passes over the data", "seconds": "seconds"}
_MARKERS = "osD^v"
_MOST_MARKED_ENTRIES = 30
_ROUNDING = 1e-15  # of an objective
_WIDE_RANGE = 30  # if one curve is so many times as long as another, the axis of costs is logarithmic


def loss_curves(
    models: Mapping[str, Model | SweepResult], ax: Axes | None = None, *, optimum: float | None = None, x: str = "steps"
) -> Axes:
    """Draw the objective against "steps", "passes" or "seconds", for named models and sweeps that have a `history`.

    A sweep is drawn at its best setting, which the legend names. Its line is the median over the seeds and any folds,
    and its band goes from their least to their greatest. A run that has stopped counts with its last value.
    Given the `optimum`, the curves show the distance above it.
    """
    if x not in _COST_LABELS:
        raise ValueError(unknown("value of x", x, list(_COST_LABELS)))
    if not isinstance(models, Mapping):
        raise ValueError("loss_curves takes a dict of named models and sweeps, such as {'Adam': result}")
    found = {name: _costs_and_objectives(name, each, x) for name, each in models.items()}
    ax, lines, markers = new_or_given(ax), [], itertools.cycle(_MARKERS)
    styles = line_styles()
    for (name, (costs, objectives)), (dashes, colour) in zip(found.items(), styles, strict=False):
        if optimum is not None:
            objectives = np.maximum(objectives - optimum, _ROUNDING * abs(optimum))
        marker = next(markers) if len(costs) < _MOST_MARKED_ENTRIES else None
        median = np.median(objectives, axis=0)
        lines += ax.plot(
            costs, median, linestyle=dashes, color=colour, marker=marker, markersize=3.5, label=plain(name)
        )
        if len(objectives) > 1:
            ax.fill_between(costs, objectives.min(0), objectives.max(0), color=colour, alpha=0.2, linewidth=0)
    ax.set(
        xlabel=_COST_LABELS[x], ylabel="objective" if optimum is None else "objective above the optimum", yscale="log"
    )
    if optimum is not None:  # a distance that is lost in rounding is below the axes, and does not stretch them
        distances = np.concatenate([objectives.ravel() for _, objectives in found.values()]) - optimum
        ax.set_ylim(bottom=min(distances[distances > 10 * _ROUNDING * abs(optimum)] / 3, default=None))
    _scale_the_costs(ax, [costs for costs, _ in found.values()])
    ax.grid(alpha=0.25, linewidth=0.5)
    labels = [_with_best_setting(name, each) for name, each in models.items()]
    return with_clear_legend(ax, lines, labels)


def _costs_and_objectives(name: str, fitted: Model | SweepResult, x: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the cost at each entry, and the objectives of one fit or of the best setting's runs, (runs, entries)."""
    if fitted.history is None:
        raise ValueError(f"{name!r} has no history: fit it with history=True")
    runs: list[Any] = [curves_of(fitted)] if isinstance(fitted, Model) else _runs_of_the_best_setting(name, fitted)
    length = max(len(run.history_steps) for run in runs)
    if not length:
        raise ValueError(f"{name!r} ended before the first step of its history: list earlier steps")
    costs, objectives = np.full((2, len(runs), length), np.nan)
    for index, run in enumerate(runs):
        own = ({"steps": run.history_steps} | (run.history_cost or {})).get(x)
        if own is None or np.isnan(own).any():
            raise ValueError(f"the {x} of {name!r} are not known: plot it by steps")
        if np.isnan(run.history).any():
            raise ValueError(f"{name!r} has no curve of its objective: leave out record_objective=False")
        if len(own):
            costs[index, : len(own)] = own
            objectives[index, : len(own)] = run.history
    return np.maximum.accumulate(np.nanmedian(costs, axis=0)), _with_last_values_kept(objectives)


def _with_last_values_kept(curves: np.ndarray) -> np.ndarray:
    """Return (runs, entries) curves in which a run that has stopped keeps its last value, until they all have."""
    has_a_value = ~np.isnan(curves)
    last = np.maximum.accumulate(has_a_value * np.arange(curves.shape[1]), axis=1)
    return np.where(has_a_value.any(0), np.take_along_axis(curves, last, axis=1), np.nan)


def _runs_of_the_best_setting(name: str, result: SweepResult) -> list[Curves]:
    if result.best_index is None:
        raise ValueError(f"the sweep {name!r} has no best setting: draw one of its fits, with result.model(setting)")
    seeds = np.flatnonzero(first_replicates(result.settings) == result.best_index)
    return [curves_of(result).of_member(member) for member in itertools.product(seeds, range(result.status.shape[1]))]


def _with_best_setting(name: str, fitted: Model | SweepResult) -> str:
    """Return a label for the legend, such as "Adam (learning rate 0.01)"."""
    if isinstance(fitted, Model):
        return name
    chosen = {key: labelled(values)[fitted.best_index] for key, values in fitted.settings.items() if key != "seed"}
    described = ", ".join(f"{key.replace('_', ' ')} {value}" for key, value in chosen.items() if value)
    return f"{name} ({described})" if described else name


def _scale_the_costs(ax: Axes, all_costs: list[np.ndarray]) -> None:
    """Make the axis logarithmic if the curves differ widely in length, or if their entries are on a log scale."""
    positive = [costs[costs > 0] for costs in all_costs if (costs > 0).any()]
    if positive and max(map(np.max, positive)) > _WIDE_RANGE * min(map(np.median, positive)):
        ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(min(map(np.min, positive)))), linscale=0.4)
    ax.set_xlim(left=0)


def learning_curves(
    models: Model | Mapping[str, Model] | SweepResult, ax: Axes | None = None, *, score: str = "log_loss"
) -> Axes:
    """A held-out score by step, for models fitted with `validation`, with a star at any best step.

    Beside the log loss, dashed, is the training objective for each unit of weight, with its penalty.
    A sweep has a line for each setting, and a band from the least to the greatest of its seeds and folds.
    """
    if isinstance(models, SweepResult):
        return _curves_of_a_sweep(models, new_or_given(ax), score)
    ax, lines, labels = new_or_given(ax), [], []
    for name, model in (models if isinstance(models, Mapping) else {"": models}).items():
        if isinstance(model, SweepResult):
            raise ValueError(f"{name!r} is a sweep: pass it alone, or pass one of its fits, such as its best")
        if model.validation_history is None or model.history is None or model.history_steps is None:
            raise ValueError(f"{name or 'the model'} has no validation history: fit it with validation=(X, y)")
        if score not in model.validation_history:
            raise ValueError(unknown("score", score, list(model.validation_history)))
        if not len(model.history):
            raise ValueError(f"{name or 'the model'} ended before the first step of its history: list earlier steps")
        steps, held = model.history_steps, model.validation_history[score]
        lines += ax.plot(steps, held)
        colour, prefix = lines[-1].get_color(), f"{name}: " if name else ""
        labels.append(f"{prefix}held out")
        if score == "log_loss" and not np.isnan(model.history).any():
            lines += ax.plot(steps, model.history / (model.statistics.objective_weight or 1), "--", color=colour)
            labels.append(f"{prefix}training")
        if model.best_step is not None:
            ax.plot(model.best_step, np.interp(model.best_step, steps, held), "*", color=colour, markersize=12)
    ax.set(xlabel="step", ylabel=score_label(score))
    return with_legend(ax, lines, labels)


def batch_scaling(
    result: SweepResult, score: str, goal: float, ax: Axes | None = None, *, by: str | None = None
) -> Axes:
    """The steps to a goal against the batch size, at the best of the other settings (Shallue et al. 2019).

    A setting's steps are the median over its seeds and folds. The dashed line halves them as the batch doubles.
    There is a line for each value of the axis `by`, such as "solver".
    """
    ax, sizes = new_or_given(ax), result.settings[grid_axis(result, "batch_size")]
    sizes = np.array([result._statistics[0].rows if not size or is_absent(size) else size for size in sizes])
    steps, first = result.steps_to(score, goal), first_replicates(result.settings)
    typical = np.array([np.median(steps[first == index]) for index in first])
    if not np.isfinite(typical).any():
        raise ValueError(f"no setting reached a {score} of {goal:g}: ask for less, or run for longer")
    places, labels = (
        (np.zeros(len(sizes)), ["the best setting"]) if by is None else levels(result.settings[grid_axis(result, by)])
    )
    lines = []
    for place, label in enumerate(labels):
        x = np.unique(sizes[(places == place) & np.isfinite(typical)])
        fewest = [typical[(places == place) & (sizes == size)].min() for size in x]
        lines += ax.plot(x, fewest, "o-", label=" " + plain(label))
    x = np.unique(sizes[np.isfinite(typical)])
    lines += ax.plot(x, typical[sizes == x[0]].min() * x[0] / x, "--", color="0.6", label=" perfect scaling")
    ax.set_xscale("log", base=2)
    ax.set(yscale="log", xlabel="batch size", ylabel=f"steps until the {score_label(score)} is {goal:g}")
    return with_legend(ax, lines, [*labels, "perfect scaling"])


def _height_of_sound_runs(result: SweepResult, curves: np.ndarray) -> float:
    """Return the greatest first entry, among the runs that have not diverged if there are any."""
    first, is_sound = curves[..., 0], (result.status != Status.DIVERGED) & ~np.isnan(curves[..., 0])
    return float(np.nanmax(first[is_sound] if is_sound.any() else first))


def _curves_of_a_sweep(result: SweepResult, ax: Axes, score: str) -> Axes:
    score = "objective" if result.validation_history is None and score == "log_loss" else score
    curves, first, lines = result._curve(score), first_replicates(result.settings), []
    assert result.history_steps is not None
    if not curves.size:
        raise ValueError("every fit ended before the first step of its history: list earlier steps")
    for index in np.unique(first):
        steps = np.fmax.reduce(result.history_steps[first == index], axis=(0, 1))
        own = _with_last_values_kept(curves[first == index].reshape(-1, len(steps)))
        lines += ax.plot(steps, own.mean(0))
        ax.fill_between(steps, own.min(0), own.max(0), color=lines[-1].get_color(), alpha=0.15, linewidth=0)
    ax.set(xlabel="step", ylabel=score_label(score))
    if score in ("objective", "log_loss"):  # a run that blows up would flatten all the others
        ax.set_ylim(0.9 * np.nanmin(curves), 1.5 * _height_of_sound_runs(result, curves))
    axes = {name: labelled(values) for name, values in result.settings.items() if name != "seed"}
    labels = [
        ", ".join(f"{name} = {values[index]}" for name, values in axes.items() if values[index])
        for index in np.unique(first)
    ]
    return with_legend(ax, lines, labels) if len(labels) <= MOST_LABELS else ax
