"""Taking up checkpoints of formats 1 to 4, which knew a call by checksums, and a run by its place in the grid.

Such a file says nothing but those checksums, so the only way to check it is to compute them again for the present call.
"""

import json
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import scipy.sparse

from jaxlogreg.checkpoints.identity import KIND, Fields, run_key, versions
from jaxlogreg.checkpoints.store import Checkpoint, Saved, StoredFile, SweepCheckpoint
from jaxlogreg.data.hosts import Gather
from jaxlogreg.data.observations import Observations, row_shards
from jaxlogreg.inputs.dataset import Dataset
from jaxlogreg.inputs.request import Request
from jaxlogreg.inputs.source import Source
from jaxlogreg.interface.warning import warn
from jaxlogreg.matrix.host import Codes, slices
from jaxlogreg.training.member import Member
from jaxlogreg.training.rules.gradient_descent import GradientDescent
from jaxlogreg.training.rules.lifted import Lifted, fingerprint

_TRACED = ("solver", "loss function")
_OF_RUNS = ("batch_size", "seed", "reduction", "label_smoothing", "history", "patience", "goal", "average", "lazy")
_OF_EXACT_FITS = ("solver", "max_steps", "seed", "reduction", "label_smoothing", "firth", "history", "goal")


def of_rows(dataset: Dataset, validation: Observations | None, request: Request, gather: Gather, **more: Any) -> Fields:
    """Return the identity of rows in memory, and of any `more` arrays by which they are split."""
    weighted = {} if dataset.classes.factors is None else {"score_class_weights": bool(request.score_class_weights)}
    splitting = {name: checksum(arrays) for name, arrays in more.items()}
    return {"data": gather(_checksum_of_rows(dataset.weighted(), validation))} | weighted | splitting


def of_stream(source: Source, dataset: Dataset, validation: Observations | None, request: Request) -> Fields:
    rows = {"data": source.fingerprint, "rows": source.n_rows}
    held = _checksum_of_rows(validation and dataset.to_score(validation, request))
    return rows | {"validation": held, "class_weight": checksum(dataset.classes.factors)}


def checksum(tree: Any, so_far: int = 0) -> int:
    for leaf in jax.tree.leaves(tree):
        so_far = zlib.crc32(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data, so_far)
    return so_far


def restore_fit(checkpoint: Checkpoint, file: StoredFile, run: str, member: Member | None) -> None:
    """Take up the file of a training run, or with no `member`, that of an exact fit to a stream."""
    stored, current = file.fields["identity"], checkpoint.data.earlier()
    if member is None:
        current = {name: current[name] for name in ("data", "rows")} | {KIND: "exact"}
    else:
        current |= _of_runs([member], colour=False)
        for name in _TRACED:  # one run's numbers were kept apart from its printed code
            if isinstance(stored.get(name), list) and isinstance(current[name], list):
                current[name][1] = stored[name][1]
    _check(checkpoint, [file], [current])
    for arrays, fields in file.states.values():
        checkpoint.add_stored(Saved([run], arrays, fields), finished=False)


def of_sweep(requests: Sequence[Request], members: Sequence[Member], shared: Fields, colour: bool) -> Fields:
    """Return the identity of a batch's settings. `members` are its training runs on the first split."""
    exact = [request for request in requests if not request.first_order]
    of_exact = _keywords(exact, _OF_EXACT_FITS) if exact else {}
    of_runs = _of_runs(members, colour) if members else {}
    kinds = {"number of settings": [request.first_order for request in requests]}
    by_kind = {name: [of_exact.get(name), of_runs.get(name)] for name in of_exact | of_runs}
    return kinds | shared | _keywords(requests, ["tol"]) | by_kind


def restore_sweep(
    checkpoint: SweepCheckpoint,
    files: list[StoredFile],
    identity: Callable[[bool], Fields],
    setting_keys: Sequence[str],
    n_splits: int,
    are_folds: bool,
) -> None:
    """Take up a folder's files, and write them again in the present format."""
    data = checkpoint.data.earlier()
    identities = [data | identity(colour) for colour in (False, True)]  # JAX colours what it prints on a terminal
    _check(checkpoint, files, identities)
    for file in sorted(files, key=lambda file: not file.fields["finished"]):
        for place, (arrays, fields) in file.states.items():
            finished, places = file.fields["finished"], fields.pop("keys", None)
            if places and are_folds:  # they began at a fit to their held-out rows too, and so are only a start
                arrays, fields, finished = {"theta": arrays["theta"]}, {"progress": [False]}, False
            runs = [run_key(setting_keys[each // n_splits], each % n_splits) for each in places or [int(place)]]
            checkpoint.add_stored(state := Saved(runs, arrays, fields), finished)
            checkpoint.put(state, finished)
    checkpoint.write()
    if jax.process_index():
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


def _of_runs(members: Sequence[Member], colour: bool) -> Fields:
    training, requests = members[0].training, list[Any](member.options for member in members)

    def of_run(request: Request, member: Member) -> Fields:
        solver, recipe, own_loss = request.solver, member.recipe, callable(request.loss)
        from_the_rows = isinstance(solver, GradientDescent) and solver.learning_rate is None
        return {
            "loss": "a function" if own_loss else request.loss,
            "loss function": _of_code(recipe.loss, colour) if own_loss else None,
            "solver": float(solver.weight_decay) if from_the_rows else _of_code(recipe.rule, colour),
            "penalty": checksum(recipe.on_the_sum(training.data.shape[1])),
            "init": checksum(request.init and (request.init.coef, request.init.intercept)),
        }

    shared = {
        KIND: "training",
        "scores": training.held_out.scores.names if training.held_out else [],
        "fit_intercept": training.data.intercept,
        "mesh": getattr(getattr(training.data, "mesh", None), "size", None),
    }
    return shared | _keywords(requests, _OF_RUNS) | _over_settings(list(map(of_run, requests, members)))


class _Printed(str):
    """Text that stands in a tree's structure without quotation marks."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def _of_code(tree: Any, colour: bool) -> list[int]:
    """Return checksums of the numbers and of the printed code in a tree that holds `Lifted` functions."""

    def printed(part: Any) -> Any:
        if not isinstance(part, Lifted):
            return part
        program = part.program
        constants = list(map(fingerprint, program.constants))
        text: Any = _Printed(f"{program.shapes} {program.jaxpr.pretty_print(use_color=colour)} {constants}")
        return replace(part, program=text)

    structure = jax.tree.structure(jax.tree.map(printed, tree, is_leaf=lambda part: isinstance(part, Lifted)))
    return [checksum(tree), zlib.crc32(re.sub(r"0x[0-9a-f]+", "", str(structure)).encode())]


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
