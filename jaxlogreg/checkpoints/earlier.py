"""Restoring checkpoints of formats 1 to 4, which knew a call by checksums, and a run by its position in the grid.

Such a file says nothing but those checksums, so the only way to check it is to compute them again for the present call.
"""

import json
import re
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import scipy.sparse

from jaxlogreg.checkpoints import earlier_rules
from jaxlogreg.checkpoints.identity import KIND, Fields, run_key, versions
from jaxlogreg.checkpoints.store import Checkpoint, Saved, StoredFile, SweepCheckpoint
from jaxlogreg.data.observations import Observations, row_shards
from jaxlogreg.inputs.dataset import Dataset
from jaxlogreg.inputs.request import Request
from jaxlogreg.inputs.source import Source
from jaxlogreg.interface.warning import warn
from jaxlogreg.matrix.host import Codes, slices
from jaxlogreg.runtime.processes import Processes
from jaxlogreg.training.config import StepConfig
from jaxlogreg.training.rules.gradient_descent import GradientDescent
from jaxlogreg.training.training_set import Run, TrainingSet

_TRACED = ("solver", "loss function")
_OF_RUNS = ("batch_size", "seed", "reduction", "label_smoothing", "history", "patience", "goal", "average", "lazy")
_OF_EXACT_FITS = ("solver", "max_steps", "seed", "reduction", "label_smoothing", "firth", "history", "goal")


def of_rows(dataset: Dataset, validation: Observations | None, request: Request, processes: Processes) -> Fields:
    """Return the identity of rows in memory."""
    weighted = {} if dataset.classes.factors is None else {"score_class_weights": bool(request.score_class_weights)}
    return {"data": processes.gather(_checksum_of_rows(dataset.weighted(), validation))} | weighted


def of_stream(source: Source, dataset: Dataset, validation: Observations | None, request: Request) -> Fields:
    rows = {"data": source.fingerprint, "rows": source.n_rows}
    held = _checksum_of_rows(validation and dataset.to_score(validation, request))
    return rows | {"validation": held, "class_weight": checksum(dataset.classes.factors)}


def checksum(tree: Any, so_far: int = 0) -> int:
    for leaf in jax.tree.leaves(tree):
        so_far = zlib.crc32(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data, so_far)
    return so_far


def restore_fit(checkpoint: Checkpoint, file: StoredFile, key: str, trained: tuple[TrainingSet, Run] | None) -> None:
    """Restore the file of a training run, or given None that of an exact fit to a stream."""
    stored, current = file.fields["identity"], checkpoint.data.earlier()
    if trained is None:
        current = {name: current[name] for name in ("data", "rows")} | {KIND: "exact"}
    else:
        training, run = trained
        current |= _of_runs(training, [run], [earlier_rules.of_run(training, run)], colour=False)
        for name in _TRACED:  # one run's numbers were kept apart from its printed code
            if isinstance(stored.get(name), list) and isinstance(current[name], list):
                current[name][1] = stored[name][1]
    _check(checkpoint, [file], [current])
    for arrays, fields in file.states.values():
        checkpoint.add_stored(Saved([key], arrays, fields), finished=False)


def of_sweep(
    requests: Sequence[Request], training: TrainingSet, runs: Sequence[Run], rules: Sequence[Any], shared: Fields
) -> list[Fields]:
    """Return the identity of a sweep's settings twice, since JAX colours the code that it prints on a terminal.

    `runs` are the sweep's training runs on the first split, and `rules` are theirs, from `earlier_rules.of_run`.
    """
    exact = [request for request in requests if not request.first_order]
    of_exact = _keywords(exact, _OF_EXACT_FITS) if exact else {}
    kinds = {"number of settings": [request.first_order for request in requests]}
    identities = []
    for colour in (False, True):
        of_runs = _of_runs(training, runs, rules, colour) if runs else {}
        by_kind = {name: [of_exact.get(name), of_runs.get(name)] for name in of_exact | of_runs}
        identities.append(kinds | shared | _keywords(requests, ["tol"]) | by_kind)
    return identities


