"""The folds of a cross-validation."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from jaxlogreg.arrays import Array, put
from jaxlogreg.data.block import Choice, Data, rows_last
from jaxlogreg.data.hosts import Gather, alone
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.variant import Variant
from jaxlogreg.inputs.arrival import complete_rows, rows_kept
from jaxlogreg.inputs.counts import Counts
from jaxlogreg.inputs.dataset import Dataset
from jaxlogreg.inputs.labels import Labels, leading_class
from jaxlogreg.inputs.numbers import to_array
from jaxlogreg.interface.warning import warn
from jaxlogreg.runtime.placement import rounded_up
from jaxlogreg.sweeps.splitting.splits import Splits

_FEW_ROWS_A_FOLD = 20  # of equal weight


@dataclass(frozen=True)
class Folds:
    training: Splits
    held_by: np.ndarray | None  # (R, N): the folds that are scored on each row, and then -1; None is all
    rows: np.ndarray  # (F,): the training rows that have weight,
    weights: np.ndarray  # and their weight
    held_weights: Any = 1.0  # (F,): of the rows that each is scored on
    held_trials: Callable[[int], Variant] | None = None  # in place of `held_by`, where rows are split
    padded: bool = True  # see `scored_rows`

    @property
    def count(self) -> int:
        return self.training.count

    def among(self, gather: Gather, padded: bool) -> "Folds":
        """Return the folds of all the processes together, each of which has drawn them for its own rows."""
        if len(set(counts := gather(self.count))) > 1:
            raise ValueError(f"each process must have rows in every fold of cv, but they have {counts} folds")
        if gather is alone or (self.training.make is None):
            return replace(self, padded=padded)
        sums = np.sum(gather(np.array([self.rows, self.weights, self.held_weights], float).tolist()), axis=0)
        return replace(self, rows=sums[0], weights=sums[1], held_weights=sums[2], padded=padded)

    def scored_rows(self, fold: int, rows: Data) -> Data:
        """Return a fold's held-out rows. If `padded`, a device has more, of no weight, so that folds share programs."""
        factors = rows.variant and rows.variant.factors
        if self.held_trials:
            return rows.with_variant(replace(self.held_trials(fold), factors=factors))
        if self.held_by is None:
            return rows
        if not isinstance(rows, Rows):  # they stay where they are, and the others have no weight
            others = Variant.of(0, folds=(self.held_by == fold).any(0).astype(np.int8))
            return rows.with_variant(replace(others, factors=factors))
        indices = (np.flatnonzero(self.held_by == fold) % self.held_by.shape[1]).astype(np.int32)
        size = len(indices) if rows.placement.on_host or not self.padded else self._shared_size
        return rows.take(
            Choice(*rows.constants(rows_last(np.resize(indices, size)), rows_last(np.arange(size) < len(indices))))
        )

    @functools.cached_property
    def _shared_size(self) -> int:
        assert self.held_by is not None
        return rounded_up(int(np.bincount(self.held_by[self.held_by >= 0]).max()))

    @classmethod
    def of(cls, cv: Any, dataset: Dataset, seed: int) -> "Folds":
        """Return the folds for a number of them, each row's fold, or (training, held-out) pairs of indices.

        No cluster is ever on both sides of a fold.
        """
        if cv is None:
            return cls(Splits(), None, np.array([dataset.n_rows]), dataset.classes.totals.sum(keepdims=True))
        if isinstance(cv, Integral):
            return cls._drawn(int(cv), dataset, seed)
        if not np.iterable(cv) or isinstance(cv, str):
            raise ValueError(f"cv must be a number of folds, 'loo', each row's fold, or a splitter, but is {cv!r}")
        cv, kept, n_rows = cv if hasattr(cv, "shape") else list(cv), dataset.kept, len(dataset.observations)
        if isinstance(cv, list) and cv and isinstance(cv[0], tuple | list):
            return cls._of_pairs(cv, dataset)
        labels = Labels.of(cv if kept is None or len(cv) != len(kept) else rows_kept(cv, kept), "cv")
        if len(labels.codes) != n_rows:
            raise ValueError(f"X has {n_rows} rows, but cv has {len(labels.codes)} fold ids")
        if labels.are_proportions or len(labels.values) < 2:
            raise ValueError("cv must name two or more folds, by whole numbers or by text")
        _refuse_split_clusters(
            ((labels.codes != fold, labels.codes == fold) for fold in range(len(labels.values))), dataset
        )
        return cls._of_ids(labels.codes, dataset.observations.weights())

    @classmethod
    def _drawn(cls, count: int, dataset: Dataset, seed: int) -> "Folds":
        """Return stratified folds of whole clusters, or else of trials, or else of rows."""
        y, weight, clusters = dataset.observations.y, dataset.observations.weights(), dataset.clusters
        if clusters is not None:
            present = np.bincount(clusters, weight) > 0
            if not 2 <= count <= present.sum():
                raise ValueError(f"cv asks for {count} folds, and there can be from 2 to the {present.sum()} clusters")
            rarest = np.full(len(present), np.inf)  # the total of a cluster's rarest class, which is its stratum
            np.minimum.at(rarest, clusters, np.where(weight > 0, dataset.classes.totals[leading_class(y)], np.inf))
            return cls._of_ids(_in_turn(rarest, present, count, seed)[clusters], weight)
        if dataset.counts and dataset.counts.trials.max() > 1 and 2 <= count <= max(dataset.n_rows, 100):
            return cls._of_counts(dataset.counts, count, seed)
        if not 2 <= count <= dataset.n_rows:
            raise ValueError(
                f"cv asks for {count} folds, and there can be from 2 to the number of rows, {dataset.n_rows}"
            )
        if weight.sum() > 10 * dataset.n_rows and weight.sum() ** 2 < _FEW_ROWS_A_FOLD * count * (weight @ weight):
            warn(
                "A few rows hold most of the weight, and each stays whole, so the folds differ widely. "
                "For a table of counts, pass the successes with trials=, which are split."
            )
        return cls._of_ids(_in_turn(y if y.ndim == 1 else leading_class(y), weight > 0, count, seed), weight)

    @classmethod
    def _of_counts(cls, counts: Counts, n_folds: int, seed: int) -> "Folds":
        """Each trial falls in a fold by chance, as it would if it had a row of its own."""
        outcomes = np.array([counts.successes, counts.trials - counts.successes], np.int64)
        held = np.random.default_rng(seed).multinomial(outcomes, np.full(n_folds, 1 / n_folds)).transpose(2, 0, 1)

        def as_variant(outcomes: np.ndarray, index: Array) -> Variant:
            trials = outcomes.sum(-2)
            return Variant.of(index, counts=trials * counts.repeats, labels=outcomes[..., 0, :] / np.maximum(trials, 1))

        training = Splits("cv", n_folds, lambda run: as_variant(outcomes - held[run], np.arange(len(run))), 16)
        weights = (outcomes - held).sum(1) * counts.repeats
        return cls(
            training,
            None,
            (weights > 0).sum(1),
            weights.sum(1),
            held.sum(1) @ counts.repeats,
            lambda fold: as_variant(held[[fold]], 0),
        )

    @classmethod
    def _of_ids(cls, ids: np.ndarray, weight: np.ndarray) -> "Folds":
        count = int(ids.max()) + 1
        ids = ids.astype(np.int8 if count < 128 else np.int32)
        training = Splits("cv", count, lambda run: Variant.of(run, folds=ids))
        rows, weights = (part.sum() - np.bincount(ids, part, count) for part in (weight > 0, weight))
        return cls(training, ids[None], rows, weights, np.bincount(ids, weight, count))

    @classmethod
    def _of_pairs(cls, pairs: list[Any], dataset: Dataset) -> "Folds":
        """The indices count the rows as they were given, before any were dropped."""
        observations, kept, n_rows = dataset.observations, dataset.kept, len(dataset.observations)
        every = np.arange(n_rows) if kept is None else np.where(kept, kept.cumsum() - 1, -1)
        try:
            pairs = [(every[_indices(training)], every[_indices(held_out)]) for training, held_out in pairs]
        except (IndexError, TypeError, ValueError) as error:
            raise ValueError(
                f"each fold of cv must be two lists of indices into the {len(every)} rows: {error}"
            ) from error
        pairs = [[part[part >= 0] for part in pair] for pair in pairs]
        if not all(len(part) for pair in pairs for part in pair):
            raise ValueError("a fold of cv has no training rows, or no held-out rows")
        _refuse_split_clusters(pairs, dataset)

        def training(run: np.ndarray) -> Variant:
            times = np.stack([np.bincount(pairs[fold][0], minlength=n_rows) for fold in run])
            return Variant.of(np.arange(len(run)), counts=times * observations.weights())

        weight = observations.weights()
        rows, weights = np.array([(np.count_nonzero(weight[own]), weight[own].sum()) for own, _ in pairs]).T
        held = np.array([weight[own].sum() for _, own in pairs])
        indices = np.concatenate([own for _, own in pairs])
        order, folds = np.argsort(indices), np.arange(len(pairs)).repeat([len(own) for _, own in pairs])
        repeats = np.arange(len(order)) - np.searchsorted(indices[order], indices[order])
        held_by = np.full((repeats.max() + 1, n_rows), -1, np.int32)
        held_by[repeats, indices[order]] = folds[order]
        return cls(Splits("cv", len(pairs), training, row_bytes=16), held_by, rows, weights, held)


