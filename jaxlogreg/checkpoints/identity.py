"""What a checkpoint knows a call by: one record of named fields for the data, and one for each setting.

A run is one setting on one split of the rows. A refusal names the fields that differ, so they are named for users.
"""

import collections
import importlib.metadata
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse

from jaxlogreg.checkpoints.digests import digest, digest_of_arrays, outline_of, wiring_of
from jaxlogreg.data.observations import Observations, row_shards
from jaxlogreg.inputs.dataset import Dataset
from jaxlogreg.inputs.request import Request
from jaxlogreg.inputs.source import Source
from jaxlogreg.matrix.host import Codes, HostMatrix, slices
from jaxlogreg.objective.likelihoods import count_outputs
from jaxlogreg.objective.params import Params
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.runtime.processes import Processes
from jaxlogreg.scores.held_out import HeldOut
from jaxlogreg.training.records import Records
from jaxlogreg.training.row_loss import RowLoss
from jaxlogreg.training.rules.family import built
from jaxlogreg.training.rules.gradient_descent import GradientDescent
from jaxlogreg.training.rules.lifted import Lifted
from jaxlogreg.training.training_set import TrainingSet

Fields = dict[str, Any]  # of JSON's values

KIND = "kind of solver"
RECORD = "record"
_WIRING = "wiring"  # the one field that is compared only under the same versions of JAX and optax
_OF_EVERY_FIT = ("reduction", "label_smoothing", "fit_intercept", "standardize", "history", "goal")
_OF_EXACT_FITS = ("solver", "firth")
_OF_TRAINING_RUNS = ("batch_size", "seed", "patience", "average", "lazy")


class DataIdentity(NamedTuple):
    record: Fields
    earlier: Callable[[], Fields]  # returns what an earlier format would have stored: see `earlier.py`


def record_of_rows(dataset: Dataset, validation: Observations | None, request: Request, processes: Processes) -> Fields:
    """Return the record of the rows in memory of all the processes. Their order counts, as it does for a shuffle."""
    record = _of_observations("data", dataset.observations) | _beside_the_rows(dataset, validation, request)
    everyone = processes.gather(record)
    return {name: [own[name] for own in everyone] for name in record}


def record_of_stream(source: Source, dataset: Dataset, validation: Observations | None, request: Request) -> Fields:
    """Return the record of a stream, in whatever order its rows come."""
    classes = list(map(str, dataset.classes.labels))
    return {"data": source.fingerprint, "event": classes} | _beside_the_rows(dataset, validation, request)


def record_of_fit(request: Request, penalty: Penalty, init: Params | None) -> Fields:
    """Return what decides the course of any fit, but for its rows, its solver and its scores."""
    nonsmooth = penalty.nonsmooth
    # A run that has neither keyword has the record, and so the key, that it had before there were any.
    recorded = {RECORD: _of_records(request.record)} if request.record else {}
    recorded |= {} if request.record_objective else {"record_objective": False}
    return (
        _keywords(request, _OF_EVERY_FIT)
        | recorded
        | {
            "penalty (l2)": _of_numbers(penalty.l2),
            "penalty (l1, bounds or groups)": nonsmooth and [nonsmooth.name, _of_numbers(nonsmooth)],
            "init": _of_numbers(init),
            "precision": str(request.precision),
        }
    )


def record_of_scores(held_out: HeldOut | None, n_classes: int) -> Fields:
    """Return the names of the curves' scores. A user's function is also known by its value for some coefficients."""
    if held_out is None or not held_out.scores.any_users:
        return {"scores": held_out and list(held_out.scores.names)}
    scores, rows = held_out.scores, held_out.rows
    outputs, width = count_outputs(n_classes), rows.shape[1] + 1
    theta = np.random.default_rng(0).normal(size=(1, outputs, width)) / np.sqrt(width)
    values = zip(scores.each, scores.on(rows, theta)[0, 0], strict=True)
    return {"scores": [[score.name, f"{value:.4g}" if score.users else None] for score, value in values]}


def record_of_exact_solver(request: Request) -> Fields:
    return {KIND: "exact"} | _keywords(request, _OF_EXACT_FITS)


def record_of_training(request: Request, training: TrainingSet) -> Fields:
    """Return what decides the steps of a training run. Its length and its `tol` only decide where it stops."""
    solver = request.solver
    functions = {"solver": _functions_of_solver(solver, training), "loss": _functions_of_loss(request, training)}
    numbers = []
    if isinstance(solver, GradientDescent):
        numbers = [None if callable(solver.learning_rate) else solver.learning_rate, solver.weight_decay]
    return _keywords(request, _OF_TRAINING_RUNS) | {
        KIND: "training",
        "solver": [_plain(numbers), outline_of(functions["solver"])],
        "loss": outline_of(functions["loss"][:1]) if callable(request.loss) else request.loss,
        "mesh": training.n_shards or None,
        "shuffle of the stream": training.buckets and training.buckets.count,
        _WIRING: {
            "versions": training.traces.once(versions, "versions", versions),
            **{name: wiring_of(own) for name, own in functions.items()},
        },
    }


