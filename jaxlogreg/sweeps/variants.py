"""Folds, as row weights, and the class weights of any variant of the rows."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from jaxlogreg.inputs.dataset import Dataset
from jaxlogreg.inputs.labels import Labels, class_factors, class_totals, weigh_classes
from jaxlogreg.sweeps.members import Variant, Variants


def factors_within(dataset: Dataset, class_weight: Any, y: np.ndarray, weight: np.ndarray) -> np.ndarray | None:
    """The class weights for a variant of the rows: "balanced" counts only the rows that are fitted."""
    if not isinstance(class_weight, str):
        return dataset.classes.factors
    labels = dataset.classes.labels
    return class_factors(class_weight, labels, class_totals(y, weight, len(labels)))


def with_class_weights(dataset: Dataset, class_weight: Any, plain: Variants) -> Variants:
    def variants(indices: np.ndarray) -> Variant:
        found, own = plain(indices), dataset.table
        pairs = zip(
            [own.y] * len(indices) if found.y is None else found.y,
            [own.weights()] * len(indices) if found.weight is None else found.weight,
            strict=True,
        )
        ys, weighted = zip(
            *(weigh_classes(y, w, factors_within(dataset, class_weight, y, w)) for y, w in pairs), strict=True
        )
        return Variant(None if ys[0] is own.y else np.stack(ys), np.stack(weighted))

    return plain if class_weight is None else variants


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
            if "Group" in type(cv).__name__:
                raise ValueError(f"{type(cv).__name__} needs the groups: pass cv=splitter.split(X, y, groups)")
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
        except (IndexError, TypeError, ValueError) as error:
            raise ValueError(f"each fold of cv must be two lists of indices into the {n_rows} rows: {error}") from error
        if not all(len(part) for pair in pairs for part in pair):
            raise ValueError("a fold of cv has no training rows, or no held-out rows")
        return cls(len(pairs), lambda fold: np.bincount(pairs[fold][0], minlength=n_rows), lambda fold: pairs[fold][1])
