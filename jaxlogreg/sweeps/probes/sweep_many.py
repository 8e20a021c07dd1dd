"""`sweep_many`: it reads and checks a whole study, and then takes its sets of features in turn."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Unpack

import jax.numpy as jnp
import numpy as np

from jaxlogreg.fitting.agreement import agreed_request, check_same_arguments
from jaxlogreg.inputs.arrival import check_indexes, check_missing, complete_rows, rows_kept
from jaxlogreg.inputs.encoding import Encoding
from jaxlogreg.inputs.features import refuse_non_finite
from jaxlogreg.inputs.labels import Labels
from jaxlogreg.inputs.numbers import is_frame, some_of
from jaxlogreg.inputs.request import Request, takes_a_request
from jaxlogreg.inputs.validation import parts_of
from jaxlogreg.interface.progress_bar import showing
from jaxlogreg.interface.text import about
from jaxlogreg.interface.types import Features, Keywords, Score, Splitter, Targets
from jaxlogreg.interface.warning import warn
from jaxlogreg.runtime import costs
from jaxlogreg.runtime.processes import processes_of
from jaxlogreg.runtime.threads import cpu_cores, map_in_threads, quiet_blas, sharing_cores
from jaxlogreg.runtime.timing import stopwatch
from jaxlogreg.scores.registry import as_a_list, scores_that_suit
from jaxlogreg.sweeps.grid import read_grids
from jaxlogreg.sweeps.preparer import Question
from jaxlogreg.sweeps.probes.layer import Layer, Pair, Target, sweep_layer
from jaxlogreg.sweeps.probes.named import Named, shape_of
from jaxlogreg.sweeps.probes.result import Sweeps
from jaxlogreg.sweeps.scoring.selection import NEEDS_HELD_OUT
from jaxlogreg.sweeps.splitting.folds import is_a_splitter

_Places = dict[Hashable, list[Hashable]]  # a target -> some sets of features
_MOST_NAMED = 4  # targets or sets of features, in one warning
_TABLE_COLUMNS = {"features", "target"}


@takes_a_request
def sweep_many(
    X: Features | Mapping[Any, Features] | Sequence[Features],
    Y: Targets | Mapping[Any, Targets],
    grid: Mapping[str, Iterable[Any]] | Sequence[Mapping[str, Any]],
    *,
    cv: int | Literal["loo"] | Iterable[Any] | Splitter | None = None,
    select: Score | None = None,
    rule: Literal["best", "one_se"] = "best",
    refit: bool = True,
    **keywords: Unpack[Keywords],
) -> Sweeps:
    """Make a `sweep` for each pair of a set of features and a target. Each pair has its own best setting.

    The targets of one set of features share the work on it. A target that cannot be fitted gives a `FitWarning`.

    Args:
        X: One matrix, an (L, N, D) array, which may be mapped from a file, or a dict of matrices of any widths.
        Y: One vector of labels, an (N, T) array, a frame or a dict. Each target has its own classes, and under
            missing="drop" its own missing labels.
        grid: As for `sweep`.

    Returns:
        A `Sweeps`, in which `found[features, target]` is one pair's `SweepResult`.

    The keywords apply to every pair. `validation` has the same forms as X and Y. For a `callback`, the `setting` of
    each `Entry` also has the pair's "features" and "target".

    >>> rows = np.random.default_rng(0).normal(size=(2, 60, 3))
    >>> found = sweep_many(rows, {"sign": rows[1, :, 0] > 0}, {"l2": [1.0]}, cv=3)
    >>> found.best_scores["accuracy"].argmax(axis=0)  # the second set of features
    array([1])
    """
    with stopwatch() as timing, agreed_request("sweep_many", keywords) as request:
        cv = list(cv) if isinstance(cv, Iterator) else cv  # every pair goes through it
        question = Question(read_grids(grid, keywords), request, cv, select, rule)
        found = replace(_sweep_each_pair(X, Y, question, refit), timing=timing())
    if cv is None and request.validation is None and np.isnan(found.best_scores[found.select]).all():
        warn(NEEDS_HELD_OUT)
    return found


def _sweep_each_pair(X: Any, Y: Any, question: Question, refit: bool) -> Sweeps:
    """Check all the sets of features and the targets, and then make the sweeps."""
    request, processes = question.request, processes_of(question.request.mesh)
    check_missing(request.missing)
    if clashes := sorted(_TABLE_COLUMNS & {name for each in question.grids for name in each}):
        raise ValueError(f"{clashes[0]!r} names both a column of the study's table and an axis of the grid: rename it")
    features, labels = Named.of_features(X), Named.of_targets(Y)
    check_same_arguments(processes, {"features": features.names, "targets": labels.names})
    held_features, held_labels = _held_out(request, features, labels)
    targets = _targets(labels, held_labels, request)
    if processes.are_many:  # each has gaps of its own, and all must take the targets in one order
        targets = [target._replace(gaps=b"") for target in targets]

    def layer_at(index: int) -> Layer:
        held_X = None if held_features is None else held_features.at(index)
        return Layer(features.names[index], features.at(index), held_X)

    indices = range(len(features.names))
    cells = 0  # in the largest layer
    for layer in map(layer_at, indices):
        _check_layer(layer, targets, request)
        cells = max(cells, math.prod(shape_of(layer.X)))
    del layer  # it may be a copy from a file
    if request.checkpoint is not None and processes.is_first:
        Path(request.checkpoint).mkdir(exist_ok=True)
    n_pairs = len(indices) * len(targets)
    n_threads = min(_layers_at_once(question, cells), len(indices))
    with showing(f"{n_pairs:,} sweeps", n_pairs) as bar, quiet_blas(), sharing_cores(n_threads):

        def of_layer(index: int) -> list[Pair]:
            return sweep_layer(layer_at(index), targets, question, refit, bar)

        pairs = list(map_in_threads(of_layer, indices, n_threads))
    _warn_by_name(pairs, features.names, labels.names)
    outcomes = [[pair.outcome for pair in row] for row in pairs]
    named = features.has_names, labels.has_names
    return Sweeps(features.names, labels.names, outcomes, named, request.missing == "drop")


def _held_out(request: Request, features: Named, labels: Named) -> tuple[Named | None, Named | None]:
    """Return the features and the labels of any validation rows, in the order of the study's."""
    if request.validation is None:
        return None, None
    X, Y, _, _ = parts_of(request.validation)
    with about("validation"):
        held_features = Named.of_features(X).in_the_order_of(features.names, features.has_names, "sets of features")
        return held_features, Named.of_targets(Y).in_the_order_of(labels.names, labels.has_names, "targets")


