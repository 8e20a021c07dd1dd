"""A sweep before its fits: everything is read, placed and checked first, so that no mistake costs any of the work."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from jaxlogreg.checkpoints.store import SweepCheckpoint
from jaxlogreg.data.block import Data
from jaxlogreg.data.rows import Rows
from jaxlogreg.fitting.prepare import Inputs, shuffled_if_streamed
from jaxlogreg.fitting.uncertainty import Uncertainty
from jaxlogreg.inputs.dataset import Dataset
from jaxlogreg.inputs.request import Request
from jaxlogreg.inputs.validation import curve_scores, read_validation, refuse_held_out_stopping, with_records
from jaxlogreg.runtime.processes import processes_of
from jaxlogreg.scores.held_out import Scores
from jaxlogreg.scores.registry import OF_THE_FIT, name_of, read_scores, usual_scores
from jaxlogreg.solvers.planning import check_combination, check_hessian_fits
from jaxlogreg.sweeps.checkpointing import open_checkpoint, record_of_splits
from jaxlogreg.sweeps.grid import Grid, count_settings
from jaxlogreg.sweeps.points import points_of
from jaxlogreg.sweeps.preparer import Preparer, Question
from jaxlogreg.sweeps.scoring.leave_one_out import check_leave_one_out, without_rankings
from jaxlogreg.sweeps.scoring.selection import check_rule, read_select
from jaxlogreg.sweeps.settings import Setting
from jaxlogreg.sweeps.shared_data import SharedData
from jaxlogreg.sweeps.splitting.folds import Folds, read_cv
from jaxlogreg.training.training_set import check_run

_FOR_ONE_TARGET = Preparer()


@dataclass(frozen=True)
class Study:
    """A sweep that is ready to be fitted."""

    inputs: Inputs
    settings: list[Setting]
    shared_data: SharedData
    folds: dict[int, Folds]  # by seed, since each seed of a grid draws a number of folds anew
    validation: Data | None
    scores: Scores  # of each finished fit
    select: str  # the name of the score that chooses the best setting
    loo: bool  # whether the scores are by approximate leave-one-out

    @classmethod
    def of(cls, X: Any, y: Any, question: Question, stack: ExitStack, preparer: Preparer = _FOR_ONE_TARGET) -> "Study":
        """Read the call, place its rows, make its settings, and check them.

        The checkpoint, and a stream's temporary file, stay open for as long as `stack` does.
        """
        grids, request, cv, select, rule = question
        loo = isinstance(cv, str) and cv == "loo"
        axes = {name for grid in grids for name in grid}
        _check_held_out(request, cv, loo, is_stream=callable(X))
        for_placing = _request_for_placing(request, grids)
        select = read_select(select, for_placing, holds_out=cv is not None or request.validation is not None)

        # Read the rows, the scores and the folds.
        inputs = preparer.read(X, y, question, processes_of(request.mesh), stack)
        dataset = inputs.dataset
        scores = _read_scores(request, select, dataset, axes)
        scores = without_rankings(scores, request, select) if loo else scores
        inputs = replace(inputs, validation=read_validation(request, dataset, scores)[0])
        if request.clusters is not None and request.covariance is None and cv is None:
            raise ValueError("clusters needs cv, whose folds keep them whole, or covariance='sandwich'")
        folds = _folds_by_seed(None if loo else read_cv(cv, X, y, dataset), grids, request, inputs, scores)
        first_folds = next(iter(folds.values()))
        check_rule(rule, first_folds.count, axes)
        spec = preparer.spec(dataset, for_placing, sum(map(count_settings, grids)) * first_folds.count)
        request = with_records(request, spec, dataset.encoding.n_features)

        # Place the rows, from which any "auto" path of strengths follows.
        with spec.placement.arithmetic():
            inputs, shared_data, validation = preparer.place(inputs, for_placing, spec, list(folds.values()), stack)
            points = points_of(grids, request, shared_data, dataset.encoding)

        # This calls the user's function for the optimiser, so it is outside the fit's settings of JAX.
        settings = preparer.settings(points, request, shared_data, inputs)
        options = [setting.options for setting in settings]
        has_held_out_rows = first_folds.training.are_folds or validation is not None
        has_curves = has_held_out_rows and (options[0].history or request.patience)
        shared_data = replace(
            shared_data,
            evidence=name_of(select) == "log_evidence",
            curve_scores=curve_scores(request, dataset) if has_curves else None,
        )

        # Check all that can be checked, and only then shuffle a stream, which reads the whole of it.
        with spec.placement.arithmetic():
            _check_ahead(settings, shared_data, dataset, loo)
            _try_user_scores(scores, first_folds, shared_data, validation)
            shuffled = shuffled_if_streamed(stack, shared_data.data, options, request.seed)
        shared_data = replace(shared_data, data=shuffled, components=preparer.components(shared_data, settings))
        study = cls(inputs, settings, shared_data, folds, validation, scores, name_of(select), loo)
        return study.with_checkpoint(shared_data.checkpoint) if shared_data.checkpoint else study

    @property
    def dataset(self) -> Dataset:
        return self.inputs.dataset

    @property
    def cross_validated(self) -> bool:
        return self.shared_data.splits.are_folds

    @property
    def holds_out(self) -> bool:
        """Whether the scores are of rows that the fits have not seen."""
        return self.loo or self.cross_validated or self.validation is not None

    def folds_of(self, setting: Setting) -> Folds:
        """Return the folds on which a setting is fitted, which its seed may have drawn."""
        return self.folds[setting.options.seed] if len(self.folds) > 1 else next(iter(self.folds.values()))

    @functools.cached_property
    def draws(self) -> np.ndarray:
        """The index of each setting's folds among the values of `folds`, (S,)."""
        indices = {id(folds): index for index, folds in enumerate(self.folds.values())}
        return np.array([indices[id(self.folds_of(setting))] for setting in self.settings])

    def by_draw(self) -> Iterator[tuple[Folds, np.ndarray, list[Setting]]]:
        """Yield each draw of the folds, with the indices of the settings that are fitted on it, and those settings."""
        for draw, folds in enumerate(self.folds.values()):
            indices = np.flatnonzero(self.draws == draw)
            yield folds, indices, [self.settings[index] for index in indices]

    def shared_data_for(self, folds: Folds) -> SharedData:
        """Return the shared data whose splits are these folds."""
        shared_data, validation = self.shared_data, self.validation

        def held_rows(splits: np.ndarray) -> Data:
            return validation or folds.scored_rows(splits[0], replace(shared_data.data, variant=None))  # type: ignore[type-var]

        splits = replace(folds.training, balanced=shared_data.splits.balanced)
        has_curves_on_folds = shared_data.curve_scores is not None and validation is None
        return replace(shared_data, splits=splits, held_rows=held_rows, one_fold_at_a_time=has_curves_on_folds)

    def with_checkpoint(self, checkpoint: SweepCheckpoint) -> "Study":
        """Return the study with its settings' keys in the checkpoint, which is refused if it holds other runs."""
        by_draw = [
            record_of_splits(self.shared_data_for(folds), folds.held_by, checkpoint) for folds in self.folds.values()
        ]
        splits = [by_draw[draw] for draw in self.draws]
        settings = open_checkpoint(
            checkpoint, self.shared_data_for(next(iter(self.folds.values()))), self.settings, splits
        )
        return replace(self, settings=settings, shared_data=replace(self.shared_data, checkpoint=checkpoint))