def read_cv(cv: Any, X: Any, y: Any, dataset: Dataset) -> Any:
    """Return `cv` for `Folds.of`: a splitter becomes its pairs. It sees all the rows, before any are dropped."""
    if not hasattr(cv, "split") or isinstance(cv, str) or hasattr(cv, "shape"):  # a tensor has a `split` too
        return cv
    nearest_kept = slice(None) if dataset.kept is None else dataset.kept.cumsum() - 1
    labels, groups = leading_class(dataset.observations.y)[nearest_kept], {}
    plain = y is not None and dataset.counts is None and dataset.observations.y.dtype.kind != "f"
    if plain and dataset.dropped and complete_rows(y=y).all():  # so that the dropped rows have their own labels
        labels = Labels.of(y).codes
    if dataset.clusters is not None and "groups" in inspect.signature(cv.split).parameters:
        groups = {"groups": dataset.clusters[nearest_kept]}
    try:
        with warnings.catch_warnings():  # folds that ignore the groups are refused only if they split one
            warnings.filterwarnings("ignore", "The groups parameter is ignored")
            return list(cv.split(X, labels, **groups))
    except (TypeError, ValueError) as error:
        if groups or "groups" not in str(error):
            raise
        raise ValueError(
            f"{type(cv).__name__} needs the groups: pass clusters=, or cv=splitter.split(X, y, groups)"
        ) from error


def _in_turn(strata: np.ndarray, present: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return each unit's fold. They are shuffled, and then assigned in turn, stratum by stratum."""
    order = np.lexsort((np.random.default_rng(seed).random(len(strata)), strata, ~present))
    return put(order, order, np.arange(len(strata)) % count)


def _indices(rows: Any) -> Any:
    return np.asarray(to_array(rows, "cv")) if hasattr(rows, "shape") else rows


def _refuse_split_clusters(pairs: Iterable[Sequence[np.ndarray]], dataset: Dataset) -> None:
    if (clusters := dataset.clusters) is None:
        return
    present = dataset.observations.weights() > 0
    for fold, pair in enumerate(pairs):
        if np.isin(*(clusters[rows][present[rows]] for rows in pair)).any():
            raise ValueError(
                f"fold {fold} of cv trains on clusters that it also holds out, so its scores would be too good: "
                "pass a number of folds or a GroupKFold. If that is meant, leave out clusters here, and give it to fit"
            )
