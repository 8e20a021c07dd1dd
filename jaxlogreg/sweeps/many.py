"""One setting on many variants of the rows: `bootstrap` and `fit_many`."""

import functools
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, TypeVar, Unpack

import numpy as np

from jaxlogreg.checkpoints import earlier
from jaxlogreg.checkpoints.identity import Fields
from jaxlogreg.checkpoints.store import SweepCheckpoint
from jaxlogreg.data.block import Data
from jaxlogreg.data.hosts import check_mesh
from jaxlogreg.data.observations import Observations
from jaxlogreg.fitting.prepare import Arrangement, Inputs, prepare
from jaxlogreg.inference.posterior import check_level
from jaxlogreg.inputs.arrival import check_indexes
from jaxlogreg.inputs.dataset import few_clusters
from jaxlogreg.inputs.request import Request, takes_a_request
from jaxlogreg.inputs.scalars import check_count
from jaxlogreg.inputs.strengths import read_penalty
from jaxlogreg.inputs.validation import curve_scores, parts_of, read_validation, with_curves, with_records
from jaxlogreg.interface.types import ArrayLike, BootstrapKeywords, Features, Keywords, Targets
from jaxlogreg.interface.warning import warn
from jaxlogreg.objective.params import Params, from_theta
from jaxlogreg.solvers.status import UNUSABLE, Status
from jaxlogreg.sweeps.checkpointing import open_checkpoint, record_of_splits
from jaxlogreg.sweeps.settings import Setting, curves_of_settings
from jaxlogreg.sweeps.shared_data import SharedData, is_too_large_to_copy, read_rows
from jaxlogreg.sweeps.solving import fit_settings, warn_of_failures
from jaxlogreg.sweeps.splitting.splits import Splits, resamples, resamples_of_clusters
from jaxlogreg.sweeps.splitting.targets import as_proportions, placeholder_labels, read_targets, target_variant


@dataclass(frozen=True, eq=False)
class Fits:
    """Many fits. Each array has one entry for each along its first axis."""

    coef: np.ndarray
    intercept: np.ndarray
    status: np.ndarray
    steps: np.ndarray
    objective: np.ndarray
    history: np.ndarray | None
    classes: np.ndarray
    feature_names: list[str]
    validation_history: dict[str, np.ndarray] | None = None
    best_step: np.ndarray | None = None
    history_cost: dict[str, np.ndarray] | None = None
    history_steps: np.ndarray | None = None
    records: dict[str, np.ndarray] | None = None

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(coef of shape {self.coef.shape}, "
            f"{int((self.status == Status.CONVERGED).sum()):,} converged)"
        )


F = TypeVar("F", bound=Fits)


class Resamples(Fits):
    """What `bootstrap` returns."""

    def interval(self, level: float = 0.95) -> tuple[Params, Params]:
        """Return the (low, high) ends of percentile intervals. A separated resample counts, as an extreme value."""
        check_level(level)
        usable = ~np.isin(self.status, UNUSABLE)
        if not usable.any():
            raise ValueError("every resample diverged or was invalid, so there is no interval")
        coef, intercept = (
            np.quantile(draws[usable], [(1 - level) / 2, (1 + level) / 2], axis=0)
            for draws in (self.coef, self.intercept)
        )
        return Params(coef[0], intercept[0]), Params(coef[1], intercept[1])


@takes_a_request
def bootstrap(
    X: Features, y: Targets | None, n_resamples: int = 1000, seed: int = 0, **keywords: Unpack[BootstrapKeywords]
) -> Resamples:
    """Refit on `n_resamples` resamples of the rows, each held as counts. The keywords are as for `sweep`.

    Whole-number weights are counts, and the rows that they stand for are resampled. Others stay with their rows.
    With `clusters`, whole clusters are resampled. The default `tol` is 1e-10, far inside the error of resampling.
    """
    check_count("n_resamples", n_resamples, least=1)
    request = Request.of("bootstrap", keywords, seed=seed)
    request = replace(request, tol=1e-10) if request.tol is None and not request.first_order else request
    inputs = _read_rows(X, y, request)
    dataset = inputs.dataset
    draw = functools.partial(resamples, dataset.observations, request.seed)
    if dataset.clusters is not None:
        draw = functools.partial(resamples_of_clusters, dataset.observations, dataset.clusters, request.seed)
        for note in few_clusters(dataset.clusters, dataset.observations.weight):
            warn(note)
    return _fit_to_each_split(Resamples, request, inputs, Splits("resamples", n_resamples, draw, row_bytes=16))


