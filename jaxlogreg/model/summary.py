"""The coefficient table, as columns and as text."""

import textwrap
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from jaxlogreg.inference.posterior import Posterior, check_level
from jaxlogreg.inputs.labels import place_among
from jaxlogreg.inputs.numbers import some_of
from jaxlogreg.interface.text import aligned, printable
from jaxlogreg.model.predictor import NOT_ASKED, Predictor, free_parameters, posterior_if_any
from jaxlogreg.objective.params import joined
from jaxlogreg.solvers.status import Status

INTERCEPT = "(intercept)"
_KINDS = {"laplace": "from the inverse Hessian", "sandwich": "sandwich", "cluster": "cluster-robust"}


class Summary(str):
    """Text that shows as itself at a prompt and in a notebook."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def coefficient_table(
    model: Predictor, posterior: Posterior | None, level: float, baseline: Any = None
) -> dict[str, np.ndarray]:
    theta, classes = np.atleast_2d(joined(model.params)), model.classes
    contrasts = np.eye(len(theta))
    if baseline is not None and len(classes) == 2:
        contrasts *= 1 - 2 * place_among(classes, baseline, "baseline")
    elif baseline is not None:
        place = place_among(classes, baseline, "baseline")
        contrasts, classes = np.delete(contrasts - contrasts[place], place, 0), np.delete(classes, place)

    def column(by_class: np.ndarray) -> np.ndarray:
        return np.roll(by_class, 1, axis=-1)[:, int(not model.statistics.intercept) :].ravel()

    stderr = None
    if posterior is not None:
        within_terms = np.einsum("kdld->dkl", posterior.covariance.reshape(*theta.shape, *theta.shape))
        variances = np.einsum("ck,dkl,cl->cd", contrasts, within_terms, contrasts, optimize=True)
        stderr = column(np.where(posterior.aliased, np.nan, np.sqrt(variances)))
    terms = [INTERCEPT] * model.statistics.intercept + model.feature_names
    coef = column(theta if baseline is None else contrasts @ theta)
    table = estimates(terms, classes if model.coef.ndim == 2 else None, "coef", coef, stderr, level)
    with np.errstate(over="ignore"):
        ratios = {"odds_ratio": "coef", "odds_ratio_low": "low", "odds_ratio_high": "high"}
        return table | {name: np.exp(table[source]) for name, source in ratios.items() if source in table}


def estimates(
    terms: list[str], classes: np.ndarray | None, name: str, values: np.ndarray, stderr: np.ndarray | None, level: float
) -> dict[str, np.ndarray]:
    """Columns with Wald's tests and intervals. The values go class by class."""
    check_level(level)
    table = {"term": np.array(terms, str)}
    if classes is not None:
        table = {"class": classes.repeat(len(terms)), "term": np.tile(table["term"], len(classes))}
    if stderr is None:
        return table | {name: values}
    with np.errstate(divide="ignore", invalid="ignore"):
        z, reach = values / stderr, ndtri((1 + level) / 2) * stderr
    return table | {
        name: values,
        "stderr": stderr,
        "z": z,
        "p": 2 * ndtr(-abs(z)),
        "low": values - reach,
        "high": values + reach,
    }


def summarise(
    model: Predictor,
    level: float = 0.95,
    most_rows: int | None = None,
    more: str = "summary() or table()",
    baseline: Any = None,
) -> Summary:
    stats, classes = model.statistics, model.classes.tolist()
    posterior = posterior_if_any(model)
    outcome = (
        f"{classes[1]!r} against {classes[0]!r}"
        if len(classes) == 2
        else f"{len(classes):,} classes ({some_of(classes, 5)})"
    )
    weight = "" if stats.weight == stats.rows else f", of total weight {stats.weight:,.6g}"
    weight += f"; {stats.dropped:,} incomplete rows dropped" if stats.dropped else ""
    if baseline is not None:
        place = place_among(model.classes, baseline, "baseline")
        outcome = f"{classes[1 - place]!r}" if len(classes) == 2 else f"{len(classes) - 1:,} classes"
        outcome += f" against {classes[place]!r}"
    best = "" if model.best_step is None else f", with the parameters of step {model.best_step:,}"
    ended = f"{model.status.name} after {model.steps:,} steps on {stats.device}{best}; {stats.rows:,} rows{weight}"
    lines = [
        printable(f"Logistic regression of {outcome}: {stats.estimate}"),
        *[ended] * (model.status != Status.NOT_FITTED),
        "",
        *_table_lines(coefficient_table(model, posterior, level, baseline), level, most_rows, more),
        "",
    ]
    misfit = stats.deviance if stats.log_likelihood is None else -2 * stats.log_likelihood
    n_parameters = free_parameters(model)
    aic = None if misfit is None or n_parameters is None else misfit + 2 * n_parameters
    figures = {
        "Deviance": stats.deviance,
        "Null deviance": stats.null_deviance,
        "AIC": aic,
        "Objective": model.objective,
    }
    lines.append(
        "   ".join(
            f"{name} {value:,.{2 if abs(value) >= 10 else 5}f}"
            for name, value in figures.items()
            if value is not None and np.isfinite(value)
        )
    )
    notes = list(stats.notes)
    if posterior is not None:
        notes.insert(0, f"Standard errors: {_KINDS[posterior.kind]}.")
    elif model._posterior != NOT_ASKED:
        notes.insert(0, f"No standard errors: {model._posterior}.")
    if len(classes) > 2 and baseline is None:
        notes.append("There is no baseline class: for contrasts with one, pass baseline= to summary or table.")
    return Summary("\n".join(lines + [line for note in notes for line in textwrap.wrap(printable(note), 100)]))


def _table_lines(table: dict[str, np.ndarray], level: float, most_rows: int | None, more: str) -> list[str]:
    headings = {
        "stderr": "std. error",
        "low": f"{50 - 50 * level:g}%",
        "high": f"{50 + 50 * level:g}%",
        "odds_ratio": "odds ratio",
    }
    formats: dict[str, Callable[[Any], str]] = {
        "term": str,
        "class": str,
        "z": "{:.2f}".format,
        "p": lambda p: "<1e-16" if p < 1e-16 else f"{p:.3g}",
    }
    cells = {
        headings.get(name, name): [formats.get(name, "{:#.5g}".format)(cell) for cell in column[:most_rows]]
        for name, column in table.items()
        if not name.startswith("odds_ratio_")  # the lines would be too long
    }
    hidden = len(table["term"]) - len(cells["term"])
    return aligned(cells, left=1 + ("class" in table)) + [f"... and {hidden:,} more: see {more}"] * (hidden > 0)
