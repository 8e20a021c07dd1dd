"""The folds of a cross-validation."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from jaxlogreg.arrays import Array, put
from jaxlogreg.data.block import Choice, rows_last
from jaxlogreg.data.observations import Observations
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.variant import Variant
from jaxlogreg.inputs.arrival import rows_kept
from jaxlogreg.inputs.counts import Counts
from jaxlogreg.inputs.dataset import Dataset
from jaxlogreg.inputs.labels import Labels, leading_class
from jaxlogreg.placement import rounded_up
from jaxlogreg.sweeps.variants import Variants
from jaxlogreg.warning import warn

_FEW_ROWS_A_FOLD = 20  # of equal weight


@dataclass(frozen=True)
class Folds:
    training: Variants
    held_by: np.ndarray | None  # (R, N): the folds that are scored on each row, and then -1; None is all
    rows: np.ndarray  # (F,): the training rows that have weight,
    weights: np.ndarray  # and their weight
    held_weights: Any = 1.0  # (F,): of the rows that each is scored on
    held_trials: Callable[[int], Variant] | None = None  # in place of `held_by`, where rows are split
    padded: bool = True  # see `scored_rows`

    @property
    def count(self) -> int:
        return self.training.count

    def scored_rows(self, fold: int, rows: Rows) -> Rows:
        """If `padded`, on a device they are made up with rows of no weight, so that the folds share programs."""
        if self.held_trials:
            variant = self.held_trials(fold).sent(rows.placement, rows.shape[0])
            return replace(rows, variant=replace(variant, factors=rows.variant and rows.variant.factors))
        if self.held_by is None:
            return rows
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
        """From a number of stratified folds, each row's fold, a splitter, or (training, held-out) pairs of indices."""
        if cv is None:
            return cls(Variants(), None, np.array([dataset.n_rows]), dataset.classes.totals.sum(keepdims=True))
        y, n_rows, weight = dataset.observations.y, len(dataset.observations), dataset.observations.weights()
        if isinstance(cv, Integral):
            if dataset.counts and dataset.counts.trials.max() > 1 and 2 <= int(cv) <= max(dataset.n_rows, 100):
                return cls._of_counts(dataset.counts, int(cv), seed)
            if not 2 <= int(cv) <= dataset.n_rows:
                raise ValueError(
                    f"cv asks for {cv} folds, and there can be from 2 to the number of rows, {dataset.n_rows}"
                )
            if weight.sum() > 10 * dataset.n_rows and weight.sum() ** 2 < _FEW_ROWS_A_FOLD * int(cv) * (
                weight @ weight
            ):
                warn(
                    "A few rows hold most of the weight, and each stays whole, so the folds differ widely. "
                    "For a table of counts, pass the successes with trials=, which are split."
                )
            order = np.lexsort(
                (
                    np.random.default_rng(seed).random(n_rows),
                    y if y.ndim == 1 else leading_class(y),
                    weight == 0,
                )
            )
            return cls._of_ids(
                put(order, order, np.arange(n_rows) % int(cv)), weight
            )  # dealt out in turn, class by class
        kept = dataset.kept
        if hasattr(cv, "split") and not isinstance(cv, str):
            if "Group" in type(cv).__name__:
                raise ValueError(f"{type(cv).__name__} needs the groups: pass cv=splitter.split(X, y, groups)")
            cv, kept = cv.split(np.empty((n_rows, 0)), leading_class(y)), None
        if not np.iterable(cv) or isinstance(cv, str):
            raise ValueError(f"cv must be a number of folds, 'loo', each row's fold, or a splitter, but is {cv!r}")
        cv = cv if hasattr(cv, "shape") else list(cv)
        if isinstance(cv, list) and cv and isinstance(cv[0], tuple | list):
            return cls._of_pairs(cv, dataset.observations, kept)
        labels = Labels.of(cv if kept is None or len(cv) != len(kept) else rows_kept(cv, kept), "cv")
        if len(labels.codes) != n_rows:
            raise ValueError(f"X has {n_rows} rows, but cv has {len(labels.codes)} fold ids")
        if labels.are_proportions or len(labels.values) < 2:
            raise ValueError("cv must name two or more folds, by whole numbers or by text")
        return cls._of_ids(labels.codes, weight)

    @classmethod
    def _of_counts(cls, counts: Counts, n_folds: int, seed: int) -> "Folds":
        """Each trial falls in a fold by chance, as it would if it had a row of its own."""
        outcomes = np.array([counts.successes, counts.trials - counts.successes], np.int64)
        held = np.random.default_rng(seed).multinomial(outcomes, np.full(n_folds, 1 / n_folds)).transpose(2, 0, 1)

        def as_variant(outcomes: np.ndarray, index: Array) -> Variant:
            trials = outcomes.sum(-2)
            return Variant.of(index, counts=trials * counts.repeats, labels=outcomes[..., 0, :] / np.maximum(trials, 1))

        training = Variants(n_folds, lambda run: as_variant(outcomes - held[run], np.arange(len(run))), 16)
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
        training = Variants(count, lambda run: Variant.of(run, folds=ids))
        rows, weights = (part.sum() - np.bincount(ids, part, count) for part in (weight > 0, weight))
        return cls(training, ids[None], rows, weights, np.bincount(ids, weight, count))

    @classmethod
    def _of_pairs(cls, pairs: list[Any], observations: Observations, kept: np.ndarray | None) -> "Folds":
        """The indices count the rows as they were given, before any were dropped."""
        n_rows = len(observations)
        every = np.arange(n_rows) if kept is None else np.where(kept, kept.cumsum() - 1, -1)
        try:
            pairs = [(every[training], every[held_out]) for training, held_out in pairs]
        except (IndexError, TypeError, ValueError) as error:
            raise ValueError(
                f"each fold of cv must be two lists of indices into the {len(every)} rows: {error}"
            ) from error
        pairs = [[part[part >= 0] for part in pair] for pair in pairs]
        if not all(len(part) for pair in pairs for part in pair):
            raise ValueError("a fold of cv has no training rows, or no held-out rows")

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
        return cls(Variants(len(pairs), training, row_bytes=16), held_by, rows, weights, held)
