"""A sweep's work, before and after its fits: all is read and checked first, and then scored, chosen and refitted."""

import math
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from jaxlogreg.data.rows import Rows, as_rows
from jaxlogreg.fitting.finish import check_valid, device_names, finish
from jaxlogreg.fitting.uncertainty import Uncertainty
from jaxlogreg.inputs.arrival import check_indexes
from jaxlogreg.inputs.dataset import Dataset
from jaxlogreg.inputs.request import Request
from jaxlogreg.inputs.validation import curve_scores, read_validation
from jaxlogreg.model.model import Model
from jaxlogreg.model.predictor import Statistics
from jaxlogreg.objective.params import from_theta
from jaxlogreg.scores.held_out import Scores
from jaxlogreg.scores.registry import higher_is_better, name_of, read_scores, usual_scores
from jaxlogreg.solvers.dispatch import find_start, run
from jaxlogreg.solvers.planning import check_combination, check_hessian_fits
from jaxlogreg.solvers.state import Best
from jaxlogreg.solvers.status import Status
from jaxlogreg.sweeps.axes import as_column, first_replicates, over_replicates
from jaxlogreg.sweeps.batch import Batch, Validation, read_rows, read_setting, warn_of_failures
from jaxlogreg.sweeps.folds import Folds, read_cv
from jaxlogreg.sweeps.grid import as_requests, count_settings, points_of
from jaxlogreg.sweeps.leave_one_out import check_leave_one_out, score_left_out, without_rankings
from jaxlogreg.sweeps.path import Results, Setting
from jaxlogreg.sweeps.result import LEFT_OUT, SweepResult, marks_of
from jaxlogreg.sweeps.selection import NEEDS_HELD_OUT, check_rule, choose, needs_held_out, score_members
from jaxlogreg.warning import warn

_WEIGHTED = "The scores carry the class weights. For scores of the rows as they are, pass score_class_weights=False."


class Deal(NamedTuple):
    """The settings that share one dealing of the rows into folds. Each seed of a grid deals anew."""

    places: np.ndarray  # among all the settings
    settings: list[Setting]
    batch: Batch
    folds: Folds


