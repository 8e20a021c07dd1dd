"""Folds and resamples, as row weights."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from jaxlogreg.inputs.dataset import Dataset
from jaxlogreg.inputs.labels import Labels, class_factors, class_totals, weigh_classes
from jaxlogreg.sweeps.members import Variant


def factors_within(dataset: Dataset, class_weight: Any, weight: np.ndarray) -> np.ndarray | None:
    """The class weights for these row weights: "balanced" counts only the rows that are fitted."""
    if not isinstance(class_weight, str):
        return dataset.classes.factors
    labels = dataset.classes.labels
    return class_factors(class_weight, labels, class_totals(dataset.table.y, weight, len(labels)))


def reweighted(
    dataset: Dataset, class_weight: Any, weights_of: Callable[[np.ndarray], np.ndarray]
) -> Callable[[np.ndarray], Variant]:
    """The variants in which the rows have the weights `weights_of(indices)`, before class weights."""
    own = dataset.table.y

    def variants(indices: np.ndarray) -> Variant:
        weights = weights_of(indices)
        if class_weight is None:
            return Variant(weight=weights)
        ys, weighted = zip(
            *(weigh_classes(own, w, factors_within(dataset, class_weight, w)) for w in weights), strict=True
        )
        return Variant(None if ys[0] is own else np.stack(ys), np.stack(weighted))

    return variants


@dataclass(frozen=True)
class Folds:
    count: int
    training: Callable[[int], np.ndarray]  # how many times each row is in a fold's training set
    held_out: Callable[[int], np.ndarray]  # the indices of the rows that it is scored on

    @classmethod
    def none(cls, n_rows: int) -> "Folds":
        return cls(1, lambda _: np.ones(n_rows), lambda _: np.arange(n_rows))

    @classmethod
    def of(cls, cv: Any, dataset: Dataset, seed: int) -> "Folds":
        """From a number of stratified folds, each row's fold, a splitter, or (training, held-out) pairs of indices."""
        y, n_rows = dataset.table.y, len(dataset.table)
        if isinstance(cv, Integral):
            if not 2 <= int(cv) <= dataset.n_rows:
                raise ValueError(
                    f"cv asks for {cv} folds, and there can be from 2 to the number of rows, {dataset.n_rows}"
                )
            order = np.lexsort((np.random.default_rng(seed).random(n_rows), y, dataset.table.weights() == 0))
            return cls._of_ids(np.argsort(order) % int(cv))  # dealt out in turn, class by class
        if hasattr(cv, "split") and not isinstance(cv, str):
            cv = cv.split(np.empty((n_rows, 0)), y.round().astype(int))
        if not np.iterable(cv) or isinstance(cv, str):
            raise ValueError(f"cv must be a number of folds, each row's fold, or a splitter, but is {cv!r}")
        cv = cv if hasattr(cv, "shape") else list(cv)
        if isinstance(cv, list) and cv and isinstance(cv[0], tuple | list):
            return cls._of_pairs(cv, n_rows)
        labels = Labels.of(cv, "cv")
        if len(labels.codes) != n_rows:
            raise ValueError(f"X has {n_rows} rows, but cv has {len(labels.codes)} fold ids")
        if labels.are_proportions or len(labels.values) < 2:
            raise ValueError("cv must name two or more folds, by whole numbers or by text")
        return cls._of_ids(labels.codes)

    @classmethod
    def _of_ids(cls, ids: np.ndarray) -> "Folds":
        return cls(int(ids.max()) + 1, lambda fold: ids != fold, lambda fold: np.flatnonzero(ids == fold))

    @classmethod
    def _of_pairs(cls, pairs: list[Any], n_rows: int) -> "Folds":
        every = np.arange(n_rows)
        try:
            pairs = [(every[training], every[held_out]) for training, held_out in pairs]
        except IndexError as error:
            raise ValueError(f"a fold of cv does not index the {n_rows} rows: {error}") from error
        if not all(len(part) for pair in pairs for part in pair):
            raise ValueError("a fold of cv has no training rows, or no held-out rows")
        return cls(len(pairs), lambda fold: np.bincount(pairs[fold][0], minlength=n_rows), lambda fold: pairs[fold][1])
