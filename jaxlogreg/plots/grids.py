"""Plots of a sweep's scores and coefficients over its grid, and of a study's scores over its layers."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes

from jaxlogreg.interface.text import unknown
from jaxlogreg.plots.drawing import (
    MOST_LABELS,
    grid_axis,
    line_styles,
    new_or_given,
    plain,
    plain_levels,
    positions,
    score_label,
    term_names,
    with_clear_legend,
    with_legend,
)
from jaxlogreg.scores.registry import higher_is_better
from jaxlogreg.sweeps.axes import first_replicates, labelled, over_replicates, spread_of_replicates
from jaxlogreg.sweeps.probes.result import Sweeps
from jaxlogreg.sweeps.result import SweepResult


def validation_curve(
    result: SweepResult, ax: Axes | None = None, *, along: str | None = None, score: str | None = None
) -> Axes:
    """A score along one axis of the grid: a line for each setting of the others.

    The band is a standard deviation over seeds, where there are several, and otherwise a standard error over folds.
    """
    ax, along, (score, scores) = new_or_given(ax), grid_axis(result, along), _score(result, score)
    others = {name: labelled(values) for name, values in result.settings.items() if name not in (along, "seed")}
    x, means = positions(ax, result.settings[along]), result._over_folds(scores)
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
    ax.set(xlabel=along, ylabel=score_label(score))
    return with_legend(ax, lines, labels) if others and len(labels) <= MOST_LABELS else ax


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
    y, x = grid_axis(result, y or names.pop(0)), grid_axis(result, x or names.pop(0))
    ax, (score, scores) = new_or_given(ax), _score(result, score)
    (rows, row_labels), (columns, column_labels) = plain_levels(result.settings[y]), plain_levels(result.settings[x])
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
        columns, rows = positions(ax, result.settings[x]), positions(ax, result.settings[y], "y")
        ax.figure.colorbar(ax.scatter(columns, rows, c=means, cmap=colours), ax=ax, label=score_label(score))
        names = [name for name in names if name == "seed"]
    else:
        (np.fmax if higher_is_better(score) else np.fmin).at(cells, (rows, columns), means)
        ax.figure.colorbar(
            ax.imshow(cells, origin="lower", aspect="auto", cmap=colours), ax=ax, label=score_label(score)
        )
        for axis, labels in ((ax.xaxis, column_labels), (ax.yaxis, row_labels)):
            every = -(-len(labels) // MOST_LABELS)
            axis.set_ticks(range(0, len(labels), every), labels[::every])
    if result.best_index is not None:
        ax.plot(columns[result.best_index], rows[result.best_index], "k*", markersize=12)
    ax.set(xlabel=x, ylabel=y)
    if further := [name for name in reversed(names) if len(plain_levels(result.settings[name])[1]) > 1]:
        said = ["the mean over seeds" if name == "seed" else f"at the best {name}" for name in further]
        ax.set_title(plain(", ".join(said)), fontsize="medium")
    return ax


def coefficient_path(result: SweepResult, ax: Axes | None = None, *, along: str | None = None) -> Axes:
    """Each coefficient along one axis of the grid, averaged over folds, with the other axes at their best."""
    ax, along = new_or_given(ax), grid_axis(result, along)
    chosen = np.ones(len(result.coef), bool)
    for places, _ in (plain_levels(values) for name, values in result.settings.items() if name != along):
        chosen &= places == places[result.best_index or 0]
    x = positions(ax, result.settings[along])
    at = np.flatnonzero(chosen)[np.argsort(x[chosen])]
    paths = result.coef[at].mean(1).reshape(len(at), -1)
    names = term_names(result.classes, result.feature_names)
    largest = np.argsort(-abs(paths).sum(0))
    ax.plot(x[at], paths[:, largest[10:500]], color="0.8", linewidth=0.7)
    lines = ax.plot(x[at], paths[:, largest[:10]])
    if result.best_index is not None:
        ax.axvline(x[result.best_index], color="k", linestyle=":", linewidth=1)
    ax.set(xlabel=along, ylabel="coefficient")
    return with_legend(ax, lines, [names[index] for index in largest[:10]], loc="upper left", bbox_to_anchor=(1, 1))


def layer_curves(
    found: Sweeps, ax: Axes | None = None, *, score: str | None = None, scores: Mapping[str, np.ndarray] | None = None
) -> Axes:
    """Draw a score across a study's sets of features, with a line for each target.

    By default it is the score that chose each pair's setting, from `best_scores`. For test rows, pass the result of
    `found.evaluate` as `scores`.
    """
    scores, score = found.best_scores if scores is None else scores, score or found.select
    if not isinstance(scores, Mapping):
        raise ValueError("scores must be the whole dict that found.evaluate returns: choose among them with score=")
    if score not in scores:
        raise ValueError(unknown("score", score, list(scores)))
    ax, lines = new_or_given(ax), []
    are_numbers = all(type(name) in (int, float) for name in found.features)
    x = np.array(found.features) if are_numbers else np.arange(len(found.features))
    order = np.argsort(x)
    for target, values, (dashes, colour) in zip(found.targets, scores[score].T, line_styles(), strict=False):
        lines += ax.plot(x[order], values[order], linestyle=dashes, color=colour, marker=".", label=plain(target))
    shown = order[:: -(-len(x) // MOST_LABELS)]
    ax.set_xticks(x[shown], [plain(found.features[index]) for index in shown])
    ax.set(xlabel="layer", ylabel=score_label(score))
    ax.grid(alpha=0.25, linewidth=0.5)
    labels = [name if isinstance(name, str) else f"target {name}" for name in found.targets]
    return with_clear_legend(ax, lines, labels) if len(lines) <= MOST_LABELS else ax


def _score(result: SweepResult, name: str | None) -> tuple[str, np.ndarray]:
    """Return the name of a score, and its values. They are NaN for a run that blew up, or that never met the goal."""
    if (name := name or result.select) not in result._criteria:
        raise ValueError(unknown("score", name, list(result._criteria)))
    values = result._criteria[name]

    return name, np.where(np.isinf(values), np.nan, values)
