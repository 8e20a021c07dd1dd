"""What a batch's checkpoint knows its settings by."""

import functools
from collections.abc import Sequence

import numpy as np

from jaxlogreg.checkpoints import earlier
from jaxlogreg.checkpoints.digests import digest, digest_of_arrays
from jaxlogreg.checkpoints.identity import (
    Fields,
    by_key,
    record_of_exact_solver,
    record_of_fit,
    record_of_scores,
    record_of_training,
)
from jaxlogreg.checkpoints.store import BatchCheckpoint
from jaxlogreg.sweeps.batch import Batch
from jaxlogreg.sweeps.runs import members_of, training_set_of
from jaxlogreg.sweeps.settings import Setting


def open_checkpoint(
    checkpoint: BatchCheckpoint, batch: Batch, settings: Sequence[Setting], splits: Sequence[Fields]
) -> list[Setting]:
    """Return the settings with their keys, or refuse the checkpoint before any work.

    `splits` has each setting's `record_of_splits`.
    """
    with batch.rows.placement.arithmetic():
        training = training_set_of(batch, [0])[0]
        records, path = [], _record_of_the_path(batch, settings)
        for setting, own_splits in zip(settings, splits, strict=True):
            request = setting.options
            if request.first_order:
                solver = record_of_training(request, training)
            else:
                solver = record_of_exact_solver(request) | {"max_steps": request.max_steps and int(request.max_steps)}
                solver |= path if setting.depends_on_its_start else {}
            # A run that has met its tolerance keeps no optimiser's state, and so could not go on to another.
            own = {"tol": None if request.tol is None else float(request.tol), "select": batch.evidence}
            records.append(record_of_fit(request, setting.penalty, batch.init) | solver | own | own_splits)
        keyed = by_key(records, [setting.options.most_steps for setting in settings])
        if files := checkpoint.open_for(keyed):
            identity = functools.partial(_in_earlier_formats, batch, settings)
            earlier.take_up_batch(checkpoint, files, identity, list(keyed), batch.splits.count, batch.splits.are_folds)
    return [setting._replace(key=key) for setting, key in zip(settings, keyed, strict=True)]


def record_of_splits(batch: Batch, held_out: object, checkpoint: BatchCheckpoint) -> Fields:
    """Return the fields of a batch's splits: each one's training rows and `held_out` arrays, and their scores."""
    with batch.rows.placement.arithmetic():
        scores = record_of_scores(training_set_of(batch, [0])[0].held_out, batch.n_classes)
    splits = batch.splits
    each = [digest_of_arrays(splits.make(np.array([index]))) for index in range(splits.count)] if splits.make else []
    return {splits.kind: checkpoint.gather(digest([each, digest_of_arrays(held_out)]))} | scores


def _record_of_the_path(batch: Batch, settings: Sequence[Setting]) -> Fields:
    """Return what decides where each exact member starts: the other strengths, and how many are solved at once."""
    penalties = sorted(str(digest_of_arrays(each.penalty)) for each in settings if not each.options.first_order)
    return {"grid": digest(penalties), "max_members": str(batch.request.max_members), "mesh": len(batch.devices)}


def _in_earlier_formats(batch: Batch, settings: Sequence[Setting], colour: bool) -> Fields:
    trained = [setting for setting in settings if setting.options.first_order]
    shared = {
        "number of splits": batch.splits.count,
        "penalties": earlier.checksum([setting.penalty for setting in settings]),
        "scores": batch.score_names,
        "select": batch.evidence,
        "fit_intercept": batch.rows.intercept,
        "standardize": bool(batch.request.standardize),
        "init": earlier.checksum(batch.init),
    }
    members = members_of(batch, trained, [0]) if trained else []
    return earlier.of_batch([setting.options for setting in settings], members, shared, colour)