def _targets(labels: Named, held_labels: Named | None, request: Request) -> list[Target]:
    """Return the targets. Raise `ValueError`, with the name, for one whose values cannot be labels."""
    targets, class_counts = [], []
    for index, name in enumerate(labels.names):
        own, held = labels.at(index), None if held_labels is None else held_labels.at(index)
        gaps, classes = _gaps_and_classes(own, f"the target {name!r}", request)
        if held is not None:
            gaps += _gaps_and_classes(held, f"validation's target {name!r}", request)[0]
        targets.append(Target(name, own, held, gaps, request.scores))
        of_each_process = processes_of(request.mesh).gather(classes)
        class_counts.append(len({label for own in of_each_process for label in own}) or 2)
    return [
        target._replace(scores=scores_that_suit(request.scores, n_classes, class_counts))
        for target, n_classes in zip(targets, class_counts, strict=True)
    ]


def _gaps_and_classes(y: Any, place: str, request: Request) -> tuple[bytes, list[Any]]:
    """Return which rows of y have a label, as bits, and its classes. Counts have none."""
    with about(place):
        if not shape_of(y):
            raise ValueError(f"y must hold a label for each row, but is {y!r}")
        kept = complete_rows(y=y)
        if request.missing != "drop" and not kept.all():
            raise ValueError(f"the label of row {kept.argmin()} is missing: to leave it out, pass missing='drop'")
        classes = Labels.of(rows_kept(y, kept)).values.tolist() if kept.any() and request.trials is None else []
    return np.packbits(kept).tobytes(), classes


