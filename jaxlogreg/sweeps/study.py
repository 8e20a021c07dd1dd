"""A sweep before its fits: all is read, placed and checked first, so that no mistake costs any of the work."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from jaxlogreg.checkpoints import earlier
from jaxlogreg.checkpoints.identity import DataIdentity, Fields, record_of_rows, record_of_stream
from jaxlogreg.checkpoints.store import SweepCheckpoint
from jaxlogreg.data.block import Data
from jaxlogreg.data.hosts import Gather, alone, among_processes, check_agreement
from jaxlogreg.data.observations import Observations
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.streamed import Streamed
from jaxlogreg.fitting.stream import streamed, with_buckets
from jaxlogreg.fitting.uncertainty import Uncertainty
from jaxlogreg.inputs.arrival import check_indexes
from jaxlogreg.inputs.dataset import Dataset
from jaxlogreg.inputs.request import Request, refuse_keywords
from jaxlogreg.inputs.source import Source
from jaxlogreg.inputs.strengths import read_penalty
from jaxlogreg.inputs.validation import curve_scores, read_validation, refuse_held_out_stopping
from jaxlogreg.interface.progress_bar import showing
from jaxlogreg.scores.held_out import Scores
from jaxlogreg.scores.registry import name_of, read_scores, usual_scores
from jaxlogreg.solvers.planning import check_combination, check_hessian_fits
from jaxlogreg.sweeps.checkpointing import open_checkpoint, record_of_splits
from jaxlogreg.sweeps.grid import as_requests, count_settings, points_of
from jaxlogreg.sweeps.scoring.leave_one_out import check_leave_one_out, without_rankings
from jaxlogreg.sweeps.scoring.selection import check_rule
from jaxlogreg.sweeps.settings import Setting
from jaxlogreg.sweeps.shared_data import SharedData, placed, read_rows
from jaxlogreg.sweeps.splitting.folds import Folds, read_cv
from jaxlogreg.training.training_set import check_run


@dataclass(frozen=True)
class Study:
    dataset: Dataset
    settings: list[Setting]
    shared_data: SharedData
    folds: dict[int, Folds]  # by seed, since each seed of a grid draws a number of folds anew
    validation: Data | None
    scores: Scores
    select: str
    loo: bool
    cross_validated: bool
    gather: Gather

    @classmethod
    def of(
        cls,
        X: Any,
        y: Any,
        grids: list[dict[str, Any]],
        request: Request,
        cv: Any,
        select: Any,
        rule: str,
        stack: ExitStack,
    ) -> "Study":
        """Return the study. Its checkpoint, and a stream's temporary file, stay open for as long as `stack` does."""
        loo, axes = isinstance(cv, str) and cv == "loo", {name for grid in grids for name in grid}
        _check_held_out(request, cv, loo, is_stream=callable(X))
        solvers = [solver for grid in grids for solver in grid.get("solver", [request.solver])]
        hardest = replace(request, solver=max(solvers, key=lambda solver: not isinstance(solver, str)))
        with among_processes(request.mesh) as gather:
            source, dataset = _read(X, y, request, cv, grids, gather, stack)
            scores = _read_scores(request, select, dataset, axes)
            scores = without_rankings(scores, request, select) if loo else scores
            validation, cv = read_validation(request, dataset, scores)[0], None if loo else read_cv(cv, X, y, dataset)
            if request.clusters is not None and request.covariance is None and cv is None and not loo:
                raise ValueError("clusters needs cv, whose folds keep them whole, or covariance='sandwich'")
            seeds = (
                {seed for grid in grids for seed in grid.get("seed", [request.seed])}
                if isinstance(cv, Integral)
                else [0]
            )
            folds = {seed: Folds.of(cv, dataset, seed).among(gather, padded=not scores.any_users) for seed in seeds}
            first, checkpoint = next(iter(folds.values())), None
            check_rule(rule, first.count, axes)
            spec = dataset.spec(hardest, sum(map(count_settings, grids)) * first.count)
            if request.checkpoint is not None:
                identity = _identity(source, dataset, validation, request, list(folds.values()), gather)
                checkpoint = stack.enter_context(SweepCheckpoint(request.checkpoint, identity, gather))

        with spec.placement.arithmetic():
            padded = first.padded and not hardest.first_order
            data = streamed(source, dataset, spec) if source else placed(dataset, spec, request.mesh, padded, gather)
            if validation is not None:  # a stream's rows carry their class weights, so these must too
                validation = dataset.to_score(validation, request) if source else validation
            held = None if validation is None else validation.beside(data, spec, gather, first.padded)
            shared_data = SharedData.of(hardest, dataset, data, first.training)
            points = points_of(grids, request, shared_data, dataset.encoding)
        n_rows = data.shape[0] if source else sum(gather(len(dataset.observations)))
        requests = as_requests(request, points, n_rows)  # which calls the user's functions, and so under their settings
        with spec.placement.arithmetic():
            settings = [
                Setting(read_penalty(own, dataset.encoding), own, point, place)
                for place, (own, point) in enumerate(zip(requests, points, strict=True))
            ]
            shared_data = replace(shared_data, evidence=name_of(select) == "log_evidence", checkpoint=checkpoint)
            _check_ahead(settings, shared_data, dataset, loo)
            if (cv is not None or held) and (requests[0].history or request.patience):
                shared_data = replace(shared_data, scores=curve_scores(request, dataset))
            if isinstance(data, Streamed):
                shared_data = replace(shared_data, data=stack.enter_context(with_buckets(data, requests, request.seed)))
            if scores.any_users:  # now, since one that raises would lose the whole sweep
                theta = np.zeros((1, max(spec.class_axis, default=1), data.shape[1] + 1))
                scores.on(first.scored_rows(0, held or shared_data.rows), theta)
        study = cls(dataset, settings, shared_data, folds, held, scores, name_of(select), loo, cv is not None, gather)
        return study._with_keys(checkpoint) if checkpoint else study

    def _with_keys(self, checkpoint: SweepCheckpoint) -> "Study":
        """Return the study with its settings' keys in the checkpoint, which is refused if it holds other runs."""
        by_folds = {
            id(folds): record_of_splits(self.shared_data_for(folds), folds.held_by, checkpoint)
            for folds in self.folds.values()
        }
        splits = [by_folds[id(self.folds_of(setting))] for setting in self.settings]
        shared_data = self.shared_data_for(next(iter(self.folds.values())))
        return replace(self, settings=open_checkpoint(checkpoint, shared_data, self.settings, splits))

    @property
    def holds_out(self) -> bool:
        return self.loo or self.cross_validated or self.validation is not None

    def folds_of(self, setting: Setting) -> Folds:
        return self.folds[setting.options.seed] if len(self.folds) > 1 else next(iter(self.folds.values()))

    def shared_data_for(self, folds: Folds) -> SharedData:
        """Return the batch whose splits are these folds."""
        shared_data, validation = self.shared_data, self.validation

        def held_rows(splits: np.ndarray) -> Data:
            return validation or folds.scored_rows(splits[0], replace(shared_data.data, variant=None))  # type: ignore[type-var]

        splits = replace(folds.training, balanced=shared_data.splits.balanced)
        return replace(
            shared_data, splits=splits, held_rows=held_rows, held_apart=bool(shared_data.scores) and validation is None
        )


