"""The folds of a cross-validation."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.data.block import Choice, Data, rows_last
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.variant import Variant
from jaxlogreg.inputs.arrival import complete_rows, rows_kept
from jaxlogreg.inputs.counts import Counts
from jaxlogreg.inputs.dataset import Dataset
from jaxlogreg.inputs.labels import Labels, leading_class
from jaxlogreg.inputs.numbers import to_array
from jaxlogreg.interface.warning import warn
from jaxlogreg.runtime.placement import rounded_up
from jaxlogreg.runtime.processes import Processes
from jaxlogreg.sweeps.splitting.splits import Splits

# Weighted folds differ widely if each is worth fewer rows of equal weight than this.
_FEW_ROWS_A_FOLD = 20


@dataclass(frozen=True)
class Folds:
    """The training rows and the held-out rows of each of F folds.

    `held_by` lists, for each of the N rows, the folds that are scored on that row, followed by -1 as padding. It has
    R = 1 unless several folds hold out the same row. It is None if there is no `cv`, or if trials are split.
    """

    training: Splits
    held_by: np.ndarray | None  # (R, N)
    rows: np.ndarray  # (F,): the number of training rows that have weight
    weights: np.ndarray  # (F,): the total weight of the training rows
    held_weights: Any = 1.0  # (F,): the total weight of the held-out rows
    held_trials: Callable[[int], Variant] | None = None  # a fold's held-out trials, if the trials of a row are split
    padded: bool = True  # see `scored_rows`

    @property
    def count(self) -> int:
        return self.training.count

    def among(self, processes: Processes, padded: bool) -> "Folds":
        """Return the folds of all the processes together, each of which has drawn them for its own rows."""
        counts = processes.gather(self.count)
        if len(set(counts)) > 1:
            raise ValueError(f"each process must have rows in every fold of cv, but they have {counts} folds")
        if not processes.are_many or self.training.make is None:
            return replace(self, padded=padded)
        local_sums = np.array([self.rows, self.weights, self.held_weights], float)
        rows, weights, held_weights = np.sum(processes.gather(local_sums.tolist()), axis=0)
        return replace(self, rows=rows, weights=weights, held_weights=held_weights, padded=padded)

    def scored_rows(self, fold: int, rows: Data) -> Data:
        """Return the rows on which a fold is scored. Without `cv` those are all the rows.

        If `padded`, rows of no weight are added on a device, so that all the folds share one compiled program.
        """
        factors = None if rows.variant is None else rows.variant.factors
        if self.held_trials:
            return rows.with_variant(replace(self.held_trials(fold), factors=factors))
        if self.held_by is None:
            return rows
        if not isinstance(rows, Rows):  # sharded rows stay on their devices, and the training rows are given no weight
            is_held_out = (self.held_by == fold).any(0).astype(np.int8)
            without_training_rows = Variant.of(0, folds=is_held_out)
            return rows.with_variant(replace(without_training_rows, factors=factors))
        indices = (np.flatnonzero(self.held_by == fold) % self.held_by.shape[1]).astype(np.int32)
        size = len(indices) if rows.placement.on_host or not self.padded else self._shared_size
        padded_indices = rows_last(np.resize(indices, size))
        is_real = rows_last(np.arange(size) < len(indices))
        return rows.take(Choice(*rows.constants(padded_indices, is_real)))

    @functools.cached_property
    def _shared_size(self) -> int:
        """The number of rows to which every fold's held-out rows are padded."""
        assert self.held_by is not None
        return rounded_up(int(np.bincount(self.held_by[self.held_by >= 0]).max()))

    @classmethod
    def of(cls, cv: Any, dataset: Dataset, seed: int) -> "Folds":
        """Return the folds for `cv`: a number of folds, each row's fold, or (training, held-out) pairs of indices.

        No cluster is ever on both sides of a fold.
        """
        if cv is None:
            return cls(Splits(), None, np.array([dataset.n_rows]), dataset.classes.totals.sum(keepdims=True))
        if isinstance(cv, Integral):
            return cls._drawn(int(cv), dataset, seed)
        if not np.iterable(cv) or isinstance(cv, str):
            raise ValueError(f"cv must be a number of folds, 'loo', each row's fold, or a splitter, but is {cv!r}")
        if not hasattr(cv, "shape"):
            cv = list(cv)
        if isinstance(cv, list) and cv and isinstance(cv[0], tuple | list):
            return cls._of_pairs(cv, dataset)
        return cls._of_ids(_read_fold_ids(cv, dataset), dataset.observations.weights())

    @classmethod
    def _drawn(cls, count: int, dataset: Dataset, seed: int) -> "Folds":
        """Return `count` random folds: of whole clusters if there are any, or else of trials, or else of rows."""
        y = dataset.observations.y
        weight = dataset.observations.weights()
        if dataset.clusters is not None:
            return cls._of_ids(_fold_ids_by_cluster(dataset.clusters, dataset, count, seed), weight)
        if dataset.counts and dataset.counts.trials.max() > 1 and 2 <= count <= max(dataset.n_rows, 100):
            return cls._of_counts(dataset.counts, count, seed)
        if not 2 <= count <= dataset.n_rows:
            raise ValueError(
                f"cv asks for {count} folds, and there can be from 2 to the number of rows, {dataset.n_rows}"
            )
        # The weights are worth (Σ w)² / Σ w² rows of equal weight.
        if weight.sum() > 10 * dataset.n_rows and weight.sum() ** 2 < _FEW_ROWS_A_FOLD * count * (weight @ weight):
            warn(
                "A few rows hold most of the weight, and each stays whole, so the folds differ widely. "
                "For a table of counts, pass the successes with trials=, which are split."
            )
        strata = y if y.ndim == 1 else leading_class(y)
        return cls._of_ids(_stratified_fold_ids(strata, weight > 0, count, seed), weight)

    @classmethod
    def _of_counts(cls, counts: Counts, n_folds: int, seed: int) -> "Folds":
        """Return folds that split each row's trials. Each trial falls in a random fold, as if it were a row."""
        outcomes = np.array([counts.successes, counts.trials - counts.successes], np.int64)  # (2, N)
        chances = np.full(n_folds, 1 / n_folds)
        held = np.random.default_rng(seed).multinomial(outcomes, chances).transpose(2, 0, 1)  # (F, 2, N)

        def as_variant(outcomes: np.ndarray, index: Array) -> Variant:
            trials = outcomes.sum(-2)
            return Variant.of(index, counts=trials * counts.repeats, labels=outcomes[..., 0, :] / np.maximum(trials, 1))

        def training_trials(folds: np.ndarray) -> Variant:
            return as_variant(outcomes - held[folds], np.arange(len(folds)))

        training_weights = (outcomes - held).sum(1) * counts.repeats  # (F, N)
        return cls(
            training=Splits("cv", n_folds, training_trials, row_bytes=16),
            held_by=None,
            rows=(training_weights > 0).sum(1),
            weights=training_weights.sum(1),
            held_weights=held.sum(1) @ counts.repeats,
            held_trials=lambda fold: as_variant(held[[fold]], 0),
        )

    @classmethod
    def _of_ids(cls, ids: np.ndarray, weight: np.ndarray) -> "Folds":
        """Return the folds in which each row is held out by the fold `ids[row]`, and is trained on by all others."""
        count = int(ids.max()) + 1
        ids = ids.astype(np.int8 if count < 128 else np.int32)
        has_weight = weight > 0
        held_weights = np.bincount(ids, weight, count)
        return cls(
            training=Splits("cv", count, lambda folds: Variant.of(folds, folds=ids)),
            held_by=ids[None],
            rows=has_weight.sum() - np.bincount(ids, has_weight, count),
            weights=weight.sum() - held_weights,
            held_weights=held_weights,
        )

    @classmethod
    def _of_pairs(cls, given_pairs: list[Any], dataset: Dataset) -> "Folds":
        """Return the folds for (training, held-out) pairs of indices. A row may appear any number of times."""
        observations = dataset.observations
        n_rows = len(observations)
        pairs = _read_pairs(given_pairs, dataset)

        def training_counts(folds: np.ndarray) -> Variant:
            times = np.stack([np.bincount(pairs[fold][0], minlength=n_rows) for fold in folds])
            return Variant.of(np.arange(len(folds)), counts=times * observations.weights())

        weight = observations.weights()
        return cls(
            training=Splits("cv", len(pairs), training_counts, row_bytes=16),
            held_by=_table_of_holders([held_out for _, held_out in pairs], n_rows),
            rows=np.array([np.count_nonzero(weight[training]) for training, _ in pairs], float),
            weights=np.array([weight[training].sum() for training, _ in pairs], float),
            held_weights=np.array([weight[held_out].sum() for _, held_out in pairs]),
        )