def _check_layer(layer: Layer, targets: Sequence[Target], request: Request) -> None:
    """Raise `ValueError` now for faults in a set of features that would end the study part-way."""
    parts = [(layer.X, [target.labels for target in targets], f"the features {layer.name!r}")]
    if layer.held_X is not None:
        parts.append(
            (layer.held_X, [target.held_labels for target in targets], f"validation's features {layer.name!r}")
        )
    for X, all_labels, place in parts:
        with about(place):
            if len(shape := shape_of(X)) != 2:
                raise ValueError(f"X must have two dimensions (rows, columns), but has shape {shape}")
            for target, labels in zip(targets, all_labels, strict=True):
                if len(labels) != shape[0]:
                    raise ValueError(f"X has {shape[0]:,} rows, but the target {target.name!r} has {len(labels):,}")
                check_indexes(X=X, y=labels)
            if shape[1] != shape_of(layer.X)[1] and not is_frame(X):  # a frame's columns are matched by name
                raise ValueError(f"X has {shape[1]:,} columns, and the training rows have {shape_of(layer.X)[1]:,}")
            if isinstance(X, np.ndarray) and jnp.issubdtype(X.dtype, jnp.floating) and request.missing == "error":
                refuse_non_finite(np.asarray(X), Encoding(shape[1]))


def _layers_at_once(question: Question, cells: int) -> int:
    """Return how many sets of features to take side by side. The exact fits to a small one cannot fill the cores."""
    request = question.request
    solvers = [solver for grid in question.grids for solver in grid.get("solver", [request.solver])]
    scores = [question.select, *as_a_list(request.scores)]
    has_a_splitter = is_a_splitter(question.cv)  # which may draw from one generator
    runs_the_users_code = request.callback or has_a_splitter or any(map(callable, scores))
    is_exact = all(isinstance(solver, str) for solver in solvers)
    if (
        runs_the_users_code
        or not is_exact
        or request.mesh is not None
        or cells > costs.MOST_CELLS_IN_LAYERS_SIDE_BY_SIDE
    ):
        return 1
    return min(cpu_cores(), costs.MOST_LAYERS_AT_ONCE)


def _warn_by_name(pairs: list[list[Pair]], features: list[Hashable], targets: list[Hashable]) -> None:
    """Give each distinct warning once, with the pairs that it is about. Every target that has failed is named."""
    failures, others = (defaultdict[str, _Places](lambda: defaultdict(list)) for _ in range(2))
    for layer, row in zip(features, pairs, strict=True):
        for target, pair in zip(targets, row, strict=True):
            if isinstance(pair.outcome, str):
                failures[pair.outcome][target].append(layer)
            for message in set(pair.warnings):
                others[message][target].append(layer)
    for reason, places in failures.items():
        warn(f"No fit can be made to {_described(places, len(features), len(places))}, so its scores are NaN: {reason}")
    for message, places in others.items():
        warn(f"{message} This is about {_described(places, len(features), _MOST_NAMED)}.")


def _described(places: _Places, n_layers: int, most_targets: int) -> str:
    """Return some pairs in words, such as "the target 'a'; the target 'b' on the features 0, 2"."""
    described = []
    for target, layers in list(places.items())[:most_targets]:
        on_some = f" on the features {some_of(layers, _MOST_NAMED)}" if len(layers) < n_layers else ""
        described.append(f"the target {target!r}{on_some}")
    n_more = len(places) - len(described)
    return "; ".join(described) + (f"; and {n_more:,} more" if n_more else "")