def restore_sweep(
    checkpoint: SweepCheckpoint,
    files: list[StoredFile],
    identities: list[Fields],
    setting_keys: Sequence[str],
    n_splits: int,
    are_folds: bool,
) -> None:
    """Restore a folder's files if they have one of the `identities`, and write them again in the present format."""
    data = checkpoint.data.earlier()
    _check(checkpoint, files, [data | identity for identity in identities])
    for file in sorted(files, key=lambda file: not file.fields["finished"]):
        for name, (arrays, fields) in file.states.items():
            finished = file.fields["finished"]
            exact_members = fields.pop("keys", None)  # their positions; a training run is named by its own
            if exact_members and are_folds:  # they began at a fit to their held-out rows too, and so are only a start
                arrays, fields, finished = {"theta": arrays["theta"]}, {"progress": [False]}, False
            positions = exact_members or [int(name)]
            state = Saved(
                [run_key(setting_keys[each // n_splits], each % n_splits) for each in positions], arrays, fields
            )
            checkpoint.add_stored(state, finished)
            checkpoint.put(state, finished)
    checkpoint.write()
    if not checkpoint.processes.is_first:
        return
    for path in checkpoint.path.iterdir():
        if refit := re.fullmatch(r"refit-(\d{1,6})-(\d+)\.safetensors", path.name):
            path.replace(checkpoint.file_of_refit(setting_keys[int(refit[1])], int(refit[2])))
    for file in files:
        if file.path != checkpoint.file_of_running_fits:
            file.path.unlink()


def _check(checkpoint: Checkpoint, files: list[StoredFile], identities: list[Fields]) -> None:
    """Refuse the files unless each has one of the identities.

    Other versions of JAX and optax trace the same optimiser to other checksums, so there it has to be taken on trust.
    """
    identities, trusted = json.loads(json.dumps(identities)), False
    for file in files:
        differing = min((_differences(file, identity) for identity in identities), key=len)
        excused = _TRACED if file.fields["versions"] != versions() else ()
        if refused := [name for name in differing if name not in excused]:
            checkpoint.refuse_for(refused)
        trusted |= bool(differing)
    if trusted:
        warn(
            f"The checkpoint {checkpoint.path} is of an earlier format, and of other versions of JAX or optax, so its "
            "optimiser and its loss could not be checked. If you have changed either, delete it and run again."
        )


def _differences(file: StoredFile, identity: Fields) -> list[str]:
    """Formats before 4, which have no versions, have only some of the fields."""
    stored = file.fields["identity"]
    names = identity | stored if file.fields["versions"] else [name for name in identity if name in stored]
    return [name for name in names if stored.get(name) != identity.get(name)]


def _checksum_of_rows(*of_rows: Observations | None) -> int:
    so_far = 0
    for rows in filter(None, of_rows):
        for X in [shard.data for shard in row_shards(rows.X)] or [rows.X]:
            for _, part in slices(X):
                arrays = (part.data, part.indices, part.indptr) if scipy.sparse.issparse(part) else part
                so_far = checksum((part.numbers, part.codes) if isinstance(part, Codes) else arrays, so_far)
        so_far = checksum((rows.y, rows.weight, rows.offset), so_far)
    return so_far


def _of_runs(training: TrainingSet, runs: Sequence[Run], rules: Sequence[Any], colour: bool) -> Fields:
    """Return the identity of some training runs."""
    requests = list[Any](run.options for run in runs)

    def of_code(tree: Any) -> list[int]:
        return [checksum(tree), earlier_rules.checksum_of_code(tree, colour)]

    def of_run(request: Request, config: StepConfig, rule: Any) -> Fields:
        solver, own_loss = request.solver, callable(request.loss)
        has_the_default_rate = isinstance(solver, GradientDescent) and solver.learning_rate is None
        penalty = config.penalty.for_theta(training.data.shape[1], config.fit_intercept)
        return {
            "loss": "a function" if own_loss else request.loss,
            "loss function": of_code(config.loss) if own_loss else None,
            "solver": float(solver.weight_decay) if has_the_default_rate else of_code(rule),
            "penalty": checksum(penalty.scaled(config.divisor, config.divisor)),
            "init": checksum(request.init and (request.init.coef, request.init.intercept)),
        }

    shared = {
        KIND: "training",
        "scores": training.score_names,
        "fit_intercept": training.data.intercept,
        "mesh": training.n_shards or None,
    }
    of_each = list(map(of_run, requests, [run.config for run in runs], rules))
    return shared | _keywords(requests, _OF_RUNS) | _over_settings(of_each)


def _keywords(requests: Sequence[Request], names: Sequence[str]) -> Fields:
    def plain(value: Any) -> Any:
        value = int(value) if isinstance(value, bool | np.bool_) else value
        return jax.tree.map(lambda leaf: np.asarray(leaf).item(), dict(value) if hasattr(value, "items") else value)

    return _over_settings([{name: plain(getattr(request, name)) for name in names} for request in requests])


def _over_settings(each: list[Fields]) -> Fields:
    """Return the fields of one setting as they are, or those of many as checksums."""
    if len(each) == 1:
        return each[0]
    return {name: zlib.crc32(repr([one[name] for one in each]).encode()) for name in each[0]}