def is_a_splitter(cv: Any) -> bool:
    """Return whether `cv` makes its own folds, as scikit-learn's splitters do. Text and tensors have a `split` too."""
    return hasattr(cv, "split") and not (isinstance(cv, str) or hasattr(cv, "shape"))


def read_cv(cv: Any, X: Any, y: Any, dataset: Dataset) -> Any:
    """Return `cv` in a form that `Folds.of` takes. A splitter is turned into its pairs of indices.

    The splitter sees all the rows as they were given, before any were dropped.
    """
    if not is_a_splitter(cv):
        return cv
    # A dropped row borrows the label and the cluster of the kept row before it, unless its own label can be read.
    nearest_kept = slice(None) if dataset.kept is None else dataset.kept.cumsum() - 1
    labels = leading_class(dataset.observations.y)[nearest_kept]
    y_holds_classes = y is not None and dataset.counts is None and dataset.observations.y.dtype.kind != "f"
    if y_holds_classes and dataset.dropped and complete_rows(y=y).all():
        labels = Labels.of(y).codes
    groups = {}
    if dataset.clusters is not None and "groups" in inspect.signature(cv.split).parameters:
        groups = {"groups": dataset.clusters[nearest_kept]}
    try:
        with warnings.catch_warnings():  # a splitter may ignore the groups: it is refused later if it splits one
            warnings.filterwarnings("ignore", "The groups parameter is ignored")
            return list(cv.split(X, labels, **groups))
    except (TypeError, ValueError) as error:
        if groups or "groups" not in str(error):
            raise
        raise ValueError(
            f"{type(cv).__name__} needs the groups: pass clusters=, or cv=splitter.split(X, y, groups)"
        ) from error


