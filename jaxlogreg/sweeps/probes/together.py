"""Fitting the sweeps of several targets on one X as one sweep, so that each product with X serves them all.

Each fold of each target becomes one split of the joint sweep, with the labels and the weights that it would have alone.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from jaxlogreg.data.rows import Rows, as_rows
from jaxlogreg.data.variant import Variant
from jaxlogreg.matrix.dense import Dense
from jaxlogreg.members import for_each_member
from jaxlogreg.objective.likelihoods import likelihood_for
from jaxlogreg.runtime.placement import Placement
from jaxlogreg.solvers.results import Results
from jaxlogreg.sweeps.settings import Setting
from jaxlogreg.sweeps.splitting.folds import Folds
from jaxlogreg.sweeps.splitting.splits import Splits
from jaxlogreg.sweeps.study import Study

_BYTES_FOR_A_ROW = 16  # a label and a weight, by which `Splits` limits how many splits are in memory at once


def groups_to_join(studies: Sequence[Study]) -> list[list[int]]:
    """Return the indices of studies that can be fitted as one. All the studies have the same rows."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, study in enumerate(studies):
        groups[_kind_of(study) if _may_be_joined(study) else index].append(index)
    return list(groups.values())


def joined(studies: Sequence[Study]) -> Study:
    """Return a study whose splits are those of each study in turn. It is only for fitting, and not for scoring."""
    first = studies[0]
    if len(studies) == 1:
        return first
    folds = {seed: _joined_folds(studies, seed) for seed in first.folds}
    splits = next(iter(folds.values())).training
    rows = replace(as_rows(first.shared_data.rows), variant=None)  # the class weights are in the splits
    data = replace(as_rows(first.shared_data.data), variant=None)
    return replace(first, folds=folds, shared_data=replace(first.shared_data, data=data, rows=rows, splits=splits))


def of_each_study(results: Results, n_studies: int) -> list[Results]:
    """Return each study's part of the results of `joined` studies."""
    return list(map(Results, *(np.split(field, n_studies, axis=1) for field in results)))


def _may_be_joined(study: Study) -> bool:
    """Return whether the study's results would be the same in a joint sweep, and whether they would come sooner."""
    shared_data = study.shared_data
    has_soft_labels = study.dataset.observations.y.ndim > 1
    if shared_data.curve_scores is not None or has_soft_labels or shared_data.init is not None:
        return False
    return all(map(_may_be_beside_other_targets, study.settings))


def _may_be_beside_other_targets(setting: Setting) -> bool:
    """Under L1 each target has a working set of its own, and an exact fit of few steps depends on where it starts."""
    options = setting.options
    return not options.history and (options.first_order or (setting.has_ample_steps and not setting.penalty.selects))


def _kind_of(study: Study) -> Hashable:
    """Return what studies must have in common to be joined. A grid that is "auto" depends on the labels."""
    strengths = tuple(setting.strengths for setting in study.settings)
    return study.shared_data.n_classes, study.dataset.observations.y.dtype, study.shared_data.splits.count, strengths


def _joined_folds(studies: Sequence[Study], seed: int) -> Folds:
    """Return the folds that one seed has drawn in each study, one study after another."""
    own = [study.folds[seed] for study in studies]
    n_folds = own[0].count

    def make(indices: np.ndarray) -> Variant:
        of_study, of_fold = np.divmod(indices, n_folds)
        parts = [
            _labels_and_weights(studies[each], own[each], of_fold[of_study == each]) for each in np.unique(of_study)
        ]
        labels, weights = map(np.concatenate, zip(*parts, strict=True))
        # Without folds or class weights every split has the rows' own weights, and needs no copy of them.
        are_the_rows_own = (weights == studies[0].dataset.observations.weights()).all()
        return Variant.of(np.arange(len(indices)), labels=labels, counts=None if are_the_rows_own else weights)

    splits = Splits("cv" if own[0].training.are_folds else "targets", len(own) * n_folds, make, _BYTES_FOR_A_ROW)
    return Folds(
        splits, None, np.concatenate([each.rows for each in own]), np.concatenate([each.weights for each in own])
    )


def _labels_and_weights(study: Study, folds: Folds, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (folds, N) labels and weights that some consecutive folds train on, with any class weights."""
    observations, factors = study.dataset.observations, study.dataset.classes.factors
    without_x = Dense(np.empty((len(observations), 0)))  # `Rows` works out the weights, and needs no columns for that
    rows = Rows(without_x, observations.y, observations.weight, None, Placement(np.dtype(float)))
    rows = rows if factors is None else rows.with_variant(Variant.of(factors=factors))
    splits = replace(folds.training, balanced=study.shared_data.splits.balanced)
    labels, weights = as_rows(splits.of(indices, rows, likelihood_for(study.shared_data.n_classes))).labels()
    return for_each_member(labels, len(indices))[:, 0], for_each_member(weights, len(indices))[:, 0]
