"""All of a fit's data, checked together."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxlogreg.data.observations import ModelSpec, Observations
from jaxlogreg.data.variant import weigh_classes
from jaxlogreg.inputs.arrival import arrive
from jaxlogreg.inputs.counts import Counts, hint_at_trials
from jaxlogreg.inputs.encoding import Encoding
from jaxlogreg.inputs.features import learn_features, with_single_entries
from jaxlogreg.inputs.labels import Classes, Labels, read_on_device
from jaxlogreg.inputs.numbers import are_whole, finite_numbers, to_array
from jaxlogreg.inputs.request import Request
from jaxlogreg.matrix.host import HostMatrix, work_of
from jaxlogreg.objective.arguments import check_is_matrix, check_per_row
from jaxlogreg.objective.problem import Totals
from jaxlogreg.runtime.placement import Placement
from jaxlogreg.runtime.processes import ALONE, Processes
from jaxlogreg.solvers.planning import MOST_CLASSES

MOST_COEFFICIENTS = 2**28  # a solver holds some dozens of numbers for each
MOST_COEFFICIENTS_IN_A_CALL = 2**32  # the result alone takes 32 GiB
PRECISIONS = (None, "highest", "high", "default", "float32", "tensorfloat32", "bfloat16")
_FEW = 20


@dataclass(frozen=True)
class Dataset:
    observations: (
        Observations  # y holds class indices, proportions or soft labels; class weights are not yet in `weight`
    )
    classes: Classes
    encoding: Encoding
    n_rows: int  # with weight, in all the processes or all of a stream
    totals: Totals | None = None  # where it is at hand, which spares the solver a pass and its compilation
    dropped: int = 0  # incomplete rows,
    kept: np.ndarray | None = None  # and whether each of those given was not one
    counts: Counts | None = None  # under `trials`
    clusters: np.ndarray | None = None
    sampling_weights: bool = False  # some row weights are not whole numbers, so they count nothing

    def __post_init__(self) -> None:
        if (n_classes := len(self.classes.labels)) > max(MOST_CLASSES, self.n_rows / 2):
            raise ValueError(
                f"y has {n_classes:,} classes in {self.n_rows:,} rows, over the limit of {MOST_CLASSES:,} for so few: "
                "is it continuous, or an ID? For counts of successes, pass trials="
            )
        if (count := max(self.class_axis, default=1) * self.encoding.n_features) > MOST_COEFFICIENTS:
            raise ValueError(
                f"X has {self.encoding.n_features:,} columns, which makes {count:,} coefficients, and the limit is "
                f"{MOST_COEFFICIENTS:,}: renumber the columns that are used, or hash them into fewer"
            )

    def weighted(self, others: Observations | None = None) -> Observations:
        """Its own rows, or `others`, with the class weights."""
        rows = self.observations if others is None else others
        y, weight = weigh_classes(rows.y, rows.weight, self.classes.factors)
        return replace(rows, y=y, weight=weight)

    def to_score(self, held_out: Observations, request: Request) -> Observations:
        return self.weighted(held_out) if request.score_class_weights else held_out

    @property
    def class_axis(self) -> tuple[int, ...]:
        return self.classes.labels.shape if len(self.classes.labels) > 2 else ()

    def spec(self, request: Request, members: int = 1) -> ModelSpec:
        """With the call's placement. NumPy cannot take a first-order solver's steps."""
        precision, mesh, formula = request.precision, request.mesh, self.encoding.formula
        if (
            isinstance(precision, str)
            and precision.lower() not in PRECISIONS
            and not hasattr(jax.lax.DotAlgorithmPreset, precision)
        ):
            raise ValueError(f"unknown precision {precision!r}: use one of {PRECISIONS}")
        X, outputs = self.observations.X, max(self.class_axis, default=1)
        if (count := members * outputs * self.encoding.n_features) > MOST_COEFFICIENTS_IN_A_CALL:
            raise ValueError(
                f"{members:,} fits to {self.encoding.n_features:,} columns make {count:,} coefficients, and the limit "
                f"is {MOST_COEFFICIENTS_IN_A_CALL:,}: ask for fewer at a time, or leave out the columns that are empty"
            )
        work = work_of(X)._replace(rows=max(self.n_rows, X.shape[0]), outputs=outputs, members=members)
        placement = Placement.choose(X, work, precision, mesh and mesh.local_devices[0], request.first_order)
        return ModelSpec(
            placement, len(self.classes.labels), bool(request.fit_intercept and (formula is None or formula.intercept))
        )


def read_dataset(X: Any, y: Any, request: Request, processes: Processes = ALONE, on_device: bool = False) -> Dataset:
    """With `on_device`, labels and weights that are beside X on an accelerator may stay there."""
    if any(isinstance(part, jax.core.Tracer) for part in (X, y, request.sample_weight, request.offset)):
        raise ValueError("this reads the data on the host, so it cannot run under jit, vmap or grad: use solve")
    if len(getattr(X, "shape", "")) == 1 and len(getattr(y, "shape", "")) == 2:
        raise ValueError(f"X has shape {X.shape} and y has shape {y.shape}: the features come first, then the labels")
    data, class_weight = arrive(X, y, request), request.class_weight
    y, sample_weight = data.y, data.sample_weight
    if data.encoding and processes.are_many:
        raise ValueError(
            "a formula learns its levels and knots in one process, and this mesh spans several: "
            "make its columns yourself"
        )
    matrix, encoding = (
        (data.X, data.encoding) if data.encoding else learn_features(data.X, request, sample_weight, processes)
    )
    check_not_empty(matrix, encoding)
    matrix = with_single_entries(matrix) if request.standardize else matrix
    if len(kinds := set(processes.gather(f"{matrix.shape[1]} columns of {matrix.dtype}"))) > 1:
        raise ValueError(f"the processes' X differ: {' and '.join(sorted(kinds))}")
    if (
        on_device
        and class_weight is None
        and request.event is None
        and (found := read_on_device(matrix, y, sample_weight))
    ):
        values, totals, codes, n_rows, whole = found
        observations, classes = (
            Observations(matrix, codes, sample_weight),
            Classes.of(zip(values.tolist(), totals, strict=True)),
        )
    else:
        labels, weight = read_labels(matrix, y, sample_weight)
        pairs = (pair for totals in processes.gather(labels.totals(weight)) for pair in totals)
        classes = Classes.of(pairs, class_weight, request.event)
        hint_at_trials(labels, weight)
        observations = labelled(matrix, labels, weight, classes)
        if any(processes.gather(labels.are_proportions)):
            observations = replace(observations, y=observations.y.astype(float))
        n_rows, whole = sum(processes.gather(observations.count_weighted())), all(processes.gather(are_whole(weight)))
    observations = replace(observations, offset=read_offset(data.offset, matrix, len(classes.labels)))
    is_plain = observations.weight is None and observations.offset is None and classes.factors is None
    plain = all(processes.gather(is_plain))
    sums = Totals.without_offsets(classes.totals, classes.totals.sum()) if plain else None
    dropped = 0 if data.kept is None else sum(processes.gather(int((~data.kept).sum())))
    clusters = None if data.clusters is None else read_clusters(data.clusters, len(observations))
    return Dataset(observations, classes, encoding, n_rows, sums, dropped, data.kept, data.counts, clusters, not whole)


def read_labels(X: HostMatrix, y: Any, sample_weight: Any) -> tuple[Labels, np.ndarray | None]:
    labels = Labels.of(y)
    weight = None if sample_weight is None else finite_numbers(sample_weight, "sample_weight", negative_allowed=False)
    check_is_matrix(X)
    check_per_row("y", labels.codes, X, labels.codes.shape[1:])
    check_per_row("sample_weight", weight, X)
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
    check_per_row("offset", array, X, class_axis)
    return array


def check_not_empty(X: HostMatrix, encoding: Encoding) -> None:
    """A formula may ask for the intercept alone."""
    if not X.shape[0] or not (X.shape[1] or (encoding.formula and encoding.formula.intercept)):
        raise ValueError(f"X is empty: it has {X.shape[0]} rows and {X.shape[1]} columns")


def read_clusters(clusters: Any, n_rows: int) -> np.ndarray:
    """As numbers from 0. An ID may be a float."""
    ids = np.asarray(to_array(clusters, "clusters"))
    if ids.dtype.kind == "O" and all(isinstance(each, float | int) for each in ids.flat):
        ids = np.array(ids.tolist())
    if ids.dtype.kind == "f":
        clusters = np.unique(finite_numbers(ids, "clusters"), return_inverse=True)[1]
    codes = Labels.of(clusters, "clusters").codes
    if len(codes) != n_rows:
        raise ValueError(f"X has {n_rows} rows, but clusters has {len(codes)}")
    return codes


def few_clusters(codes: np.ndarray, weight: np.ndarray | None) -> list[str]:
    """The caveat, if they are few."""
    count = np.count_nonzero(np.bincount(codes, weight))
    if count < 2:
        raise ValueError("clusters has only one cluster, and cluster-robust errors need many: leave out clusters")
    return [
        f"There are only {count} clusters. With fewer than about {_FEW}, errors by cluster tend to be too small."
    ] * int(count < _FEW)