def _read_fold_ids(cv: Any, dataset: Dataset) -> np.ndarray:
    """Return each kept row's fold as an index, from the checked names of folds that the user gave for the rows."""
    if dataset.kept is not None and len(cv) == len(dataset.kept):
        cv = rows_kept(cv, dataset.kept)
    labels = Labels.of(cv, "cv")
    ids = labels.codes
    n_rows = len(dataset.observations)
    if len(ids) != n_rows:
        raise ValueError(f"X has {n_rows} rows, but cv has {len(ids)} fold ids")
    if labels.are_proportions or len(labels.values) < 2:
        raise ValueError("cv must name two or more folds, by whole numbers or by text")
    _refuse_split_clusters(((ids != fold, ids == fold) for fold in range(len(labels.values))), dataset)
    return ids


def _read_pairs(given_pairs: list[Any], dataset: Dataset) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return checked (training, held-out) indices into the kept rows, from indices into the rows as they were given."""
    kept = dataset.kept
    new_index = np.arange(len(dataset.observations)) if kept is None else np.where(kept, kept.cumsum() - 1, -1)

    def among_kept(given: Any) -> np.ndarray:
        indices = new_index[np.asarray(to_array(given, "cv")) if hasattr(given, "shape") else given]
        return indices[indices >= 0]

    try:
        pairs = [(among_kept(training), among_kept(held_out)) for training, held_out in given_pairs]
    except (IndexError, TypeError, ValueError) as error:
        raise ValueError(
            f"each fold of cv must be two lists of indices into the {len(new_index)} rows: {error}"
        ) from error
    if not all(len(training) and len(held_out) for training, held_out in pairs):
        raise ValueError("a fold of cv has no training rows, or no held-out rows: use fewer folds")
    _refuse_split_clusters(pairs, dataset)
    return pairs


def _table_of_holders(held_out: list[np.ndarray], n_rows: int) -> np.ndarray:
    """Return `Folds.held_by`, given the indices of the rows that each fold holds out."""
    rows = np.concatenate(held_out)
    folds = np.arange(len(held_out)).repeat([len(indices) for indices in held_out])
    order = np.argsort(rows)
    rows = rows[order]
    earlier_holders = np.arange(len(rows)) - np.searchsorted(rows, rows)  # how often the same row has come before
    held_by = np.full((earlier_holders.max() + 1, n_rows), -1, np.int32)
    held_by[earlier_holders, rows] = folds[order]
    return held_by


def _fold_ids_by_cluster(clusters: np.ndarray, dataset: Dataset, count: int, seed: int) -> np.ndarray:
    """Return a random fold for each row, which keeps each cluster whole. A cluster's stratum is its rarest class."""
    weight = dataset.observations.weights()
    present = np.bincount(clusters, weight) > 0
    if not 2 <= count <= present.sum():
        raise ValueError(f"cv asks for {count} folds, and there can be from 2 to the {present.sum()} clusters")
    class_total_of_row = dataset.classes.totals[leading_class(dataset.observations.y)]
    rarest_total = np.full(len(present), np.inf)
    np.minimum.at(rarest_total, clusters, np.where(weight > 0, class_total_of_row, np.inf))
    return _stratified_fold_ids(rarest_total, present, count, seed)[clusters]


def _stratified_fold_ids(strata: np.ndarray, present: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return a fold for each row or cluster.

    They are shuffled within each stratum, and then assigned to the folds in turn. Any that are not `present` come last.
    """
    order = np.lexsort((np.random.default_rng(seed).random(len(strata)), strata, ~present))
    ids = np.empty_like(order)
    ids[order] = np.arange(len(strata)) % count
    return ids


def _refuse_split_clusters(pairs: Iterable[tuple[np.ndarray, np.ndarray]], dataset: Dataset) -> None:
    """Raise ValueError if a cluster has weight among both the training rows and the held-out rows of a fold."""
    clusters = dataset.clusters
    if clusters is None:
        return
    has_weight = dataset.observations.weights() > 0
    for fold, (training, held_out) in enumerate(pairs):
        training_clusters = clusters[training][has_weight[training]]
        held_out_clusters = clusters[held_out][has_weight[held_out]]
        if np.isin(training_clusters, held_out_clusters).any():
            raise ValueError(
                f"fold {fold} of cv trains on clusters that it also holds out, so its scores would be too good: "
                "pass a number of folds or a GroupKFold. If that is meant, leave out clusters here, and give it to fit"
            )
