"""Labels of any sortable kind, as class indices, proportions or soft labels."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.inputs.encoding import level_name, spelling_of
from jaxlogreg.inputs.numbers import finite_numbers, some_of, to_array
from jaxlogreg.interface.warning import warn
from jaxlogreg.objective.likelihoods import SUM_TOLERANCE
from jaxlogreg.runtime.costs import Work
from jaxlogreg.runtime.placement import Placement
from jaxlogreg.runtime.programs import fetch, in_xla

_MOST_ON_A_DEVICE = 1 << 16  # classes that are counted there; a wider range of labels is read on the host


@dataclass(frozen=True)
class Labels:
    values: np.ndarray  # distinct, and sorted
    codes: np.ndarray  # each row's place among them; its proportion of the second of two; or (N, K) shares
    columns: list[Any] | None = None  # their names, if the labels came as a frame

    @classmethod
    def of(cls, y: Any, name: str = "y") -> "Labels":
        array = np.asarray(to_array(y, name))
        if array.dtype.kind == "U" and not isinstance(y, np.ndarray):  # NumPy would spell a NaN among words "nan"
            array = np.asarray(y, dtype=object)
        if array.ndim == 2 and array.shape[1] == 1:
            return replace(cls.of(array[:, 0], name), columns=_column_names(y))
        if array.ndim == 2 and name == "y" and array.shape[1] and _may_be_numbers(array):
            return cls._of_shares(finite_numbers(array, name, negative_allowed=False), _column_names(y))
        if array.ndim != 1:
            raise ValueError(f"{name} must hold one label a row, but has shape {array.shape}")
        if array.dtype.kind in "OT":
            return cls._of_objects(array.tolist(), name)
        if array.dtype.kind in "mMc":
            raise ValueError(f"{name} holds {array.dtype}, which cannot be class labels: convert them to text")
        if jnp.issubdtype(array.dtype, jnp.floating):
            array = finite_numbers(array, name)
            if (fractional := array != np.round(array)).any():
                if array.min() < 0 or array.max() > 1:
                    row = fractional.argmax()
                    raise ValueError(
                        f"{name} looks continuous ({array[row]:g} at row {row}): "
                        "use class labels, or proportions in [0, 1]"
                    )
                return cls(np.arange(2), array)
        return cls(*_distinct(array))

    @classmethod
    def _of_shares(cls, shares: np.ndarray, names: list[Any] | None) -> "Labels":
        """A frame's columns are named for their classes."""
        values = np.arange(shares.shape[1]) if names is None else sort_labels(set(names))
        if names is not None:
            if len(values) < len(names):
                raise ValueError(f"y has more than one column for a class: {some_of(names)}")
            shares = shares[:, [names.index(value) for value in values.tolist()]]
        sums = np.ascontiguousarray(shares).sum(1)
        if (wrong := abs(sums - 1) > SUM_TOLERANCE).any():
            raise ValueError(
                f"y has shape {shares.shape}, and sums to {sums[wrong][0]:g} at row {wrong.argmax()}: "
                "give one label a row, or soft labels that sum to 1; for counts pass the successes and trials=, "
                "and for several targets use fit_many"
            )
        return cls(values, shares[:, 1] / sums if shares.shape[1] == 2 else shares / sums[:, None], names)

    @classmethod
    def _of_objects(cls, labels: list[Any], name: str) -> "Labels":
        distinct = set(labels)
        for missing in filter(is_missing, distinct):
            row = next(row for row, label in enumerate(labels) if label is missing)
            raise ValueError(f"{name} has a missing label ({missing}) at row {row}: correct it, or pass missing='drop'")
        if all(isinstance(label, int | float | np.number | np.bool_) for label in distinct):
            return cls.of(np.array(labels), name)
        if all(isinstance(label, Decimal | Real) for label in distinct) and any(label % 1 for label in distinct):
            return cls.of(np.array(labels, float), name)
        values = sort_labels(distinct)
        places = {label: place for place, label in enumerate(values.tolist())}
        return cls(values, np.fromiter(map(places.__getitem__, labels), np.int32, len(labels)))

    @property
    def are_proportions(self) -> bool:
        return self.codes.dtype.kind == "f"

    def totals(self, weight: np.ndarray | None) -> list[tuple[Any, float]]:
        """(label, the weight of its rows)"""
        return list(zip(self.values.tolist(), class_totals(self.codes, weight, len(self.values)).tolist(), strict=True))

    def encode(self, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(each row's index into `classes` or its proportion, whether each of `values` is a class at all)"""
        if self.codes.ndim == 2:
            return self._shares_among(classes)
        places = {label: place for place, label in enumerate(classes.tolist())}
        known = np.array([label in places for label in self.values.tolist()], bool)
        if self.are_proportions:
            if classes.tolist() == self.values.tolist()[::-1]:
                return 1 - self.codes, known
            if classes.tolist() != self.values.tolist():
                raise ValueError(
                    f"y holds proportions, so the classes must be {self.values[0]} and {self.values[1]}, "
                    f"but they are {some_of(classes.tolist())}"
                )
            return self.codes, known
        table = np.array(
            [places.get(label, 0) for label in self.values.tolist()], np.int8 if len(classes) < 128 else np.int32
        )
        unchanged = np.array_equal(table, np.arange(len(table)))
        return self.codes.astype(table.dtype, copy=False) if unchanged else table[self.codes], known

    def encode_known(
        self, classes: np.ndarray, weight: np.ndarray | None = None, unseen_allowed: bool = False
    ) -> np.ndarray:
        """Return `encode`'s codes for further rows. Any label goes on a row of no weight.

        If `unseen_allowed`, a class that the fit lacked is -1, unless it is another spelling of one it had.
        """
        labels = self._with_columns_for(classes)
        codes, known = labels.encode(classes)
        present = class_totals(labels.codes, weight, len(labels.values)) > 0
        if not (unseen := labels.values[present & ~known].tolist()):
            return codes
        if labels.codes.ndim == 2 and (labels.codes.max(1) == 1).all():  # one-hot, so each row has one class
            return Labels(labels.values, labels.codes.argmax(1)).encode_known(classes, weight, unseen_allowed)
        respelled = set(map(spelling_of, unseen)) & set(map(spelling_of, classes.tolist()))
        if not unseen_allowed or labels.are_proportions or respelled or not (present & known).any():
            raise ValueError(
                f"y has the label {some_of(unseen)}, and the classes are {some_of(classes.tolist())}: "
                "correct it, or give its rows a weight of 0"
            )
        warn(f"The fit never saw the class {some_of(unseen)}. Its rows count as wrong, and log_loss leaves them out.")
        return np.where(known[labels.codes], codes, -1).astype(codes.dtype)

    def _with_columns_for(self, classes: np.ndarray) -> "Labels":
        """Return a frame of dummies or soft labels with a column of zeros for each class that its rows lack."""
        names, wanted = self.values.tolist(), classes.tolist()
        if self.columns is None or not set(self.columns) & set(wanted):
            return self
        if len(self.columns) == 1:  # the dummies of a single class, unless its cells are themselves a class
            is_dummy = names == [1] and level_name(names[0]) not in map(level_name, wanted)
            return Labels(sort_labels(self.columns), self.codes) if is_dummy else self
        if set(wanted) <= set(names):
            return self
        values = sort_labels({*names, *wanted})
        shares = np.zeros((len(self.codes), len(values)))
        own = self.codes if self.codes.ndim == 2 else np.column_stack([1 - self.codes, self.codes])
        shares[:, list(map(values.tolist().index, names))] = own
        return Labels(values, shares)

    def _shares_among(self, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """By name; or by position, if the columns are only numbered and are as many as the classes."""
        names, wanted = self.values.tolist(), classes.tolist()
        if names == wanted or (names == list(range(len(wanted))) and set(names) != set(wanted)):
            return self.codes, np.ones(len(classes), bool)
        if not set(wanted) <= set(names):
            raise ValueError(f"y has the columns {some_of(names)}, and the classes are {some_of(wanted)}")
        kept = self.codes[:, list(map(names.index, wanted))] + np.finfo(float).tiny
        kept /= kept.sum(1, keepdims=True)
        return kept[:, 1] if len(classes) == 2 else kept, np.isin(self.values, classes)


@dataclass(frozen=True)
class Classes:
    labels: np.ndarray
    totals: np.ndarray  # the weight of each one's rows
    factors: np.ndarray | None  # from `class_weight`

    @classmethod
    def of(cls, totals: Iterable[tuple[Any, float]], class_weight: Any = None, event: Any = None) -> "Classes":
        """A label whose rows all weigh nothing is absent, as those rows are."""
        merged: dict[Any, float] = {}
        for label, total in totals:
            merged[label] = merged.get(label, 0) + total
        labels = sort_labels(merged)
        weights = np.array([merged[label] for label in labels.tolist()])
        if not weights.any():
            raise ValueError("sample_weight is zero for every row")
        factors = class_factors(class_weight, labels, weights)
        present = weights * (1 if factors is None else factors) > 0
        if present.sum() < 2:
            which = "" if present.all() else " with any weight"
            raise ValueError(
                f"y has only one class{which} ({some_of(labels[present].tolist())}), and a fit needs two or more"
            )
        kept = np.flatnonzero(present)
        if event is not None:
            if len(kept) > 2:
                raise ValueError(f"event is for two classes, and there are {len(kept)}: see table(baseline=)")
            kept = kept if place_among(labels[kept], event, "event") else kept[::-1]
        return cls(labels[kept], weights[kept], None if factors is None else factors[kept])


def place_among(classes: np.ndarray, label: Any, name: str) -> int:
    """Text, as from a command line, may stand for a number or a truth value."""
    for place, each in enumerate(classes.tolist()):
        if each == label or (
            isinstance(label, str) and not isinstance(each, str) and level_name(each).lower() == label.lower()
        ):
            return place
    raise ValueError(f"{name} is {label!r}, and the classes are {some_of(classes.tolist())}")


def leading_class(y: np.ndarray) -> np.ndarray:
    """Of labels that have been encoded."""
    return y.argmax(1) if y.ndim == 2 else y.round().astype(int)


def class_totals(y: np.ndarray, weight: np.ndarray | None, n_classes: int) -> np.ndarray:
    if y.ndim == 2:
        return y.sum(0) if weight is None else weight @ y
    if y.dtype.kind == "f":
        return np.array([np.sum(share if weight is None else share * weight) for share in (1 - y, y)])
    if weight is None and n_classes == 2:
        return np.array([len(y) - np.count_nonzero(y), np.count_nonzero(y)], float)
    return np.bincount(y, weight, n_classes).astype(float)


def class_factors(class_weight: Any, labels: np.ndarray, totals: np.ndarray) -> np.ndarray | None:
    if class_weight is None:
        return None
    if isinstance(class_weight, str) and class_weight == "balanced":
        return balancing_factors(totals)
    if not isinstance(class_weight, Mapping):
        raise ValueError(f"class_weight must be 'balanced' or a dict keyed by label, but is {class_weight!r}")
    # A split may lack a class. But where a class goes unnamed, a name that matches none is likelier a slip.
    unnamed = [label for label in labels.tolist() if label not in class_weight]
    if unnamed and (unknown := [label for label in class_weight if label not in labels.tolist()]):
        raise ValueError(
            f"class_weight names {some_of(unknown)}, and the classes are {some_of(labels.tolist())}: "
            f"if these rows only lack it, give {some_of(unnamed)} a weight too"
        )
    return np.array(
        [
            finite_numbers(class_weight.get(c, 1), f"class_weight[{c!r}]", negative_allowed=False)
            for c in labels.tolist()
        ]
    )


def balancing_factors(totals: np.ndarray) -> np.ndarray:
    """The class weights that give each class present the same total, along a last axis."""
    mean = totals.sum(-1, keepdims=True) / np.count_nonzero(totals, axis=-1, keepdims=True)
    return np.asarray(mean / np.where(totals > 0, totals, np.inf))


def sort_labels(labels: Iterable[Any]) -> np.ndarray:
    labels = list(labels)
    try:
        ordered = sorted(labels)
    except TypeError as error:
        raise ValueError(f"the labels are of mixed kinds that cannot be sorted: {some_of(labels)}") from error
    array = np.array(ordered)
    if array.dtype.kind == "f" and all(isinstance(label, int) for label in ordered):  # some are beyond int64
        array = np.array(ordered, np.uint64 if ordered and ordered[0] >= 0 else object)
    return array if array.ndim == 1 else np.fromiter(ordered, object)


def _column_names(y: Any) -> list[Any] | None:
    """Return None for an array, and for a pandas frame whose columns have only their default numbers."""
    names = getattr(y, "column_names", getattr(y, "columns", None))
    if names is None or (getattr(names, "start", None), getattr(names, "step", None)) == (0, 1):
        return None
    return [name.item() if isinstance(name, np.generic) else name for name in names]


def _may_be_numbers(array: np.ndarray) -> bool:
    """A frame of nullable or of differing types gives its numbers as objects."""
    if array.dtype.kind == "O":
        return not any(isinstance(cell, str) for cell in array[:1].flat)
    return array.dtype.kind in "biufV"


def _distinct(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if array.dtype.kind in "biuf" and len(array):  # two labels, the usual case, need no sort
        low, high = array.min(), array.max()
        is_high = array == high
        if low < high and np.count_nonzero(is_high) + np.count_nonzero(array == low) == len(array):
            return np.array([low, high]), is_high.view(np.int8)
    values, codes = np.unique(array, return_inverse=True)
    return values, codes


def is_missing(label: Any) -> bool:
    """None, or a value that is not plainly equal to itself: NaN, and pandas' NA and NaT."""
    same = label == label
    return label is None or not (same is True or same is np.True_)


def read_on_device(X: Any, y: Any, weight: Any) -> tuple[np.ndarray, np.ndarray, Array, int, bool] | None:
    """Return (labels, the weight of each, each row's class index, rows with weight, whether the weights are whole).

    None unless the labels are consecutive whole numbers and all is in order. The host then reads them, and says why.
    """
    given = [part for part in (X, y, weight) if part is not None]
    if not all(isinstance(part, jax.Array) and len(part.devices()) == 1 for part in given):
        return None
    placement = Placement.choose(y, Work(0, 0)).widest()
    real = all(part.shape == X.shape[:1] and part.dtype.kind in "biuf" for part in given[1:])
    if not (placement.accelerated and real and all(part.devices() == y.devices() for part in given)):
        return None
    with placement.arithmetic():
        *survey, (codes, *counts) = in_xla(_survey, (placement.dtype,), y, weight)
        (low, high, in_order, whole), (totals, n_rows) = fetch((survey, counts))
        if not (in_order and 0 < float(high) - float(low) < _MOST_ON_A_DEVICE and abs(float(low)) < 2**23):
            return None
        if (n_classes := int(high) - int(low) + 1) > 2:
            codes, *counts = in_xla(_count, (n_classes, placement.dtype), y, np.int32(low), weight)
            totals, n_rows = fetch(counts)
    labels = np.arange(int(low), int(high) + 1).astype(float if y.dtype.kind == "f" else y.dtype)
    return (labels, totals.astype(float), codes, int(n_rows), bool(whole)) if totals.all() else None


def _survey(dtype: np.dtype, y: Array, weight: Array | None) -> tuple[Array, Array, Array, Array, Any]:
    """Return (the least label, the greatest, whether all is in order, whether weights are whole, counts of two)."""

    def whole(values: Array | None) -> Array:
        return True if values is None or values.dtype.kind != "f" else (values == jnp.round(values)).all()

    in_order = whole(y) & (True if weight is None else (jnp.isfinite(weight) & (weight >= 0)).all())
    return y.min(), y.max(), in_order, whole(weight), _count(2, dtype, y, y.min().astype(np.int32), weight)


def _count(n_classes: int, dtype: np.dtype, y: Array, low: Array, weight: Array | None) -> tuple[Array, Array, Array]:
    codes = (y.astype(np.int32) - low).astype(np.int8 if n_classes < 128 else np.int32)
    weight = jnp.ones(len(y), np.int32) if weight is None else weight.astype(dtype)
    totals = jnp.where(codes == jnp.arange(n_classes, dtype=codes.dtype)[:, None], weight, 0).sum(1)
    return codes, totals, jnp.count_nonzero(weight)
