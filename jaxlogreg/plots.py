"""Plots, for the `plot` extra. Each draws on the matplotlib axes that it is given, or on new ones, and returns them."""

from collections.abc import Mapping
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri

from jaxlogreg.inference.posterior import check_level, log_odds_stderr
from jaxlogreg.inputs.dataset import read_labels
from jaxlogreg.inputs.features import read_features
from jaxlogreg.inputs.labels import leading_class
from jaxlogreg.interface.text import printable, unknown
from jaxlogreg.model.model import Model
from jaxlogreg.model.predictor import posterior_if_any
from jaxlogreg.model.summary import coefficient_table
from jaxlogreg.scores.registry import higher_is_better
from jaxlogreg.sweeps.axes import first_replicates, is_absent, labelled, levels, over_replicates, spread_of_replicates
from jaxlogreg.sweeps.result import SweepResult

__all__ = [
    "batch_scaling",
    "calibration",
    "coefficient_path",
    "coefficients",
    "decision_boundary",
    "heat_map",
    "learning_curves",
    "loss_curves",
    "validation_curve",
]

_MOST_LABELS = 12
_COSTS = {  # each one's label, and how far its axis is linear
    "steps": ("step", 10),
    "passes": ("passes over the rows", 1),
    "seconds": ("seconds", 0.001),
}


def loss_curves(
    models: Mapping[str, Model], ax: Axes | None = None, *, optimum: float | None = None, x: str = "steps"
) -> Axes:
    """The objective by "steps", "passes" or "seconds", for models with a `history`.

    Given the `optimum`, it is the distance above that.
    """
    if x not in _COSTS:
        raise ValueError(unknown("value of x", x, list(_COSTS)))
    ax = _axes(ax)
    for name, model in models.items():
        if model.history is None:
            raise ValueError(f"{name!r} has no history: fit it with history=True")
        costs = {"steps": model.statistics.history_every * np.arange(len(model.history))} | (model.history_cost or {})
        if x not in costs:
            raise ValueError(f"{name!r} was saved without its {x}: fit it again, or plot it by steps")
        values = model.history
        if optimum is not None:
            values = np.maximum(values - optimum, 1e-15 * abs(optimum))
        ax.plot(costs[x], values, marker="o" if len(values) < 30 else None, markersize=4)
    ax.set(xlabel=_COSTS[x][0], ylabel="objective" if optimum is None else "objective above the optimum", yscale="log")
    ax.set_xscale("symlog", linthresh=_COSTS[x][1])
    ax.set_xlim(left=0)
    return _legend(ax, ax.lines[len(ax.lines) - len(models) :], models)


def learning_curves(
    models: Model | Mapping[str, Model] | SweepResult, ax: Axes | None = None, *, score: str = "log_loss"
) -> Axes:
    """A held-out score by step, for models fitted with `validation`, with a star at any best step.

    Beside the log loss, dashed, is the training objective for each unit of weight, with its penalty.
    A sweep has a line for each setting, and a band from the least to the greatest of its seeds and folds.
    """
    if isinstance(models, SweepResult):
        return _curves_of_a_sweep(models, _axes(ax), score)
    ax, lines, labels = _axes(ax), [], []
    for name, model in (models if isinstance(models, Mapping) else {"": models}).items():
        if model.validation_history is None or model.history is None:
            raise ValueError(f"{name or 'the model'} has no validation history: fit it with validation=(X, y)")
        if score not in model.validation_history:
            raise ValueError(unknown("score", score, list(model.validation_history)))
        steps, held = model.statistics.history_every * np.arange(len(model.history)), model.validation_history[score]
        lines += ax.plot(steps, held)
        colour, prefix = lines[-1].get_color(), f"{name}: " if name else ""
        labels.append(f"{prefix}held out")
        if score == "log_loss":
            lines += ax.plot(steps, model.history / (model.statistics.objective_weight or 1), "--", color=colour)
            labels.append(f"{prefix}training")
        if model.best_step is not None:
            ax.plot(model.best_step, np.interp(model.best_step, steps, held), "*", color=colour, markersize=12)
    ax.set(xlabel="step", ylabel=_score_label(score))
    return _legend(ax, lines, labels)


