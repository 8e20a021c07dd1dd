"""What a checkpoint knows a call by. Each part has the name under which a difference in it is refused."""

import re
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import scipy.sparse

from jaxlogreg.data.hosts import Gather
from jaxlogreg.data.observations import Observations, row_shards
from jaxlogreg.inputs.dataset import Dataset
from jaxlogreg.inputs.request import Request
from jaxlogreg.inputs.source import Source
from jaxlogreg.matrix.host import Codes, slices
from jaxlogreg.training.gradient_descent import GradientDescent
from jaxlogreg.training.recipe import Recipe
from jaxlogreg.training.training_set import TrainingSet

_PLAIN = ("batch_size", "seed", "reduction", "label_smoothing", "history", "patience", "goal", "average", "lazy")


def checksum_in_order(*of_rows: Observations | None) -> int:
    """Return a checksum of rows in memory. Their order counts, since a seed's batches depend on it."""
    checksum = 0
    for rows in filter(None, of_rows):
        for X in [shard.data for shard in row_shards(rows.X)] or [rows.X]:
            for _, part in slices(X):
                arrays = (part.data, part.indices, part.indptr) if scipy.sparse.issparse(part) else part
                checksum = digest((part.numbers, part.codes) if isinstance(part, Codes) else arrays, checksum)
        checksum = digest((rows.y, rows.weight, rows.offset), checksum)
    return checksum


def identity_of_rows(
    rows: Observations, validation: Observations | None, request: Request, dataset: Dataset, gather: Gather
) -> dict[str, Any]:
    """Return what identifies the rows in memory of all the processes, which have their class weights."""
    weighted = {} if dataset.classes.factors is None else {"score_class_weights": bool(request.score_class_weights)}
    return {"data": gather(checksum_in_order(rows, validation))} | weighted


def identity_of_stream(
    source: Source, validation: Observations | None, request: Request, dataset: Dataset
) -> dict[str, Any]:
    """Return what identifies a stream, in whatever order its rows come."""
    held = checksum_in_order(validation and dataset.to_score(validation, request))
    weights = digest(dataset.classes.factors)
    return {"data": source.fingerprint, "rows": source.n_rows, "validation": held, "class_weight": weights}


def digest(tree: Any, checksum: int = 0) -> int:
    """Return a checksum of the bytes of some arrays."""
    for leaf in jax.tree.leaves(tree):
        checksum = zlib.crc32(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data, checksum)
    return checksum


def identity_of_requests(requests: Sequence[Request], names: Sequence[str] = _PLAIN) -> dict[str, Any]:
    """Return some keywords of one request as they are, or those of many as checksums."""
    return _over_settings([{name: _plain(getattr(request, name)) for name in names} for request in requests])


def identity_of_runs(requests: Sequence[Request], recipes: Sequence[Recipe], training: TrainingSet) -> dict[str, Any]:
    """Return all that decides the course of some runs, but for their rows. Their length and `tol` do not."""

    def of_run(request: Request, recipe: Recipe) -> dict[str, Any]:
        solver, own_loss = request.solver, callable(request.loss)
        from_the_rows = isinstance(solver, GradientDescent) and solver.learning_rate is None
        return {
            "loss": "a function" if own_loss else request.loss,
            "loss function": _of_code(recipe.loss) if own_loss else None,
            "solver": float(solver.weight_decay) if from_the_rows else _of_code(recipe.rule),
            "penalty": digest(recipe.on_the_sum(training.data.shape[1])),
            "init": digest(request.init and (request.init.coef, request.init.intercept)),
        }

    shared = {
        "kind of solver": "training",
        "scores": training.held_out.scores.names if training.held_out else [],
        "fit_intercept": training.data.intercept,
        "mesh": getattr(getattr(training.data, "mesh", None), "size", None),
    }
    return shared | identity_of_requests(requests) | _over_settings(list(map(of_run, requests, recipes)))


def _of_code(lifted: Any) -> list[int]:
    """Return checksums of the numbers and of the code in a tree that holds `Lifted` functions."""
    code = re.sub(r"0x[0-9a-f]+", "", str(jax.tree.structure(lifted)))
    return [digest(lifted), zlib.crc32(code.encode())]


def _plain(value: Any) -> Any:
    """Return a keyword's value in JSON's types, with True as 1, which means the same."""
    value = int(value) if isinstance(value, bool | np.bool_) else value
    return jax.tree.map(lambda leaf: np.asarray(leaf).item(), dict(value) if hasattr(value, "items") else value)


def _over_settings(each: list[dict[str, Any]]) -> dict[str, Any]:
    if len(each) == 1:
        return each[0]
    return {name: zlib.crc32(repr([one[name] for one in each]).encode()) for name in each[0]}
