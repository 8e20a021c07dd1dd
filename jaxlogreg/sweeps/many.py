"""One setting on many variants of the rows: `bootstrap` and `fit_many`."""

import functools
from dataclasses import dataclass, replace
from typing import TypeVar, Unpack

import numpy as np

from jaxlogreg.data.observations import Observations
from jaxlogreg.data.rows import Rows
from jaxlogreg.inference.posterior import check_level
from jaxlogreg.inputs.arrival import check_indexes
from jaxlogreg.inputs.dataset import Dataset, few_clusters
from jaxlogreg.inputs.request import Request, check_count, takes_a_request
from jaxlogreg.inputs.validation import curve_scores, parts_of, read_validation, with_curves
from jaxlogreg.objective.params import Params, from_theta
from jaxlogreg.solvers.status import UNUSABLE, Status
from jaxlogreg.sweeps.batch import Batch, Validation, read_rows, read_setting, warn_of_failures
from jaxlogreg.sweeps.path import Results
from jaxlogreg.sweeps.targets import as_proportions, read_targets, stand_in, target_variant
from jaxlogreg.sweeps.variants import Variants, resamples, resamples_of_clusters
from jaxlogreg.types import ArrayLike, BootstrapKeywords, Features, Keywords, Targets
from jaxlogreg.warning import warn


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

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(coef of shape {self.coef.shape}, "
            f"{int((self.status == Status.CONVERGED).sum()):,} converged)"
        )


F = TypeVar("F", bound=Fits)


class Resamples(Fits):
    """What `bootstrap` returns."""

    def interval(self, level: float = 0.95) -> tuple[Params, Params]:
        """(low, high): percentile intervals. A separated resample counts, as the extreme value that it is."""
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
    request = replace(request, tol=1e-10 if request.tol is None else request.tol)
    dataset = read_rows(X, y, request)
    draw = functools.partial(resamples, dataset.observations, request.seed)
    if dataset.clusters is not None:
        draw = functools.partial(resamples_of_clusters, dataset.observations, dataset.clusters, request.seed)
        for note in few_clusters(dataset.clusters, dataset.observations.weight):
            warn(note)
    return _solve(Resamples, request, dataset, Variants(n_resamples, draw, row_bytes=16), alike=True)


@takes_a_request
def fit_many(X: Features, Y: ArrayLike, **keywords: Unpack[Keywords]) -> Fits:
    """One binary fit for each column of Y, (N, T), which holds 0, 1 or proportions. The keywords are as for `sweep`."""
    request = Request.of("fit_many", keywords)
    check_indexes(X=X, Y=Y)
    if request.trials is not None:
        Y, request = as_proportions(Y, request)
    targets = read_targets(Y, request.missing)
    if (n_rows := np.shape(X)[0]) != len(targets):
        raise ValueError(f"X has {n_rows} rows, but Y has shape {targets.shape}: it needs a column for each target")
    dataset = read_rows(X, stand_in(targets), request)
    targets = targets if dataset.kept is None else targets[dataset.kept]

    held_targets = None
    if request.validation is not None:
        held_X, held_Y, *rest = parts_of(request.validation)
        check_indexes(X=held_X, Y=held_Y)
        if (held_targets := read_targets(held_Y, request.missing)).shape[1] != targets.shape[1]:
            raise ValueError(f"Y has {targets.shape[1]} columns, and in validation {held_targets.shape[1]}")
        request = replace(request, validation=(held_X, stand_in(held_targets), *rest))
    row_bytes = 16 if targets.dtype.kind == "f" else 1
    variants = Variants(targets.shape[1], functools.partial(target_variant, targets, dataset.observations), row_bytes)
    return _solve(Fits, request, dataset, variants, alike=False, held_targets=held_targets)


def _solve(
    kind: type[F],
    request: Request,
    dataset: Dataset,
    variants: Variants,
    alike: bool,
    held_targets: np.ndarray | None = None,
) -> F:
    n_rows = len(dataset.observations)
    request, (validation, kept) = with_curves(request.on(n_rows), n_rows), read_validation(request, dataset)
    held_targets = held_targets if held_targets is None or kept is None else held_targets[kept]
    setting, spec = read_setting(request, dataset.encoding), dataset.spec(request, variants.count)
    with spec.placement.arithmetic():
        batch = replace(Batch.of(request, dataset, spec, variants, request.batch_size is None), alike=alike)
        if validation is not None:
            rows_for = functools.partial(_held_out, validation.place(spec, padded=False), validation, held_targets)
            batch = replace(batch, validation=Validation(curve_scores(request, dataset), rows_for))
    results = batch.solve([setting])
    warn_of_failures(results, [setting])
    results = Results(*(field[0] for field in results))
    names = batch.validation.scores.names if batch.validation else []
    history, validation_history = results.curves(names) if request.history else (None, None)
    return kind(
        *from_theta(results.theta),
        results.status,
        results.steps,
        results.objective.astype(float),
        history,
        dataset.classes.labels,
        dataset.encoding.feature_names,
        validation_history,
        results.best_step if request.patience else None,
    )


def _held_out(held: Rows, given: Observations, targets: np.ndarray | None, run: np.ndarray, training: Rows) -> Rows:
    held = held.copied_to(training.placement.device)
    if targets is None:
        return held
    return replace(held, variant=target_variant(targets, given, run).sent(held.placement, len(targets)))