@dataclass(frozen=True)
class Study:
    request: Request
    dataset: Dataset
    points: list[dict[str, Any]]  # of the grid
    settings: list[Setting]
    deals: list[Deal]
    scored_rows: Rows
    scores: Scores
    select: str
    rule: str
    loo: bool
    holds_out: bool

    @property
    def cannot_choose(self) -> bool:
        axes = {name: [point[name] for point in self.points] for name in self.points[0]}
        return not self.holds_out and needs_held_out(axes, self.select)

    @classmethod
    def of(
        cls, X: Any, y: Any, grids: list[dict[str, Any]], request: Request, cv: Any, select: Any, rule: str
    ) -> "Study":
        if cv is not None and request.validation is not None:
            raise ValueError("cv and validation both choose the held-out rows: give only one")
        loo = isinstance(cv, str) and cv == "loo"
        holds_out = (cv := None if loo else cv) is not None or request.validation is not None
        if request.patience and not holds_out:
            raise ValueError("patience needs held-out rows: pass validation=(X, y), or cv with folds")
        check_indexes(X=X, cv=cv)
        dataset = read_rows(X, y, request)
        scores = _read_scores(request, select, dataset, grids[0])
        scores = without_rankings(scores, request, select) if loo else scores
        validation, cv = read_validation(request, dataset, scores)[0], read_cv(cv, X, y, dataset)
        if request.clusters is not None and request.covariance is None and cv is None and not loo:
            raise ValueError("clusters needs cv, whose folds keep them whole, or covariance='sandwich'")
        folds, select = replace(Folds.of(cv, dataset, request.seed), padded=not scores.any_users), name_of(select)
        check_rule(rule, folds.count, grids[0])
        solvers = [solver for axes in grids for solver in axes.get("solver", [request.solver])]
        hardest = replace(request, solver=max(solvers, key=lambda solver: not isinstance(solver, str)))
        spec = dataset.spec(hardest, sum(map(count_settings, grids)) * folds.count)
        curves = curve_scores(request, dataset) if holds_out and (request.history or request.patience) else None

        with spec.placement.arithmetic():
            padded = folds.padded and request.batch_size is None and "batch_size" not in grids[0]
            batch = replace(Batch.of(hardest, dataset, spec, folds.training, padded), evidence=select == "log_evidence")
            held = None if validation is None else validation.place(spec, folds.padded)
            points = points_of(grids, request, batch, dataset.encoding)
            requests = as_requests(request, points, len(dataset.observations))
            settings, deals = [read_setting(own, dataset.encoding) for own in requests], []
            _check_ahead(settings, batch, dataset, loo)
            if scores.any_users:  # now, since one that raises would lose the whole sweep
                theta = np.zeros((1, batch.rows.outputs, batch.rows.shape[1] + 1))
                scores.on(folds.scored_rows(0, held or batch.rows), theta)
        seeds = np.array([own.seed if isinstance(cv, Integral) else request.seed for own in requests])
        for seed in np.unique(seeds).tolist():
            own = folds if seed == request.seed else replace(Folds.of(cv, dataset, seed), padded=folds.padded)
            variants, places = replace(own.training, balanced=batch.variants.balanced), np.flatnonzero(seeds == seed)
            dealt = replace(batch, variants=variants, validation=_validation(curves, own, held))
            deals.append(Deal(places, [settings[place] for place in places], dealt, own))
        return cls(
            request, dataset, points, settings, deals, held or batch.rows, scores, select, rule, loo, loo or holds_out
        )

    def concluded(self, parts: list[Results], refit: bool) -> SweepResult:
        """Return the result, from the fits of each of the `deals`."""
        order = np.argsort(np.concatenate([deal.places for deal in self.deals])) if len(parts) > 1 else slice(None)
        results = Results(*(field[order] for field in Results.joined(parts, axis=0)))
        warn_of_failures(results, self.settings)
        request, dataset, (_, _, batch, folds) = self.request, self.dataset, self.deals[0]
        columns = {name: as_column([point[name] for point in self.points]) for name in self.points[0]}
        first, strengths = (
            first_replicates(columns),
            [each.strengths for each in self.settings if self.rule == "one_se"],
        )
        with batch.rows.placement.arithmetic():
            found, shifts = self._scored(parts, order)
            losses = over_replicates(found[self.select], first) * (-1 if higher_is_better(self.select) else 1)
            index, best = choose(losses, results.status, strengths or None, folds.held_weights), None
            if self.cannot_choose:
                index = None
            elif index is None:
                warn(f"No setting has a {self.select} that can be trusted, so none is chosen as best.")
            elif refit:
                best = _refit(batch, self.settings[index], dataset, round(results.best_step[first == index].mean()))

        held_by = next(deal.folds.held_by for deal in self.deals if (index or 0) in deal.places)
        held_by = np.zeros((1, len(dataset.observations)), np.int8) if self.loo else held_by
        names = batch.validation.scores.names if batch.validation else []
        history, validation_history = results.curves(names) if request.history else (None, None)
        return SweepResult(
            columns,
            *from_theta(results.theta),
            status=results.status,
            steps=results.steps,
            objective=results.objective.astype(float),
            history=history,
            scores=found,
            select=self.select,
            best_index=index,
            best_setting=None if index is None else self.points[index],
            best=best,
            classes=dataset.classes.labels,
            feature_names=dataset.encoding.feature_names,
            validation_history=validation_history,
            best_step=results.best_step if request.patience else None,
            _encoding=dataset.encoding,
            _statistics=self._statistics(results),
            _held_by=self._by_given_row(held_by, filler=-1),
            _shifts=self._by_given_row(shifts, filler=0),
            _marks=None if held_by is None else marks_of(dataset.observations.X, held_by),
        )

    def _scored(self, parts: list[Results], order: Any) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
        if self.loo:
            return score_left_out(parts[0], self.deals[0].batch, self.settings, self.scores, self.select)
        found = [
            score_members(part, deal.batch, deal.folds, self.scored_rows, self.scores, self.request.score_class_weights)
            for part, deal in zip(parts, self.deals, strict=True)
        ]
        return {name: np.concatenate([each[name] for each in found])[order] for name in found[0]}, None

    def _by_given_row(self, by_row: np.ndarray | None, filler: int) -> np.ndarray | None:
        """Return (..., N), without any rows that padded the data, and with `filler` for those that were dropped."""
        if by_row is None or (kept := self.dataset.kept) is None:
            return None if by_row is None else by_row[..., : len(self.dataset.observations)]
        return np.where(kept, by_row[..., kept.cumsum() - 1], filler)

    def _statistics(self, results: Results) -> tuple[Statistics, ...]:
        """Return, for each fold, what its members have in common. The notes are those of the printed table."""
        (_, _, batch, folds), request, rows = self.deals[0], self.request, self.deals[0].batch.rows
        weighted = self.dataset.classes.factors is not None and request.score_class_weights
        shared = replace(
            Statistics("", 0, 0, rows.intercept, 0, None, None, rows.placement.device_kind),
            notes=(LEFT_OUT,) * self.loo + (_WEIGHTED,) * weighted + (NEEDS_HELD_OUT,) * self.cannot_choose,
            devices=device_names(rows) if batch.mesh is None else tuple(map(str, batch.mesh.devices.flat)),
            dropped=self.dataset.dropped,
            offset=rows.offset is not None,
            history_every=int(request.history) or 1,
        )
        by_fold = np.broadcast_arrays(folds.rows, folds.weights, results.weight[0], folds.held_weights)
        return tuple(
            replace(shared, rows=int(count), weight=weight, objective_weight=total, held_out_weight=held)
            for count, weight, total, held in np.array(by_fold, float).T.tolist()
        )