def _check_held_out(request: Request, cv: Any, loo: bool, is_stream: bool) -> None:
    """Raise `ValueError` if the held-out rows are given twice, or are needed and not given."""
    if cv is not None and request.validation is not None:
        raise ValueError("cv and validation both choose the held-out rows: give only one")
    if is_stream and request.validation is None:
        raise ValueError(
            "a stream's rows have no fixed places, and so no folds: its sweep needs validation=(X, y), not cv"
        )
    if request.validation is None and (cv is None or loo):
        refuse_held_out_stopping(request, "pass validation=(X, y), or cv with folds")


def _request_for_placing(request: Request, grids: list[Grid]) -> Request:
    """Return the request with a first-order solver, if the grid has any. The rows are then placed as training needs."""
    solvers = [solver for grid in grids for solver in grid.get("solver", [request.solver])]
    first_order = [solver for solver in solvers if not isinstance(solver, str)]  # an exact solver is given by its name
    return replace(request, solver=(first_order or solvers)[0])


def _folds_by_seed(cv: Any, grids: list[Grid], request: Request, inputs: Inputs, scores: Scores) -> dict[int, Folds]:
    """Return the folds for each seed of the grid, if `cv` is a number of folds to draw. Otherwise there is one set."""
    seeds = {0}
    if isinstance(cv, Integral):
        seeds = {seed for grid in grids for seed in grid.get("seed", [request.seed])}
    padded = not scores.any_users  # a user's score may not expect rows of no weight
    return {seed: Folds.of(cv, inputs.dataset, seed).among(inputs.processes, padded=padded) for seed in seeds}