@takes_a_request
def fit_many(X: Features, Y: ArrayLike, **keywords: Unpack[Keywords]) -> Fits:
    """Make a binary fit for each column of Y, (N, T), which holds 0, 1 or proportions. Keywords are as for `sweep`."""
    request = Request.of("fit_many", keywords)
    check_indexes(X=X, Y=Y)
    if request.trials is not None:
        Y, request = as_proportions(Y, request)
    targets = read_targets(Y, request.missing)
    n_rows = np.shape(X)[0]
    if n_rows != len(targets):
        raise ValueError(f"X has {n_rows} rows, but Y has shape {targets.shape}: it needs a column for each target")
    inputs = _read_rows(X, placeholder_labels(targets), request)
    dataset = inputs.dataset
    targets = targets if dataset.kept is None else targets[dataset.kept]

    held_targets = None
    if request.validation is not None:
        held_X, held_Y, *rest = parts_of(request.validation)
        check_indexes(X=held_X, Y=held_Y)
        held_targets = read_targets(held_Y, request.missing)
        if held_targets.shape[1] != targets.shape[1]:
            raise ValueError(f"Y has {targets.shape[1]} columns, and in validation {held_targets.shape[1]}")
        request = replace(request, validation=(held_X, placeholder_labels(held_targets), *rest))
    row_bytes = 16 if targets.dtype.kind == "f" else 1
    splits = Splits(
        "targets", targets.shape[1], functools.partial(target_variant, targets, dataset.observations), row_bytes
    )
    return _fit_to_each_split(Fits, request, inputs, splits, targets, held_targets)


def _read_rows(X: Any, y: Any, request: Request) -> Inputs:
    check_mesh(request.mesh)
    if request.mesh is not None and request.mesh.is_multi_process:
        raise ValueError(
            "resamples and targets are spread over the devices of one process, and this mesh spans several"
        )
    return read_rows(X, y, request)


def _fit_to_each_split(
    kind: type[F],
    request: Request,
    inputs: Inputs,
    splits: Splits,
    targets: np.ndarray | None = None,
    held_targets: np.ndarray | None = None,
) -> F:
    """Return the fits of one setting to each resample, or to each of the `targets`, as a `kind` of `Fits`."""
    dataset = inputs.dataset
    request = with_curves(request).for_rows(inputs.n_rows)
    validation, kept = read_validation(request, dataset)
    if held_targets is not None and kept is not None:
        held_targets = held_targets[kept]
    spec = dataset.spec(request, splits.count)
    request = with_records(request, spec, dataset.encoding.n_features)
    setting = Setting(read_penalty(request, dataset.encoding), request)
    arrangement = Arrangement(
        is_too_large_to_copy(dataset, spec, request.mesh), with_class_weights=False, padded=not request.first_order
    )

    def in_earlier_formats() -> Fields:
        return {"targets": earlier.checksum((targets, held_targets)), "clusters": earlier.checksum(dataset.clusters)}

    with spec.placement.arithmetic(), ExitStack() as stack:
        inputs = replace(inputs, validation=validation)
        data, held, checkpoint = prepare(stack, inputs, request, spec, arrangement, SweepCheckpoint, in_earlier_formats)
        shared_data = replace(SharedData.of(request, dataset, data, splits), checkpoint=checkpoint)
        if held and validation:
            held_rows = functools.partial(_held_out_rows, held, validation, held_targets)
            shared_data = replace(shared_data, curve_scores=curve_scores(request, dataset), held_rows=held_rows)
        if checkpoint:
            of_splits = record_of_splits(shared_data, held_targets, checkpoint)
            (setting,) = open_checkpoint(checkpoint, shared_data, [setting], [of_splits])
        results = fit_settings(shared_data, [setting])
    warn_of_failures(results, [setting])
    curves = curves_of_settings([setting], results.history, shared_data.score_names).at(0)
    results = results.at(0)
    return kind(
        *from_theta(results.theta),
        results.status,
        results.steps,
        results.objective.astype(float),
        classes=dataset.classes.labels,
        feature_names=dataset.encoding.feature_names,
        best_step=results.best_step if request.patience else None,
        **curves._asdict(),
    )


def _held_out_rows(held: Data, given: Observations, targets: np.ndarray | None, splits: np.ndarray) -> Data:
    """Return the validation rows of some consecutive splits. Each target has labels of its own."""
    return held if targets is None else held.with_variant(target_variant(targets, given, splits))