def batch_scaling(
    result: SweepResult, score: str, goal: float, ax: Axes | None = None, *, by: str | None = None
) -> Axes:
    """The steps to a goal against the batch size, at the best of the other settings (Shallue et al. 2019).

    A setting's steps are the median over its seeds and folds. The dashed line halves them as the batch doubles.
    There is a line for each value of the axis `by`, such as "solver".
    """
    ax, sizes = _axes(ax), result.settings[_axis(result, "batch_size")]
    sizes = np.array([result._statistics[0].rows if not size or is_absent(size) else size for size in sizes])
    steps, first = result.steps_to(score, goal), first_replicates(result.settings)
    typical = np.array([np.median(steps[first == index]) for index in first])
    if not np.isfinite(typical).any():
        raise ValueError(f"no setting reached a {score} of {goal:g}: ask for less, or run for longer")
    places, labels = (
        (np.zeros(len(sizes)), ["the best setting"]) if by is None else levels(result.settings[_axis(result, by)])
    )
    lines = []
    for place, label in enumerate(labels):
        x = np.unique(sizes[(places == place) & np.isfinite(typical)])
        fewest = [typical[(places == place) & (sizes == size)].min() for size in x]
        lines += ax.plot(x, fewest, "o-", label=" " + _plain(label))
    x = np.unique(sizes[np.isfinite(typical)])
    lines += ax.plot(x, typical[sizes == x[0]].min() * x[0] / x, "--", color="0.6", label=" perfect scaling")
    ax.set_xscale("log", base=2)
    ax.set(yscale="log", xlabel="batch size", ylabel=f"steps until the {_score_label(score)} is {goal:g}")
    return _legend(ax, lines, [*labels, "perfect scaling"])


def _curves_of_a_sweep(result: SweepResult, ax: Axes, score: str) -> Axes:
    score = "objective" if result.validation_history is None and score == "log_loss" else score
    curves, first, lines = result._curve(score), first_replicates(result.settings), []
    for index in np.unique(first):
        steps = result._history_every[index] * np.arange(curves.shape[-1])
        own = curves[first == index].reshape(-1, len(steps))
        lines += ax.plot(steps, own.mean(0))
        ax.fill_between(steps, own.min(0), own.max(0), color=lines[-1].get_color(), alpha=0.15, linewidth=0)
    ax.set(xlabel="step", ylabel=_score_label(score))
    if score in ("objective", "log_loss"):  # a run that blows up would flatten all the others
        ax.set_ylim(0.9 * np.nanmin(curves), 1.5 * np.nanmax(curves[..., 0]))
    axes = {name: labelled(values) for name, values in result.settings.items() if name != "seed"}
    labels = [
        ", ".join(f"{name} = {values[index]}" for name, values in axes.items() if values[index])
        for index in np.unique(first)
    ]
    return _legend(ax, lines, labels) if len(labels) <= _MOST_LABELS else ax


def validation_curve(
    result: SweepResult, ax: Axes | None = None, *, along: str | None = None, score: str | None = None
) -> Axes:
    """A score along one axis of the grid: a line for each setting of the others.

    The band is a standard deviation over seeds, where there are several, and otherwise a standard error over folds.
    """
    ax, along, (score, scores) = _axes(ax), _axis(result, along), _score(result, score)
    others = {name: labelled(values) for name, values in result.settings.items() if name not in (along, "seed")}
    x, means = _positions(ax, result.settings[along]), result._over_folds(scores)
    errors = np.ma.masked_invalid(scores).std(1, ddof=1).filled(0) / np.sqrt(scores.shape[1])
    first = np.arange(len(x)) if along == "seed" else first_replicates(result.settings)
    if not (is_first := first == np.arange(len(x))).all():
        means, errors = over_replicates(means, first), spread_of_replicates(means, first)
    groups = np.array([", ".join(f"{name} = {values[i]}" for name, values in others.items()) for i in range(len(x))])
    lines, labels = [], list(dict.fromkeys(groups.tolist()))
    for label in labels:
        at = np.flatnonzero(is_first & (groups == label))
        at = at[np.argsort(x[at])]
        lines += ax.plot(x[at], means[at], marker=".")
        ax.fill_between(
            x[at], (means - errors)[at], (means + errors)[at], color=lines[-1].get_color(), alpha=0.15, linewidth=0
        )
    if result.best_index is not None:
        ax.plot(x[result.best_index], means[result.best_index], "k*", markersize=12)
    ax.set(xlabel=along, ylabel=_score_label(score))
    return _legend(ax, lines, labels) if others and len(labels) <= _MOST_LABELS else ax


