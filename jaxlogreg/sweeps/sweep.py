"""`sweep`: a grid of settings, cross-validated, in one batch."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal, Unpack

import numpy as np

from jaxlogreg.data.observations import ModelSpec
from jaxlogreg.data.rows import Rows, as_rows
from jaxlogreg.fitting.finish import Uncertainty, check_valid, device_names, finish
from jaxlogreg.inputs.arrival import check_indexes
from jaxlogreg.inputs.dataset import Dataset
from jaxlogreg.inputs.validation import curve_scores, read_validation
from jaxlogreg.model.model import Model
from jaxlogreg.model.predictor import Statistics
from jaxlogreg.objective.params import from_theta
from jaxlogreg.scores.held_out import Scores
from jaxlogreg.scores.registry import higher_is_better, name_of, read_scores, usual_scores
from jaxlogreg.solvers.dispatch import find_start, run
from jaxlogreg.solvers.planning import check_combination, check_hessian_fits
from jaxlogreg.solvers.request import Request, takes_a_request
from jaxlogreg.solvers.state import Best
from jaxlogreg.solvers.status import Status
from jaxlogreg.sweeps.axes import as_column, first_replicates, over_replicates
from jaxlogreg.sweeps.batch import Batch, Validation, read_rows, read_setting, warn_of_failures
from jaxlogreg.sweeps.folds import Folds
from jaxlogreg.sweeps.grid import as_requests, count_settings, points_of, read_grids
from jaxlogreg.sweeps.leave_one_out import check_leave_one_out, score_left_out
from jaxlogreg.sweeps.path import Results, Setting
from jaxlogreg.sweeps.result import LEFT_OUT, SweepResult
from jaxlogreg.sweeps.selection import check_rule, choose, score_members, warn_if_on_edge
from jaxlogreg.timing import stopwatch
from jaxlogreg.types import Features, Keywords, Score, Splitter, Targets
from jaxlogreg.warning import warn

_WEIGHTED = "The scores carry the class weights. For scores of the rows as they are, pass score_class_weights=False."


@takes_a_request
def sweep(
    X: Features,
    y: Targets | None,
    grid: Mapping[str, Iterable[Any]] | Sequence[Mapping[str, Iterable[Any]]],
    *,
    cv: int | Literal["loo"] | Iterable[Any] | Splitter | None = None,
    select: Score = "log_loss",
    rule: Literal["best", "one_se"] = "best",
    refit: bool = True,
    **keywords: Unpack[Keywords],
) -> SweepResult:
    """Fit every combination in `grid` on every fold. It takes `fit`'s keywords, and `max_members`.

    Args:
        grid: name -> values. The names are l2, l1, prior_std, alpha, l1_ratio, label_smoothing, batch_size, epochs,
            max_steps, seed, solver, the `strength` of `penalty`, and the arguments of `solver`, which is then a
            function that makes one, such as `optax.adam`. If it names `batch_size` or `max_steps`, it is given them.
            Seeds are replicates, over which the scores are averaged.
            For l1, alpha or strength, "auto" is a path of 50, down from where the first coefficient enters.
            A list of such grids, with the same names, is swept one after another.
        cv: A number of stratified folds, each row's fold, a scikit-learn splitter, or what its `split` yields.
            Or "loo", for approximate leave-one-out from one fit of each setting.
        validation: (X, y), (X, y, sample_weight) or (X, y, sample_weight, offset), in place of `cv`.
            With neither, the scores are of the training rows, and favour the weakest penalty.
        scores: Beside log_loss, accuracy, brier and roc_auc: "f1", "average_precision", "top_5_accuracy" and the
            like, or a function of (logits, y, weight) for which higher is better.
        select: Any score, or "log_evidence", which needs no held-out rows.
        history: With held-out rows it keeps `validation_history` too.
        patience: Each member stops by its own held-out rows. After `cv`, the refit takes the folds' mean best step.
        rule: "best", or "one_se": the strongest penalty within one standard error of the best.
        refit: Fit the chosen setting to all the rows, as `result.best`. `covariance` and `clusters` are for that fit.
    """
    request = Request.of("sweep", keywords)
    with stopwatch() as timing:
        return replace(swept(X, y, read_grids(grid, keywords), request, cv, select, rule, refit), timing=timing())


def swept(
    X: Any,
    y: Any,
    grids: list[dict[str, Any]],
    request: Request,
    cv: Any,
    select: Any = "log_loss",
    rule: str = "best",
    refit: bool = True,
    quiet_edges: bool = False,
) -> SweepResult:
    """Return what `sweep` does. A caller that makes its own choice of setting asks for `quiet_edges`."""
    if cv is not None and request.validation is not None:
        raise ValueError("cv and validation both choose the held-out rows: give only one")
    loo = isinstance(cv, str) and cv == "loo"
    cv = None if loo else cv
    holds_out = cv is not None or request.validation is not None
    if request.patience and not holds_out:
        raise ValueError("patience needs held-out rows: pass validation=(X, y), or cv with folds")
    check_indexes(X=X, cv=cv)
    dataset = read_rows(X, y, request)
    scores, validation = _read_scores(request, select, dataset, grids[0]), read_validation(request, dataset)[0]
    folds, select = replace(Folds.of(cv, dataset, request.seed), padded=not scores.any_users), name_of(select)
    check_rule(rule, folds.count, grids[0])
    solvers = [solver for axes in grids for solver in axes.get("solver", [request.solver])]
    hardest = replace(request, solver=max(solvers, key=lambda solver: not isinstance(solver, str)))
    spec = dataset.spec(hardest, sum(map(count_settings, grids)) * folds.count)

    with spec.placement.arithmetic():
        padded = folds.padded and request.batch_size is None and "batch_size" not in grids[0]
        batch = replace(Batch.of(hardest, dataset, spec, folds.training, padded), evidence=select == "log_evidence")
        held = None if validation is None else validation.place(spec, folds.padded)
        curves = curve_scores(request, dataset) if holds_out and (request.history or request.patience) else None
        batch = replace(batch, validation=_validation(curves, folds, held))
        points = points_of(grids, request, batch, dataset.encoding)
        settings = [
            read_setting(own, dataset.encoding) for own in as_requests(request, points, len(dataset.observations))
        ]
        _check_ahead(settings, batch, dataset, spec, loo)
        if scores.any_users:  # now, since one that raises would lose the whole sweep
            scores.on(
                folds.scored_rows(0, held or batch.rows), np.zeros((1, batch.rows.outputs, batch.rows.shape[1] + 1))
            )
        # Each seed of the grid deals the rows into folds anew, as the keyword does.
        seeds = np.array([each.options.seed if isinstance(cv, Integral) else request.seed for each in settings])
        by_seed, parts = {request.seed: folds}, []
        for seed in np.unique(seeds).tolist():
            own, shuffled = by_seed.get(seed), batch
            if own is None:
                own = by_seed[seed] = replace(Folds.of(cv, dataset, seed), padded=folds.padded)
                variants = replace(own.training, balanced=batch.variants.balanced)
                shuffled = replace(batch, variants=variants, validation=_validation(curves, own, held))
            results = shuffled.solve([settings[index] for index in np.flatnonzero(seeds == seed)])
            scored = held or batch.rows, scores, request.score_class_weights
            parts.append((results, {} if loo else score_members(results, shuffled, own, *scored)))
    order = np.argsort(np.argsort(seeds, kind="stable")) if len(parts) > 1 else slice(None)
    results = Results(*(field[order] for field in Results.joined([part[0] for part in parts], axis=0)))
    found = {name: np.concatenate([part[1][name] for part in parts])[order] for name in parts[0][1]}
    warn_of_failures(results, settings)
    with spec.placement.arithmetic():
        found, shifts = score_left_out(results, batch, settings, scores, select) if loo else (found, None)

    axes = {name: [point[name] for point in points] for name in grids[0]}
    columns = {name: as_column(values) for name, values in axes.items()}
    first = first_replicates(columns)
    losses = over_replicates(found[select], first) * (-1 if higher_is_better(select) else 1)
    strengths = [each.strengths for each in settings] if rule == "one_se" else None
    index, best = choose(losses, results.status, strengths, folds.held_weights), None
    if index is None:
        warn(f"No setting has a {select} that can be trusted, so none is chosen as best.")
    elif not quiet_edges and (holds_out or loo or batch.evidence or settings[index].options.first_order):
        warn_if_on_edge(points[index], axes)
    if refit and index is not None:
        with spec.placement.arithmetic():
            best = _refit(batch, settings[index], dataset, round(results.best_step[first == index].mean()))

    chosen = by_seed[seeds[index or 0]]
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
        select=select,
        best_index=index,
        best_setting=None if index is None else points[index],
        best=best,
        classes=dataset.classes.labels,
        feature_names=dataset.encoding.feature_names,
        validation_history=validation_history,
        best_step=results.best_step if request.patience else None,
        _encoding=dataset.encoding,
        _statistics=_statistics(request, batch, folds, results, dataset, loo),
        _held_by=_by_given_row(dataset, -1, np.zeros((1, batch.rows.shape[0])) if loo else chosen.held_by),
        _shifts=_by_given_row(dataset, 0, None if shifts is None else shifts.T),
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


def _check_ahead(settings: list[Setting], batch: Batch, dataset: Dataset, spec: ModelSpec, loo: bool) -> None:
    """What would otherwise be refused after some of the work, and lose it."""
    kinds = {
        (penalty.is_smooth, options.first_order, options.is_likelihood): (penalty, options)
        for penalty, options, _ in settings
    }
    for penalty, options in kinds.values():
        check_combination(spec.n_classes, penalty, options)
        Uncertainty.of(options, dataset, penalty)
    if loo:
        check_leave_one_out(settings, math.prod(spec.class_axis) * (dataset.encoding.n_features + 1))
    if batch.evidence:
        _check_evidence(settings, spec, dataset.encoding.n_features)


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


def _by_given_row(dataset: Dataset, filler: int, by_row: np.ndarray | None) -> np.ndarray | None:
    """Return (..., N), without any rows that padded the data, and with `filler` for those that were dropped."""
    if by_row is None or dataset.kept is None:
        return None if by_row is None else by_row[..., : len(dataset.observations)]
    return np.where(dataset.kept, by_row[..., dataset.kept.cumsum() - 1], filler)


def _statistics(
    request: Request, batch: Batch, folds: Folds, results: Results, dataset: Dataset, loo: bool
) -> tuple[Statistics, ...]:
    """Return, for each fold, what its members have in common. The notes are those of the printed table."""
    rows, weighted = batch.rows, dataset.classes.factors is not None and request.score_class_weights
    notes = (LEFT_OUT,) * loo + (_WEIGHTED,) * weighted
    devices = device_names(rows) if batch.mesh is None else tuple(map(str, batch.mesh.devices.flat))
    shared = Statistics("", 0, 0, rows.intercept, 0, None, None, rows.placement.device_kind, notes, devices=devices)
    shared = replace(
        shared, dropped=dataset.dropped, offset=rows.offset is not None, history_every=int(request.history) or 1
    )
    by_fold = np.broadcast_arrays(folds.rows, folds.weights, results.weight[0], folds.held_weights)
    return tuple(
        replace(shared, rows=int(count), weight=weight, objective_weight=total, held_out_weight=held)
        for count, weight, total, held in np.array(by_fold, float).T.tolist()
    )


def _check_evidence(settings: list[Setting], spec: ModelSpec, n_features: int) -> None:
    check_hessian_fits(math.prod(spec.class_axis) * (n_features + 1), "log_evidence", "select by log_loss, with cv")
    for penalty, options, _ in settings:
        if not penalty.is_smooth or not np.all(penalty.l2 > 0) or options.firth or not options.is_likelihood:
            raise ValueError(
                "log_evidence needs the cross-entropy and a Gaussian prior in every setting: "
                "l2 > 0 or prior_std, and no l1, penalty or label_smoothing"
            )
