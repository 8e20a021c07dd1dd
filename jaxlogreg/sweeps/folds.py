"""The folds of a cross-validation."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from jaxlogreg.arrays import put
from jaxlogreg.data.observations import Observations
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.sampling import Choice
from jaxlogreg.data.variant import Variant
from jaxlogreg.inputs.dataset import Dataset
from jaxlogreg.inputs.labels import Labels, leading_class
from jaxlogreg.placement import rounded_up
from jaxlogreg.sweeps.variants import Variants


@dataclass(frozen=True)
class Folds:
    training: Variants
    held_out: Callable[[int], np.ndarray] | None  # the indices of the rows that a fold is scored on; None is all
    rows: np.ndarray  # (F,): the training rows that have weight,
    weights: np.ndarray  # and their weight
    padded: bool = True  # see `scored_rows`

    @property
    def count(self) -> int:
        return self.training.count

    def scored_rows(self, fold: int, rows: Rows) -> Rows:
        """If `padded`, on a device they are made up with rows of no weight, so that the folds share programs."""
        if self.held_out is None:
            return rows
        indices = self.held_out(fold).astype(np.int32)
        size = len(indices) if rows.placement.on_host or not self.padded else self._shared_size
        return rows.take(Choice(*rows.constants(np.resize(indices, size), np.arange(size) < len(indices))))

    @functools.cached_property
    def _shared_size(self) -> int:
        assert self.held_out is not None
        return rounded_up(max(len(self.held_out(fold)) for fold in range(self.count)))

    @classmethod
    def of(cls, cv: Any, dataset: Dataset, seed: int) -> "Folds":
        """From a number of stratified folds, each row's fold, a splitter, or (training, held-out) pairs of indices."""
        if cv is None:
            return cls(Variants(), None, np.array([dataset.n_rows]), dataset.classes.totals.sum(keepdims=True))
        y, n_rows, weight = dataset.observations.y, len(dataset.observations), dataset.observations.weights()
        if isinstance(cv, Integral):
            if not 2 <= int(cv) <= dataset.n_rows:
                raise ValueError(
                    f"cv asks for {cv} folds, and there can be from 2 to the number of rows, {dataset.n_rows}"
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
        if hasattr(cv, "split") and not isinstance(cv, str):
            if "Group" in type(cv).__name__:
                raise ValueError(f"{type(cv).__name__} needs the groups: pass cv=splitter.split(X, y, groups)")
            cv = cv.split(np.empty((n_rows, 0)), leading_class(y))
        if not np.iterable(cv) or isinstance(cv, str):
            raise ValueError(f"cv must be a number of folds, each row's fold, or a splitter, but is {cv!r}")
        cv = cv if hasattr(cv, "shape") else list(cv)
        if isinstance(cv, list) and cv and isinstance(cv[0], tuple | list):
            return cls._of_pairs(cv, dataset.observations)
        labels = Labels.of(cv, "cv")
        if len(labels.codes) != n_rows:
            raise ValueError(f"X has {n_rows} rows, but cv has {len(labels.codes)} fold ids")
        if labels.are_proportions or len(labels.values) < 2:
            raise ValueError("cv must name two or more folds, by whole numbers or by text")
        return cls._of_ids(labels.codes, weight)

    @classmethod
    def _of_ids(cls, ids: np.ndarray, weight: np.ndarray) -> "Folds":
        count = int(ids.max()) + 1
        ids = ids.astype(np.int8 if count < 128 else np.int32)
        training = Variants(count, lambda run: Variant(run.astype(ids.dtype), folds=ids))
        rows, weights = (part.sum() - np.bincount(ids, part, count) for part in (weight > 0, weight))
        return cls(training, lambda fold: np.flatnonzero(ids == fold), rows, weights)

    @classmethod
    def _of_pairs(cls, pairs: list[Any], observations: Observations) -> "Folds":
        every = np.arange(n_rows := len(observations))
        try:
            pairs = [(every[training], every[held_out]) for training, held_out in pairs]
        except (IndexError, TypeError, ValueError) as error:
            raise ValueError(f"each fold of cv must be two lists of indices into the {n_rows} rows: {error}") from error
        if not all(len(part) for pair in pairs for part in pair):
            raise ValueError("a fold of cv has no training rows, or no held-out rows")

        def training(run: np.ndarray) -> Variant:
            times = np.stack([np.bincount(pairs[fold][0], minlength=n_rows) for fold in run])
            return Variant(np.arange(len(run), dtype=np.int32), counts=times * observations.weights())

        weight = observations.weights()
        rows, weights = np.array([(np.count_nonzero(weight[own]), weight[own].sum()) for own, _ in pairs]).T
        return cls(Variants(len(pairs), training, row_bytes=16), lambda fold: pairs[fold][1], rows, weights)