def _read_scores(request: Request, select: Any, dataset: Dataset, axes: set[str]) -> Scores:
    """Return the usual scores, those that were asked for, and the one that selects."""
    n_classes = len(dataset.classes.labels)
    scores = read_scores(usual_scores(n_classes), request.scores, n_classes)
    if callable(select) or select not in ["log_evidence", *OF_THE_FIT, *(score.name for score in scores)]:
        asked = [score.function if score.users else score.name for score in scores]
        scores = read_scores([], [*asked, select], n_classes)
    if clashes := sorted(axes & {score.name for score in scores}):
        raise ValueError(f"{clashes[0]!r} names both a score and an axis of the grid: rename one of them")
    return Scores(scores)


def _check_ahead(settings: list[Setting], shared_data: SharedData, dataset: Dataset, loo: bool) -> None:
    """Refuse now what would otherwise be refused after some of the work, and lose it."""
    is_on_one_device = isinstance(shared_data.data, Rows)
    kinds = {(each.penalty.is_smooth, each.options.first_order, each.options.is_likelihood): each for each in settings}
    for penalty, options, *_ in kinds.values():
        if options.first_order:
            check_run(options, penalty, shared_data.n_classes)
        else:
            check_combination(shared_data.n_classes, penalty, options)
        if Uncertainty.of(options, dataset, penalty) and options.clusters is not None and not is_on_one_device:
            raise ValueError("errors by cluster need all the rows on one device: leave out mesh, and do not shard X")
    n_parameters = shared_data.outputs * (dataset.encoding.n_features + 1)
    if loo:
        if not is_on_one_device:
            raise ValueError("cv='loo' needs all the rows on one device: use folds, as in cv=5")
        check_leave_one_out(settings, n_parameters)
    if shared_data.evidence:
        check_hessian_fits(n_parameters, "log_evidence", "select by log_loss, with cv")
        if not all(map(_has_an_evidence, settings)):
            raise ValueError(
                "log_evidence needs the cross-entropy and a Gaussian prior in every setting: "
                "l2 > 0 or prior_std, and no l1, penalty or label_smoothing"
            )


def _try_user_scores(scores: Scores, folds: Folds, shared_data: SharedData, validation: Data | None) -> None:
    """Call the user's scores once, at zero. One that raised after the fits would lose the whole sweep."""
    if scores.any_users:
        rows = shared_data.rows if validation is None else validation
        scores.on(folds.scored_rows(0, rows), np.zeros((1, shared_data.outputs, rows.shape[1] + 1)))


def _has_an_evidence(setting: Setting) -> bool:
    """Return whether the setting's objective is a likelihood under a proper Gaussian prior."""
    penalty, options = setting.penalty, setting.options
    return bool(penalty.is_smooth and np.all(penalty.l2 > 0) and options.is_likelihood and not options.firth)