def versions() -> list[str]:
    return [importlib.metadata.version(name) for name in ("jax", "optax")]


def by_key(records: Sequence[Fields], lengths: Sequence[int] = (0,)) -> dict[str, Fields]:
    """Return the settings' records, in order, under keys that do not depend on the rest of the grid.

    Settings that differ only in their `lengths` have the same record, and are numbered from the longest. So in a grid
    with more lengths, each stored run goes to a setting that is at least as long.
    """
    keys, repeats = dict[int, str](), collections.Counter[str]()
    for index in np.argsort(np.negative(lengths), kind="stable").tolist():
        name = digest({field: value for field, value in records[index].items() if field != _WIRING})
        keys[index] = f"{name}:{repeats[name]}"
        repeats[name] += 1
    return {keys[index]: record for index, record in enumerate(records)}


def run_key(setting_key: str, split: int) -> str:
    return f"{setting_key}/{split}"


def setting_key_of(run: str) -> str:
    return run.partition("/")[0]


def differences(stored: Fields, current: Fields) -> list[str]:
    """Return the names of the fields that differ. A field that one record lacks is among them."""
    names = [name for name in current | stored if name != _WIRING]
    differing = [name for name in names if (name in stored, stored.get(name)) != (name in current, current.get(name))]
    before, now = stored.get(_WIRING), current.get(_WIRING)
    if before and now and before["versions"] == now["versions"]:
        differing += [name for name in now if before[name] != now[name] and name not in differing]
    return differing


def _of_observations(name: str, rows: Observations | None) -> Fields:
    return {
        f"{name} (X)": rows and _of_matrix(rows.X),
        f"{name} (y or event)": rows and digest_of_arrays(rows.y),
        f"{name} (sample_weight)": rows and digest_of_arrays(rows.weight),
        f"{name} (offset)": rows and digest_of_arrays(rows.offset),
    }


def _beside_the_rows(dataset: Dataset, validation: Observations | None, request: Request) -> Fields:
    factors = dataset.classes.factors
    return _of_observations("validation", validation) | {
        "class_weight": factors is not None and [isinstance(request.class_weight, str), factors.round(12).tolist()],
        "score_class_weights": factors is not None and bool(request.score_class_weights),
    }


def _of_matrix(X: HostMatrix) -> str:
    """It is read in slices, since it may be mapped from a file, or be on a device."""
    digests = []
    for shard in [shard.data for shard in row_shards(X)] or [X]:
        for _, part in slices(shard):
            if scipy.sparse.issparse(part):
                part = (part.data, part.indices.astype(np.int32), part.indptr.astype(np.int64))
            digests.append(digest_of_arrays((part.numbers, part.codes) if isinstance(part, Codes) else part))
    return digest([X.shape, digests])


def _of_records(records: Records) -> Any:
    """Each function is known by its name, its shape, and a weighted sum of its values for some fixed coefficients."""
    random, width = np.random.default_rng(0), records.theta_shape[1]
    values = records.at(random.normal(size=(1, *records.theta_shape)) / np.sqrt(width), usual_count=1)[0]
    weighted = np.nan_to_num(values, posinf=0, neginf=0) * random.uniform(1, 2, len(values))
    parts = np.split(weighted, np.cumsum([math.prod(shape) for shape in records.shapes.values()])[:-1])
    described = zip(records.shapes.items(), parts, strict=True)
    return [[name, list(shape), f"{part.sum():.4g}"] for (name, shape), part in described]


def _of_numbers(tree: Any) -> str | None:
    return digest_of_arrays(jax.tree.map(lambda leaf: np.asarray(leaf, float), tree))


def _functions_of_solver(solver: Any, training: TrainingSet) -> list[Lifted]:
    """The optimiser is traced by itself, so that its record is the same in a grid as it is alone."""
    if isinstance(solver, GradientDescent):
        schedule = solver.learning_rate
        return [Lifted.of(schedule, np.int32(0))] if callable(schedule) else []
    rule: Any = training.traces.rule_of(built(solver), training.layer)
    return [rule.traced_init, rule.traced_update]


def _functions_of_loss(request: Request, training: TrainingSet) -> list[Lifted]:
    """Return a user's loss, and its gradient, which may have a rule of its own."""
    loss = training.loss_of(request)
    if not isinstance(loss, RowLoss):
        return []
    return [loss.of_one_row, training.traces.once(loss, "gradient", loss.gradient_of_one_row)]


def _keywords(request: Request, names: Sequence[str]) -> Fields:
    return {name: _plain(getattr(request, name)) for name in names}


def _plain(value: Any) -> Any:
    """Return a keyword's value in JSON's types, with all numbers as floats, so that True, 1 and 1.0 are the same."""
    value = dict(value) if hasattr(value, "items") else list(value) if isinstance(value, tuple) else value
    return jax.tree.map(lambda leaf: leaf if isinstance(leaf, str) else float(leaf), value)
