"""Data as it comes: a formula evaluated, incomplete rows dropped, and counts turned into proportions."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxlogreg.inputs.counts import Counts
from jaxlogreg.inputs.encoding import Encoding
from jaxlogreg.inputs.missing import check_missing, complete_rows, rows_kept
from jaxlogreg.solvers.request import Request
from jaxlogreg.text import unknown

_BY_ROW = ("sample_weight", "offset", "trials", "clusters")


@dataclass(frozen=True)
class Arrived:
    X: Any
    y: Any
    sample_weight: Any
    offset: Any
    trials: Any
    clusters: Any
    kept: np.ndarray | None = None  # whether each of the given rows is among them
    counts: Counts | None = None
    encoding: Encoding | None = None  # where a formula has made X


def arrive(X: Any, y: Any, request: Request, known: Encoding | None = None) -> Arrived:
    """`known` is a fit's encoding, for further rows. Their X is then left as it is."""
    check_missing(request.missing)
    data = Arrived(X, y, *(getattr(request, name) for name in _BY_ROW))
    if request.formula is not None:
        data = _by_formula(data, request, known)
    else:
        check_indexes(X=X, y=y, **{name: getattr(data, name) for name in _BY_ROW})
        data = _complete(data) if request.missing == "drop" else data
    if data.y is None:
        raise ValueError("y is None: give the labels, or a formula with a left side")
    if data.trials is None:
        return data
    if request.event is not None:
        raise ValueError("with trials, y counts the event: leave out event, or pass trials - y")
    counts = Counts.of(data.y, data.trials, data.sample_weight)
    return replace(data, y=counts.proportions, sample_weight=counts.weight, counts=counts)


def _complete(data: Arrived) -> Arrived:
    parts = {name: getattr(data, name) for name in ("X", "y", *_BY_ROW)}
    if not (kept := complete_rows(**parts)).any() and len(kept):
        raise ValueError("every row has a missing value: leave out the columns that are empty")
    return replace(data, kept=kept, **{name: rows_kept(part, kept) for name, part in parts.items()})


def _by_formula(data: Arrived, request: Request, known: Encoding | None) -> Arrived:
    from jaxlogreg.inputs import formula

    if not isinstance(text := request.formula, str):
        raise ValueError(f"the formula must be text, as in 'y ~ a + b', but is {type(text).__name__}")
    if request.categorical or not request.fit_intercept:
        raise ValueError("say it in the formula: C(name) for a category, and - 1 for no intercept")
    frame, context = formula.as_pandas(data.X), formula.callers_names(text)
    named = {name: column for name in _BY_ROW if isinstance(column := getattr(data, name), str)}
    for column in set(named.values()) - set(frame.columns):
        raise ValueError(unknown("column", column, list(frame.columns)))
    data = replace(data, **{name: frame[column] for name, column in named.items()})
    check_indexes(X=data.X, y=data.y, **{name: getattr(data, name) for name in _BY_ROW})

    available = [name for name in frame.columns if name not in named.values() or name in formula.names_in(text)]
    used = formula.columns_used(text, known.formula.columns if known and known.formula else available)
    data = replace(data, X=frame[[name for name in used if name in frame.columns]])
    data = _complete(data) if request.missing == "drop" else data
    if data.y is None:
        y, trials = formula.response(text, data.X, context)
        if trials is not None and data.trials is not None:
            raise ValueError("the formula's left side gives the trials: leave out trials")
        data = replace(data, y=y, trials=data.trials if trials is None else trials)
    elif known is None and text.partition("~")[0].strip() and "~" in text:
        raise ValueError("the formula's left side gives the labels: pass y=None")
    if known:
        return data
    X, encoding = formula.learn(text, data.X, context)
    return replace(data, X=X, encoding=encoding)


def check_indexes(**inputs: Any) -> None:
    """Rows pair by position, which is not what pandas' users expect where indexes differ."""
    indexes = {name: value.index for name, value in inputs.items() if hasattr(getattr(value, "index", None), "equals")}
    names = list(indexes)
    for name in names[1:]:
        if len(indexes[name]) == len(indexes[names[0]]) and not indexes[name].equals(indexes[names[0]]):
            raise ValueError(
                f"{names[0]} and {name} have different pandas indexes: align them, or pass {name}.to_numpy()"
            )