def _read_scores(request: Request, select: Any, dataset: Dataset, axes: dict[str, Any]) -> Scores:
    n_classes = len(dataset.classes.labels)
    scores = read_scores(usual_scores(n_classes), request.scores, n_classes)
    if callable(select) or select not in ["log_evidence", *(score.name for score in scores)]:
        asked = [score.function if score.users else score.name for score in scores]
        scores = read_scores([], [*asked, select], n_classes)
    for name in axes.keys() & {score.name for score in scores}:
        raise ValueError(f"{name!r} names both a score and an axis of the grid")
    return Scores(scores)


def _validation(scores: Scores | None, folds: Folds, validation: Rows | None) -> Validation | None:
    if scores is None:
        return None
    if validation is None:
        return Validation(
            scores, lambda run, rows: folds.scored_rows(run[0], replace(rows, variant=None)), shared=False
        )
    return Validation(scores, lambda _, rows: validation.copied_to(rows.placement.device))


def _check_ahead(settings: list[Setting], batch: Batch, dataset: Dataset, loo: bool) -> None:
    """Refuse now what would otherwise be refused after some of the work, and lose it."""
    kinds = {(each.penalty.is_smooth, each.options.first_order, each.options.is_likelihood): each for each in settings}
    for penalty, options, _ in kinds.values():
        check_combination(batch.n_classes, penalty, options)
        Uncertainty.of(options, dataset, penalty)
    n_parameters = math.prod(dataset.class_axis) * (dataset.encoding.n_features + 1)
    if loo:
        check_leave_one_out(settings, n_parameters)
    for penalty, options, _ in settings if batch.evidence else ():
        check_hessian_fits(n_parameters, "log_evidence", "select by log_loss, with cv")
        if not penalty.is_smooth or not np.all(penalty.l2 > 0) or options.firth or not options.is_likelihood:
            raise ValueError(
                "log_evidence needs the cross-entropy and a Gaussian prior in every setting: "
                "l2 > 0 or prior_std, and no l1, penalty or label_smoothing"
            )


def _refit(batch: Batch, setting: Setting, dataset: Dataset, best_step: int) -> Model:
    """As `fit` would, on the rows that are placed already. After folds, no rows are left to stop it early."""
    (penalty, request, _), held_out = setting, None
    if request.validation is not None and (held_out := batch.held_out(batch.rows)) and request.score_class_weights:
        held_out = replace(held_out, rows=replace(as_rows(held_out.rows), variant=batch.rows.variant))
    counted = bool(request.patience and not held_out)
    options = replace(request, patience=None, max_steps=best_step) if counted else request
    task = batch.task(Setting(penalty, options), held_out)
    state = run(task, find_start(task, batch.init))
    check_valid(task, state)
    if counted:
        status = np.where(state.verdict.status == Status.MAX_STEPS, Status.STOPPED_EARLY, state.verdict.status)
        state = state._replace(
            verdict=state.verdict._replace(status=status), best=Best(state.point, state.steps, np.nan)
        )
    return finish(task, state, dataset, Uncertainty.of(request, dataset, penalty))
