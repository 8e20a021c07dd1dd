"""All of a fit's data, checked together."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxlogreg.data.hosts import Gather, alone
from jaxlogreg.data.observations import ModelSpec, Observations
from jaxlogreg.data.variant import weigh_classes
from jaxlogreg.inputs.encoding import Encoding
from jaxlogreg.inputs.features import learn_features
from jaxlogreg.inputs.labels import Classes, Labels
from jaxlogreg.inputs.numbers import finite_numbers
from jaxlogreg.inputs.on_device import read_on_device
from jaxlogreg.matrix.host import HostMatrix, work_of
from jaxlogreg.objective.functions import check_shapes
from jaxlogreg.objective.likelihoods import cross_entropy
from jaxlogreg.placement import Placement
from jaxlogreg.solvers.problem import Totals
from jaxlogreg.solvers.request import Request

PRECISIONS = (None, "highest", "high", "default", "float32", "tensorfloat32", "bfloat16")


@dataclass(frozen=True)
class Dataset:
    observations: (
        Observations  # y holds class indices, proportions or soft labels; class weights are not yet in `weight`
    )
    classes: Classes
    encoding: Encoding
    n_rows: int  # with weight, in all the processes or all of a stream
    totals: Totals | None = None  # where it is at hand, which spares the solver a pass and its compilation

    @property
    def weights_are_repeats(self) -> bool:
        """Whether the row weights can stand for copies of their rows, as far as their sums show."""
        if self.observations.y.dtype.kind == "f":  # a proportion's weight is its trials
            return bool(np.isclose(self.classes.totals.sum(), self.n_rows))
        return not (self.classes.totals % 1).any()

    def weighted(self, others: Observations | None = None) -> Observations:
        """Its own rows, or `others`, with the class weights."""
        rows = self.observations if others is None else others
        y, weight = weigh_classes(rows.y, rows.weight, self.classes.factors)
        return replace(rows, y=y, weight=weight)

    @property
    def class_axis(self) -> tuple[int, ...]:
        return cross_entropy(len(self.classes.labels)).class_axis

    def spec(self, request: Request, members: int = 1) -> ModelSpec:
        """With the call's placement. NumPy cannot take a first-order solver's steps."""
        precision, mesh = request.precision, request.mesh
        if (
            isinstance(precision, str)
            and precision.lower() not in PRECISIONS
            and not hasattr(jax.lax.DotAlgorithmPreset, precision)
        ):
            raise ValueError(f"unknown precision {precision!r}: use one of {PRECISIONS}")
        X, outputs = self.observations.X, max(self.class_axis, default=1)
        work = work_of(X)._replace(rows=max(self.n_rows, X.shape[0]), outputs=outputs, members=members)
        placement = Placement.choose(X, work, precision, mesh and mesh.local_devices[0], request.first_order)
        return ModelSpec(placement, len(self.classes.labels), bool(request.fit_intercept))


def read_dataset(X: Any, y: Any, request: Request, gather: Gather = alone, on_device: bool = False) -> Dataset:
    """With `on_device`, labels and weights that are beside X on an accelerator may stay there."""
    sample_weight, class_weight, offset = request.sample_weight, request.class_weight, request.offset
    if any(isinstance(part, jax.core.Tracer) for part in (X, y, sample_weight, offset)):
        raise ValueError("this reads the data on the host, so it cannot run under jit, vmap or grad: use solve")
    if len(getattr(X, "shape", "")) == 1 and len(getattr(y, "shape", "")) == 2:
        raise ValueError(f"X has shape {X.shape} and y has shape {y.shape}: the features come first, then the labels")
    check_indexes(X=X, y=y, sample_weight=sample_weight, offset=offset)
    matrix, encoding = learn_features(X, request.categorical, gather)
    check_not_empty(matrix)
    if len(kinds := set(gather(f"{matrix.shape[1]} columns of {matrix.dtype}"))) > 1:
        raise ValueError(f"the processes' X differ: {' and '.join(sorted(kinds))}")
    if on_device and class_weight is None and (found := read_on_device(matrix, y, sample_weight)):
        values, totals, codes, n_rows = found
        observations, classes = (
            Observations(matrix, codes, sample_weight),
            Classes.of(zip(values.tolist(), totals, strict=True)),
        )
    else:
        labels, weight = read_labels(matrix, y, sample_weight)
        classes = Classes.of((pair for totals in gather(labels.totals(weight)) for pair in totals), class_weight)
        observations = labelled(matrix, labels, weight, classes)
        if any(gather(labels.are_proportions)):
            observations = replace(observations, y=observations.y.astype(float))
        n_rows = sum(gather(observations.count_weighted()))
    observations = replace(observations, offset=read_offset(offset, matrix, len(classes.labels)))
    plain = all(gather(observations.weight is None and observations.offset is None and classes.factors is None))
    no_offsets = np.zeros(cross_entropy(len(classes.labels)).class_axis)
    sums = Totals(classes.totals, classes.totals.sum(), no_offsets) if plain else None
    return Dataset(observations, classes, encoding, n_rows, sums)


def read_labels(X: HostMatrix, y: Any, sample_weight: Any) -> tuple[Labels, np.ndarray | None]:
    labels = Labels.of(y)
    weight = None if sample_weight is None else finite_numbers(sample_weight, "sample_weight", negative_allowed=False)
    check_shapes(X, labels.codes, weight, None, labels.codes.shape[1:])
    return labels, weight


def labelled(X: HostMatrix, labels: Labels, weight: np.ndarray | None, classes: Classes) -> Observations:
    """Rows whose label is not among `classes` get no weight."""
    y, known = labels.encode(classes.labels)
    if known.all():
        return Observations(X, y, weight)
    share = labels.codes @ known if labels.codes.ndim == 2 else known[labels.codes]
    return Observations(X, y, share * (1.0 if weight is None else weight))


def read_offset(offset: Any, X: HostMatrix, n_classes: int) -> np.ndarray | None:
    if offset is None:
        return None
    array, class_axis = finite_numbers(offset, "offset"), (n_classes,) if n_classes > 2 else ()
    array = np.broadcast_to(array, (X.shape[0], *class_axis)) if array.ndim == 0 else array
    check_shapes(X, None, None, array, class_axis)
    return array


def check_not_empty(X: HostMatrix) -> None:
    if 0 in X.shape:
        raise ValueError(f"X is empty: it has {X.shape[0]} rows and {X.shape[1]} columns")


def check_indexes(**inputs: Any) -> None:
    """Rows pair by position, which is not what pandas' users expect where indexes differ."""
    indexes = {name: value.index for name, value in inputs.items() if hasattr(getattr(value, "index", None), "equals")}
    names = list(indexes)
    for name in names[1:]:
        if len(indexes[name]) == len(indexes[names[0]]) and not indexes[name].equals(indexes[names[0]]):
            raise ValueError(
                f"{names[0]} and {name} have different pandas indexes: align them, or pass {name}.to_numpy()"
            )
