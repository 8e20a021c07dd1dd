"""Data as it comes: a formula evaluated, incomplete rows dropped, and counts turned into proportions."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse

from jaxlogreg.inputs.counts import Counts
from jaxlogreg.inputs.encoding import Encoding
from jaxlogreg.inputs.labels import is_missing
from jaxlogreg.inputs.numbers import in_narwhals, in_scipy, is_frame, to_array
from jaxlogreg.inputs.request import Request
from jaxlogreg.inputs.terms import columns_used, names_in, sides
from jaxlogreg.interface.text import unknown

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
    from jaxlogreg.inputs.frames import Frame, choose_fills

    if not isinstance(text := request.formula, str):
        raise ValueError(f"the formula must be text, as in 'y ~ a + b', but is {type(text).__name__}")
    if request.categorical or not request.fit_intercept:
        raise ValueError("say it in the formula: C(name) for a category, and - 1 for no intercept")
    frame, context = Frame(data.X), formula.callers_names(text)
    context |= known.formula.context if known and known.formula else {}
    named = {name: column for name in _BY_ROW if isinstance(column := getattr(data, name), str)}
    for column in set(named.values()) - set(frame.names):
        raise ValueError(unknown("column", column, frame.names))
    columns: dict[str, Any] = {name: frame.with_gaps(column) for name, column in named.items()}
    data = replace(data, **columns)
    check_indexes(X=data.X, y=data.y, **{name: getattr(data, name) for name in _BY_ROW})

    available = [name for name in frame.names if name not in named.values() or name in names_in(text)]
    used = columns_used(text, known.formula.columns if known and known.formula else available)
    data = replace(data, X=frame.selected([name for name in used if name in frame.names]))
    data = _complete(data) if request.missing == "drop" else data
    frame = Frame(data.X)
    if data.y is None:
        y, trials = formula.response(text, frame, context, request.event, further=known is not None)
        if trials is not None and data.trials is not None:
            raise ValueError("the formula's left side gives the trials: leave out trials")
        data = replace(data, y=y, trials=data.trials if trials is None else trials)
    elif known is None and sides(text)[0]:
        raise ValueError("the formula's left side gives the labels: pass y=None")
    if known:
        return data
    fills = choose_fills([frame.tally_gaps(data.sample_weight)]) if request.missing == "indicator" else {}
    X, encoding = formula.learn(text, Frame(data.X, fills), context, request.trials)
    return replace(data, X=X, encoding=replace(encoding, offset=named.get("offset")))


def check_indexes(**inputs: Any) -> None:
    """Rows pair by position, which is not what pandas' users expect where indexes differ."""
    indexes = {name: value.index for name, value in inputs.items() if hasattr(getattr(value, "index", None), "equals")}
    names = list(indexes)
    for name in names[1:]:
        if len(indexes[name]) == len(indexes[names[0]]) and not indexes[name].equals(indexes[names[0]]):
            raise ValueError(
                f"{names[0]} and {name} have different pandas indexes: align them, or pass {name}.to_numpy()"
            )


def check_missing(missing: str) -> None:
    if missing not in ("error", "drop", "indicator"):
        raise ValueError(f"missing must be 'error', 'drop' or 'indicator', but is {missing!r}")


def complete_rows(**inputs: Any) -> np.ndarray:
    """Whether each row has a value in all the inputs. One that is None, or one number, has all."""
    gaps = {name: _incomplete(value, name) for name, value in inputs.items() if _has_rows(value)}
    if len(set(map(len, gaps.values()))) > 1:
        raise ValueError(
            "the rows differ in number: " + ", ".join(f"{name} has {len(of)}" for name, of in gaps.items())
        )
    return ~functools.reduce(np.logical_or, gaps.values())


def rows_kept(value: Any, kept: np.ndarray) -> Any:
    if not _has_rows(value) or kept.all():
        return value
    if is_frame(value):
        return in_narwhals(value)[np.flatnonzero(kept)].to_native()
    if scipy.sparse.issparse(value := in_scipy(value)):
        return scipy.sparse.csr_array(value)[kept]
    return _as_array(value, "the data")[kept]


def _has_rows(value: Any) -> bool:
    return value is not None and not np.isscalar(value) and getattr(value, "ndim", 1) > 0


def _as_array(value: Any, name: str) -> Any:
    """NumPy would spell a NaN among words "nan"."""
    if isinstance(value, np.ndarray):
        return value
    array = to_array(value, name)
    return np.asarray(value, object) if array.dtype.kind == "U" else array


def _incomplete(value: Any, name: str) -> np.ndarray:
    if is_frame(value):
        from jaxlogreg.inputs.frames import Frame

        return Frame(value).incomplete()
    if scipy.sparse.issparse(value := in_scipy(value)):
        entries = scipy.sparse.coo_array(value)
        return np.bincount(entries.row[np.isnan(entries.data)], minlength=value.shape[0]) > 0
    array = _as_array(value, name)
    if array.dtype.kind == "O":
        with np.errstate(invalid="ignore"):  # comparing a NaN sets that flag
            gaps = np.vectorize(is_missing, otypes=[bool])(array)
    else:
        gaps = np.ma.filled(array != array, True) if np.ma.isMaskedArray(array) else array != array
    return np.asarray(gaps.any(tuple(range(1, gaps.ndim))))
