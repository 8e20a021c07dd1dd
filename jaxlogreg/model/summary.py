"""The coefficient table, as columns and as text."""

import textwrap
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from jaxlogreg.inference.posterior import Posterior
from jaxlogreg.inputs.numbers import some_of
from jaxlogreg.model.model import NOT_ASKED, Model, posterior_if_any
from jaxlogreg.objective.params import Params, to_theta
from jaxlogreg.solvers.status import Status
from jaxlogreg.text import aligned, printable

INTERCEPT = "(intercept)"
_KINDS = {"laplace": "from the inverse Hessian", "sandwich": "sandwich", "cluster": "cluster-robust"}


class Summary(str):
    """Text that shows as itself at a prompt and in a notebook."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, as in 0.95, but is {level!r}")


def coefficient_table(model: Model, posterior: Posterior | None, level: float) -> dict[str, np.ndarray]:
    check_level(level)
    has_intercept = model.statistics.intercept

    def column(params: Params) -> np.ndarray:
        return np.roll(to_theta(params), 1, axis=-1)[..., int(not has_intercept) :].ravel()

    terms = np.array([INTERCEPT] * has_intercept + model.feature_names)
    table = (
        {"term": terms}
        if model.coef.ndim == 1
        else {"class": model.classes.repeat(len(terms)), "term": np.tile(terms, len(model.classes))}
    )
    table["coef"] = coef = column(model.params)
    with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
        if posterior is not None:
            stderr, reach = column(posterior.stderr), ndtri((1 + level) / 2)
            z = coef / stderr
            table |= {
                "stderr": stderr,
                "z": z,
                "p": 2 * ndtr(-abs(z)),
                "low": coef - reach * stderr,
                "high": coef + reach * stderr,
            }
        return table | {"odds_ratio": np.exp(coef)}


def summarise(
    model: Model, level: float = 0.95, most_rows: int | None = None, more: str = "summary() or table()"
) -> Summary:
    stats, classes = model.statistics, model.classes.tolist()
    posterior = posterior_if_any(model)
    outcome = (
        f"{classes[1]!r} against {classes[0]!r}"
        if len(classes) == 2
        else f"{len(classes):,} classes ({some_of(classes, 5)})"
    )
    weight = "" if stats.weight == stats.rows else f", of total weight {stats.weight:,.6g}"
    best = "" if model.best_step is None else f", with the parameters of step {model.best_step:,}"
    ended = f"{model.status.name} after {model.steps:,} steps on {stats.device}{best}; {stats.rows:,} rows{weight}"
    lines = [
        printable(f"Logistic regression of {outcome}: {stats.estimate}"),
        *[ended] * (model.status != Status.NOT_FITTED),
        "",
        *_table_lines(coefficient_table(model, posterior, level), level, most_rows, more),
        "",
    ]
    aic = None if stats.deviance is None else stats.deviance + 2 * stats.n_parameters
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
    if len(classes) > 2:
        notes.append("There is no baseline class: between two, the log odds ratio is their coefficients' difference.")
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
    }
    hidden = len(table["term"]) - len(cells["term"])
    return aligned(cells, left=1 + ("class" in table)) + [f"... and {hidden:,} more: see {more}"] * (hidden > 0)