def heat_map(
    result: SweepResult, ax: Axes | None = None, *, x: str | None = None, y: str | None = None, score: str | None = None
) -> Axes:
    """A score over two axes of the grid. A setting that diverged is left blank.

    A cell is the mean over any seeds, at the best value of any further axis, and the title says so.
    Scattered points, which would leave most cells empty, are drawn as points.
    """
    names = sorted((name for name in result.settings if name not in (x, y)), key=lambda name: name == "seed")
    if len(result.settings) < 2:
        raise ValueError("a heat map needs a grid with two axes: use validation_curve")
    y, x = _axis(result, y or names.pop(0)), _axis(result, x or names.pop(0))
    ax, (score, scores) = _axes(ax), _score(result, score)
    (rows, row_labels), (columns, column_labels) = _levels(result.settings[y]), _levels(result.settings[x])
    means = (
        over_replicates(result._over_folds(scores), first_replicates(result.settings))
        if "seed" in names
        else result._over_folds(scores)
    )
    cells, colours = (
        np.full((len(row_labels), len(column_labels)), np.nan),
        "viridis" if higher_is_better(score) else "viridis_r",
    )
    if len(set(zip(rows, columns, strict=True))) <= cells.size / 2:
        columns, rows = _positions(ax, result.settings[x]), _positions(ax, result.settings[y], "y")
        ax.figure.colorbar(ax.scatter(columns, rows, c=means, cmap=colours), ax=ax, label=_score_label(score))
        names = [name for name in names if name == "seed"]
    else:
        (np.fmax if higher_is_better(score) else np.fmin).at(cells, (rows, columns), means)
        ax.figure.colorbar(
            ax.imshow(cells, origin="lower", aspect="auto", cmap=colours), ax=ax, label=_score_label(score)
        )
        for axis, labels in ((ax.xaxis, column_labels), (ax.yaxis, row_labels)):
            every = -(-len(labels) // _MOST_LABELS)
            axis.set_ticks(range(0, len(labels), every), labels[::every])
    if result.best_index is not None:
        ax.plot(columns[result.best_index], rows[result.best_index], "k*", markersize=12)
    ax.set(xlabel=x, ylabel=y)
    if further := [name for name in reversed(names) if len(_levels(result.settings[name])[1]) > 1]:
        said = ["the mean over seeds" if name == "seed" else f"at the best {name}" for name in further]
        ax.set_title(_plain(", ".join(said)), fontsize="medium")
    return ax


def coefficient_path(result: SweepResult, ax: Axes | None = None, *, along: str | None = None) -> Axes:
    """Each coefficient along one axis of the grid, averaged over folds, with the other axes at their best."""
    ax, along = _axes(ax), _axis(result, along)
    chosen = np.ones(len(result.coef), bool)
    for places, _ in (_levels(values) for name, values in result.settings.items() if name != along):
        chosen &= places == places[result.best_index or 0]
    x = _positions(ax, result.settings[along])
    at = np.flatnonzero(chosen)[np.argsort(x[chosen])]
    paths = result.coef[at].mean(1).reshape(len(at), -1)
    names = _term_names(result.classes, result.feature_names)
    largest = np.argsort(-abs(paths).sum(0))
    ax.plot(x[at], paths[:, largest[10:500]], color="0.8", linewidth=0.7)
    lines = ax.plot(x[at], paths[:, largest[:10]])
    if result.best_index is not None:
        ax.axvline(x[result.best_index], color="k", linestyle=":", linewidth=1)
    ax.set(xlabel=along, ylabel="coefficient")
    return _legend(ax, lines, [names[index] for index in largest[:10]], loc="upper left", bbox_to_anchor=(1, 1))


def coefficients(model: Model, ax: Axes | None = None, *, level: float = 0.95, most: int = 30) -> Axes:
    """The `most` clearest coefficients, with their intervals if the model has a posterior."""
    ax, posterior = _axes(ax), posterior_if_any(model)
    table = coefficient_table(model, posterior, level)
    rows = (
        np.arange(len(table["coef"]))
        .reshape(np.atleast_2d(model.coef).shape[0], -1)[:, int(model.statistics.intercept) :]
        .ravel()
    )
    shown = np.sort(np.argsort(-abs(table.get("z", table["coef"])[rows]))[:most])
    coef, names = table["coef"][rows[shown]], _term_names(model.classes, model.feature_names)
    ax.axvline(0, color="0.7", linewidth=1)
    ax.errorbar(
        coef,
        np.arange(len(shown)),
        xerr=None if posterior is None else table["high"][rows[shown]] - coef,
        fmt="o",
        markersize=4,
    )
    ax.set_yticks(range(len(shown)), [_plain(names[index]) for index in shown])
    ax.set_ylim(len(shown) - 0.5, -0.5)
    ax.set_xlabel("coefficient" + (f", with its {100 * level:g}% interval" if posterior else ""))
    return ax


def calibration(
    model: Model,
    X: Any,
    y: Any,
    ax: Axes | None = None,
    *,
    bins: int = 10,
    sample_weight: Any = None,
    offset: Any = None,
) -> Axes:
    """Observed frequency against predicted probability, in bins of equal weight. For many classes, of the likeliest."""
    ax, probabilities = _axes(ax), model.predict_proba(X, offset)
    labels, weight = read_labels(probabilities, y, sample_weight)
    truth = labels.encode_known(model.classes, weight)
    weight = np.ones(len(probabilities)) if weight is None else weight
    binary = len(model.classes) == 2
    guess = probabilities.argmax(1)
    right = truth[np.arange(len(truth)), guess] if truth.ndim == 2 else guess == truth
    predicted, observed = (probabilities[:, 1], truth) if binary else (probabilities.max(1), right)
    edges = np.quantile(predicted, np.arange(1, bins) / bins, weights=weight, method="inverted_cdf")
    sums = np.array(
        [np.bincount(np.searchsorted(edges, predicted), weight * part) for part in (1, predicted, observed)]
    )
    count, (mean, frequency) = sums[0, sums[0] > 0], sums[1:, sums[0] > 0] / sums[0, sums[0] > 0]
    ax.plot([0, 1], [0, 1], color="0.7", linewidth=1)
    ax.errorbar(mean, frequency, yerr=np.sqrt(mean * (1 - mean) / count), fmt="o-", markersize=4)
    what = _plain(model.classes[1]) if binary else "the likeliest class"
    ax.set(xlabel=f"predicted probability of {what}", ylabel="observed frequency")
    return ax


def decision_boundary(model: Model, X: Any, y: Any, ax: Axes | None = None, *, level: float = 0.95) -> Axes:
    """Two features, the rows and the boundary. With a posterior, the band in which the boundary may lie."""
    check_level(level)
    if len(model.feature_names) != 2 or any(column.levels for column in model._encoding.columns or ()):
        raise ValueError(f"a decision boundary needs two numeric features, and the model has {model.feature_names[:8]}")
    ax, matrix = _axes(ax), read_features(X, model._encoding)[0]
    points = np.asarray(matrix.toarray() if hasattr(matrix, "toarray") else matrix, float)
    truth = leading_class(read_labels(points, y, None)[0].encode_known(model.classes))
    margins = 0.08 * np.ptp(points, axis=0) + 1e-9
    across, up = np.meshgrid(*np.linspace(points.min(0) - margins, points.max(0) + margins, 300).T)
    mesh = np.c_[across.ravel(), up.ravel()]
    z = model.decision_function(mesh, offset=0)
    if z.ndim == 2:
        colours = [f"C{index}" for index in range(len(model.classes))]
        ax.contourf(
            across, up, z.argmax(1).reshape(up.shape), np.arange(len(colours) + 1) - 0.5, colors=colours, alpha=0.15
        )
    else:
        if posterior := posterior_if_any(model):
            reach = ndtri((1 + level) / 2)
            in_errors = z / log_odds_stderr(posterior, mesh)
            ax.contourf(across, up, in_errors.reshape(up.shape), [-reach, reach], colors=["0.85"])
        ax.contour(across, up, z.reshape(up.shape), [0], colors="k", linewidths=1.5)
    dots = [
        ax.scatter(points[truth == index, 0], points[truth == index, 1], s=14, color=f"C{index}", zorder=3)
        for index in range(len(model.classes))
    ]
    ax.set(xlabel=_plain(model.feature_names[0]), ylabel=_plain(model.feature_names[1]))
    return _legend(ax, dots, model.classes)


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def _plain(text: Any) -> str:
    """Dollar signs would start mathematics."""
    return printable(text).replace("$", r"\$")


def _legend(ax: Axes, artists: Any, labels: Any, **place: Any) -> Axes:
    shown = [" " + _plain(label) for label in labels]  # a leading _ would hide one
    ax.legend(list(artists), shown, fontsize="small", **place)
    return ax


def _term_names(classes: np.ndarray, features: list[str]) -> list[str]:
    return features if len(classes) == 2 else [f"{label}: {name}" for label in classes for name in features]


def _axis(result: SweepResult, name: str | None) -> str:
    """By default the axis with the most values, other than the seed."""
    if name is not None and name not in result.settings:
        raise ValueError(unknown("axis", name, list(result.settings)))
    return name or max(result.settings, key=lambda name: (name != "seed", len(_levels(result.settings[name])[1])))


def _score(result: SweepResult, name: str | None) -> tuple[str, np.ndarray]:
    if (name := name or result.select) not in result.scores:
        raise ValueError(unknown("score", name, list(result.scores)))
    return name, result.scores[name]


def _score_label(name: str) -> str:
    return _plain(name.replace("_", " "))


def _levels(values: np.ndarray) -> tuple[np.ndarray, list[str]]:
    places, labels = levels(values)
    return places, list(map(_plain, labels))


def _positions(ax: Axes, values: np.ndarray, axis: str = "x") -> np.ndarray:
    """Return where each setting lies along an axis, which is given the scale that suits them."""
    if values.ndim > 1 or values.dtype.kind not in "iuf":
        places, labels = _levels(values)
        getattr(ax, f"set_{axis}ticks")(range(len(labels)), labels)
        return places
    if (positive := values[values > 0]).size and positive.max() > 20 * positive.min():
        scale = {"value": "symlog", "linthresh": positive.min()} if (values <= 0).any() else {"value": "log"}
        getattr(ax, f"set_{axis}scale")(**scale)
    return values
