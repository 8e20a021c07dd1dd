"""One setting on many variants of the rows: `bootstrap` and `fit_many`."""

import functools
from contextlib import ExitStack
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, TypeVar, Unpack

import numpy as np

from jaxlogreg.checkpoints import earlier
from jaxlogreg.checkpoints.identity import Fields
from jaxlogreg.checkpoints.store import SweepCheckpoint
from jaxlogreg.data.block import Data
from jaxlogreg.data.observations import Observations
from jaxlogreg.fitting.prepare import Arrangement, Inputs, prepare
from jaxlogreg.inference.posterior import check_level
from jaxlogreg.inputs.arrival import check_indexes
from jaxlogreg.inputs.dataset import Dataset, few_clusters
from jaxlogreg.inputs.encoding import Encoding
from jaxlogreg.inputs.request import Request, takes_a_request
from jaxlogreg.inputs.scalars import check_count
from jaxlogreg.inputs.strengths import read_penalty
from jaxlogreg.inputs.validation import curve_scores, parts_of, read_validation, with_curves, with_records
from jaxlogreg.interface.types import ArrayLike, BootstrapKeywords, Features, Keywords, Targets
from jaxlogreg.interface.warning import warn
from jaxlogreg.model.model import Model
from jaxlogreg.model.predictor import Statistics
from jaxlogreg.objective.params import Params, from_theta, shift_origin
from jaxlogreg.runtime import costs
from jaxlogreg.runtime.chunks import in_chunks
from jaxlogreg.runtime.processes import processes_of
from jaxlogreg.scores.held_out import Scores
from jaxlogreg.scores.registry import read_scores, takes_unseen, usual_scores
from jaxlogreg.solvers.results import Results
from jaxlogreg.solvers.status import UNUSABLE, Status
from jaxlogreg.sweeps.checkpointing import open_checkpoint, record_of_splits
from jaxlogreg.sweeps.exact.components import find_components
from jaxlogreg.sweeps.member_models import model_of_member, shared_statistics, status_names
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
    scores: dict[str, np.ndarray] | None = None  # of each fit on the rows of `validation`, if there are any
    _encoding: Encoding | None = None
    _statistics: tuple[Statistics, ...] = ()

    def model(self, index: int) -> Model:
        """Return one of the fits as a `Model`."""
        if not (isinstance(index, Integral) and -len(self.status) <= index < len(self.status)):
            raise ValueError(f"index must be from 0 to {len(self.status) - 1}, but is {index!r}")
        return model_of_member(self, index, self._statistics[index])

    def table(self) -> dict[str, np.ndarray]:
        """Return a dict of columns with a row for each fit, from which pandas or Polars can make a data frame."""
        columns = {"fit": np.arange(len(self.status)), "status": status_names(self.status), "steps": self.steps}
        columns |= {} if self.best_step is None else {"best_step": self.best_step}
        return columns | {"objective": self.objective} | (self.scores or {})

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
            raise ValueError(
                "every resample diverged or was invalid, so there is no interval: see status for the cause"
            )
        coef, intercept = (
            np.quantile(draws[usable], [(1 - level) / 2, (1 + level) / 2], axis=0)
            for draws in (self.coef, self.intercept)
        )
        return Params(coef[0], intercept[0]), Params(coef[1], intercept[1])


@takes_a_request
def bootstrap(
    X: Features, y: Targets | None, n_resamples: int = 1000, seed: int = 0, **keywords: Unpack[BootstrapKeywords]
) -> Resamples:
    """Refit on `n_resamples` resamples of the rows, each of which is held as a count for each row.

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
    """Make a binary fit for each column of Y, (N, T), which holds 0, 1 or proportions."""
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
    if processes_of(request.mesh).are_many:
        raise ValueError(
            "resamples and targets are spread over the devices of one process, and this mesh spans several: "
            "make a mesh of jax.local_devices()"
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
    scoring = _scores_to_report(request, dataset, validation)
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
        shared_data = SharedData.of(request, dataset, data, splits)
        components = find_components(shared_data, [setting], n_targets=splits.count if targets is not None else 1)
        shared_data = replace(shared_data, checkpoint=checkpoint, components=components)
        if held and validation:
            held_rows = functools.partial(_held_out_rows, held, validation, held_targets)
            shared_data = replace(shared_data, curve_scores=curve_scores(request, dataset), held_rows=held_rows)
        if checkpoint:
            of_splits = record_of_splits(shared_data, held_targets, checkpoint)
            (setting,) = open_checkpoint(checkpoint, shared_data, [setting], [of_splits])
        results = fit_settings(shared_data, [setting])
        scores = _held_out_scores(shared_data, results.at(0), scoring) if held else None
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
        scores=scores,
        _encoding=dataset.encoding,
        _statistics=_statistics(shared_data, dataset, results, targets),
    )


def _scores_to_report(request: Request, dataset: Dataset, validation: Observations | None) -> Scores:
    """Return the usual scores and those asked for, but none that a held-out class which the fits lack would spoil."""
    n_classes = len(dataset.classes.labels)
    scores = read_scores(usual_scores(n_classes), request.scores, n_classes)
    has_unseen = validation is not None and bool((validation.y < 0).any())
    return Scores(tuple(score for score in scores if not has_unseen or takes_unseen(score, n_classes)))


def _held_out_scores(shared_data: SharedData, results: Results, scores: Scores) -> dict[str, np.ndarray]:
    """Return each fit's scores on the validation rows. They are NaN for a fit that has no meaningful parameters."""
    by_chunk = []
    for splits in in_chunks(range(shared_data.splits.count), min(shared_data.most_splits, costs.FITS_SCORED_AT_ONCE)):
        held_out = shared_data.held_out(splits, shared_data.split_rows(shared_data.data, splits))
        assert held_out is not None
        centre = held_out.rows.typical_row() * held_out.rows.intercept
        thetas = shift_origin(np.nan_to_num(results.theta[splits]), centre)
        by_chunk.append(scores.on(held_out.rows.minus(centre), thetas)[:, 0])
    is_meaningless = results.blown_up | (results.status == Status.INVALID_INPUT)
    return dict(zip(scores.names, np.where(is_meaningless, np.nan, np.concatenate(by_chunk).T), strict=True))


def _statistics(
    shared_data: SharedData, dataset: Dataset, results: Results, targets: np.ndarray | None
) -> tuple[Statistics, ...]:
    """Return the statistics of each fit's `Model`. A target counts only the rows in which it has a label."""
    weights, count = dataset.observations.weights(), shared_data.splits.count
    n_rows, totals = np.full(count, dataset.n_rows), np.full(count, weights.sum())
    if targets is not None and shared_data.request.missing == "drop":
        has_a_label = ~np.isnan(targets)
        n_rows, totals = np.count_nonzero(has_a_label[weights > 0], axis=0), weights @ has_a_label
    shared, kind = shared_statistics(shared_data, dataset), shared_data.splits.kind.removesuffix("s")
    by_fit = enumerate(zip(n_rows.tolist(), totals.tolist(), results.weight.tolist(), strict=True))
    return tuple(
        replace(shared, estimate=f"{kind} {index}", rows=rows, weight=weight, objective_weight=objective_weight)
        for index, (rows, weight, objective_weight) in by_fit
    )


def _held_out_rows(held: Data, given: Observations, targets: np.ndarray | None, splits: np.ndarray) -> Data:
    """Return the validation rows of some consecutive splits. Each target has labels of its own."""
    return held if targets is None else held.with_variant(target_variant(targets, given, splits))
