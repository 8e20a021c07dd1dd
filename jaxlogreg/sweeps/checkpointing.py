"""What a sweep's checkpoint knows its settings by."""

import functools
from collections.abc import Sequence

import numpy as np

from jaxlogreg.checkpoints import earlier, earlier_rules
from jaxlogreg.checkpoints.digests import digest, digest_of_arrays
from jaxlogreg.checkpoints.identity import (
    Fields,
    by_key,
    record_of_exact_solver,
    record_of_fit,
    record_of_scores,
    record_of_training,
)
from jaxlogreg.checkpoints.store import SweepCheckpoint
from jaxlogreg.inputs.solver import run_arguments_of
from jaxlogreg.objective.likelihoods import likelihood_for
from jaxlogreg.sweeps.grid_settings import split_points
from jaxlogreg.sweeps.settings import Setting
from jaxlogreg.sweeps.shared_data import SharedData
from jaxlogreg.sweeps.training_runs import runs_of


def open_checkpoint(
    checkpoint: SweepCheckpoint, shared_data: SharedData, settings: Sequence[Setting], splits: Sequence[Fields]
) -> list[Setting]:
    """Return the settings with their keys, or refuse the checkpoint before any work.

    `splits` has each setting's `record_of_splits`.
    """
    with shared_data.rows.placement.arithmetic():
        training, _ = runs_of(shared_data, [], [0])
        of_the_path = functools.cache(lambda: _record_of_the_path(shared_data, settings))
        records = []
        for setting, of_splits in zip(settings, splits, strict=True):
            request = setting.options
            if request.first_order:
                of_solver = record_of_training(request, training)
            else:
                of_solver = record_of_exact_solver(request) | {
                    "max_steps": request.max_steps and int(request.max_steps)
                }
                of_solver |= of_the_path() if setting.depends_on_its_start else {}
            # A run that has met its tolerance keeps no optimiser's state, and so could not go on to another.
            of_stopping = {"tol": None if request.tol is None else float(request.tol), "select": shared_data.evidence}
            records.append(
                record_of_fit(request, setting.penalty, shared_data.init) | of_solver | of_stopping | of_splits
            )
        keyed = by_key(records, [setting.options.most_steps for setting in settings])
        if files := checkpoint.open_for(keyed):
            identities = _in_earlier_formats(shared_data, settings)
            n_splits, are_folds = shared_data.splits.count, shared_data.splits.are_folds
            earlier.restore_sweep(checkpoint, files, identities, list(keyed), n_splits, are_folds)
    return [setting._replace(key=key) for setting, key in zip(settings, keyed, strict=True)]


def record_of_splits(shared_data: SharedData, held_out: object, checkpoint: SweepCheckpoint) -> Fields:
    """Return the fields of a sweep's splits: each one's training rows and `held_out` arrays, and their scores."""
    splits, likelihood = shared_data.splits, likelihood_for(shared_data.n_classes)
    with shared_data.rows.placement.arithmetic():
        first_split = splits.of(np.array([0]), shared_data.data, likelihood)
        scores = record_of_scores(shared_data.held_out([0], first_split), shared_data.n_classes)
    each = [digest_of_arrays(splits.make(np.array([index]))) for index in range(splits.count)] if splits.make else []
    return {splits.kind: checkpoint.processes.gather(digest([each, digest_of_arrays(held_out)]))} | scores


def _record_of_the_path(shared_data: SharedData, settings: Sequence[Setting]) -> Fields:
    """Return what decides where each exact member starts: the other strengths, and how many are solved at once."""
    penalties = sorted(str(digest_of_arrays(each.penalty)) for each in settings if not each.options.first_order)
    most_at_once = str(shared_data.request.max_members)
    return {"grid": digest(penalties), "max_members": most_at_once, "mesh": len(shared_data.devices)}


def _in_earlier_formats(shared_data: SharedData, settings: Sequence[Setting]) -> list[Fields]:
    """Return the identities that an earlier format may have stored for these settings."""
    shared = {
        "number of splits": shared_data.splits.count,
        "penalties": earlier.checksum([setting.penalty for setting in settings]),
        "scores": shared_data.score_names,
        "select": shared_data.evidence,
        "fit_intercept": shared_data.rows.intercept,
        "standardize": bool(shared_data.request.standardize),
        "init": earlier.checksum(shared_data.init),
    }
    trained = [setting for setting in settings if setting.options.first_order]
    training, runs = runs_of(shared_data, trained, [0])
    points = split_points([setting.point or {} for setting in trained], shared_data.request)
    rules = [
        earlier_rules.of_run(training, run, None if run_arguments_of(point.solver) else point.solver, point.arguments)
        for run, point in zip(runs, points, strict=True)
    ]
    return earlier.of_sweep([setting.options for setting in settings], training, runs, rules, shared)
