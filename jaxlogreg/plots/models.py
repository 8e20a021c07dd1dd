"""Plots of one model."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri

from jaxlogreg.inference.posterior import check_level, log_odds_stderr
from jaxlogreg.inputs.dataset import read_labels
from jaxlogreg.inputs.features import read_features
from jaxlogreg.inputs.labels import leading_class
from jaxlogreg.model.model import Model
from jaxlogreg.model.predictor import posterior_if_any
from jaxlogreg.model.summary import coefficient_table
from jaxlogreg.plots.drawing import new_or_given, plain, term_names, with_legend


def coefficients(model: Model, ax: Axes | None = None, *, level: float = 0.95, most: int = 30) -> Axes:
    """The `most` clearest coefficients, with their intervals if the model has a posterior."""
    ax, posterior = new_or_given(ax), posterior_if_any(model)
    table = coefficient_table(model, posterior, level)
    rows = (
        np.arange(len(table["coef"]))
        .reshape(np.atleast_2d(model.coef).shape[0], -1)[:, int(model.statistics.intercept) :]
        .ravel()
    )
    shown = np.sort(np.argsort(-abs(table.get("z", table["coef"])[rows]))[:most])
    coef, names = table["coef"][rows[shown]], term_names(model.classes, model.feature_names)
    ax.axvline(0, color="0.7", linewidth=1)
    ax.errorbar(
        coef,
        np.arange(len(shown)),
        xerr=None if posterior is None else table["high"][rows[shown]] - coef,
        fmt="o",
        markersize=4,
    )
    ax.set_yticks(range(len(shown)), [plain(names[index]) for index in shown])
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
    ax, probabilities = new_or_given(ax), model.predict_proba(X, offset)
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
    what = plain(model.classes[1]) if binary else "the likeliest class"
    ax.set(xlabel=f"predicted probability of {what}", ylabel="observed frequency")
    return ax


def decision_boundary(model: Model, X: Any, y: Any, ax: Axes | None = None, *, level: float = 0.95) -> Axes:
    """Two features, the rows and the boundary. With a posterior, the band in which the boundary may lie."""
    check_level(level)
    if len(model.feature_names) != 2 or any(column.levels for column in model._encoding.columns or ()):
        raise ValueError(f"a decision boundary needs two numeric features, and the model has {model.feature_names[:8]}")
    ax, matrix = new_or_given(ax), read_features(X, model._encoding)[0]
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
    ax.set(xlabel=plain(model.feature_names[0]), ylabel=plain(model.feature_names[1]))
    return with_legend(ax, dots, model.classes)