def _identity(
    source: Source | None,
    dataset: Dataset,
    validation: Observations | None,
    request: Request,
    folds: list[Folds],
    gather: Gather,
) -> DataIdentity:
    rows = dataset, validation, request

    def in_earlier_formats() -> Fields:
        cv = gather(earlier.checksum([(each.held_by, each.rows, each.weights) for each in folds]))
        return (earlier.of_stream(source, *rows) if source else earlier.of_rows(*rows, gather)) | {"cv": cv}

    return DataIdentity(
        record_of_stream(source, *rows) if source else record_of_rows(*rows, gather), in_earlier_formats
    )


def _check_held_out(request: Request, cv: Any, loo: bool, is_stream: bool) -> None:
    if cv is not None and request.validation is not None:
        raise ValueError("cv and validation both choose the held-out rows: give only one")
    if is_stream and request.validation is None:
        raise ValueError(
            "a stream's rows have no fixed places, and so no folds: its sweep needs validation=(X, y), not cv"
        )
    if request.validation is None and (cv is None or loo):
        refuse_held_out_stopping(request, "pass validation=(X, y), or cv with folds")


def _read(
    X: Any, y: Any, request: Request, cv: Any, grids: list[dict[str, Any]], gather: Gather, stack: ExitStack
) -> tuple[Source | None, Dataset]:
    """Return any stream's source, and the rows: all of this process's, or a sample of the stream's."""
    if callable(X):
        refuse_keywords(request, "fit_stream", "a sweep of a stream", but=["max_members"])
        source = Source(X, y, request, stack.enter_context(showing("reading")))
        return source, source.take_census()
    if gather is not alone:
        check_agreement(vars(request) | {"grid": grids, "cv": cv if isinstance(cv, Integral | None) else 0}, gather)
        if request.clusters is not None:
            raise ValueError("clusters needs all the rows in one process, and this mesh spans several")
    check_indexes(X=X, cv=cv)
    return None, read_rows(X, y, request, gather)


def _read_scores(request: Request, select: Any, dataset: Dataset, axes: set[str]) -> Scores:
    n_classes = len(dataset.classes.labels)
    scores = read_scores(usual_scores(n_classes), request.scores, n_classes)
    if callable(select) or select not in ["log_evidence", *(score.name for score in scores)]:
        asked = [score.function if score.users else score.name for score in scores]
        scores = read_scores([], [*asked, select], n_classes)
    for name in axes & {score.name for score in scores}:
        raise ValueError(f"{name!r} names both a score and an axis of the grid")
    return Scores(scores)


def _check_ahead(settings: list[Setting], shared_data: SharedData, dataset: Dataset, loo: bool) -> None:
    """Refuse now what would otherwise be refused after some of the work, and lose it."""
    kinds = {(each.penalty.is_smooth, each.options.first_order, each.options.is_likelihood): each for each in settings}
    for penalty, options, *_ in kinds.values():
        if options.first_order:
            check_run(options, penalty, shared_data.n_classes)
        else:
            check_combination(shared_data.n_classes, penalty, options)
        if (
            Uncertainty.of(options, dataset, penalty)
            and options.clusters is not None
            and not isinstance(shared_data.data, Rows)
        ):
            raise ValueError("errors by cluster need all the rows on one device: leave out mesh, and do not shard X")
    n_parameters = math.prod(dataset.class_axis) * (dataset.encoding.n_features + 1)
    if loo:
        if not isinstance(shared_data.data, Rows):
            raise ValueError("cv='loo' needs all the rows on one device: use folds, as in cv=5")
        check_leave_one_out(settings, n_parameters)
    for penalty, options, *_ in settings if shared_data.evidence else ():
        check_hessian_fits(n_parameters, "log_evidence", "select by log_loss, with cv")
        if not penalty.is_smooth or not np.all(penalty.l2 > 0) or options.firth or not options.is_likelihood:
            raise ValueError(
                "log_evidence needs the cross-entropy and a Gaussian prior in every setting: "
                "l2 > 0 or prior_std, and no l1, penalty or label_smoothing"
            )
