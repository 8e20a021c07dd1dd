"""`sweep`: a grid of settings, cross-validated, in one batch."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from jaxlogreg.data.observations import ModelSpec, Observations
from jaxlogreg.fitting.finish import Uncertainty, check_valid, finish
from jaxlogreg.inputs.dataset import Dataset, check_indexes, check_not_empty, read_labels, read_offset
from jaxlogreg.inputs.features import read_features, refuse_non_finite
from jaxlogreg.model.model import Model
from jaxlogreg.objective.params import from_theta
from jaxlogreg.scores.held_out import Scores
from jaxlogreg.scores.registry import usual_scores
from jaxlogreg.solvers.plan import check_hessian_fits, runs_every_step
from jaxlogreg.solvers.request import Request, takes_a_request
from jaxlogreg.solvers.run import run_task
from jaxlogreg.solvers.task import make_task
from jaxlogreg.sweeps.batch import Batch
from jaxlogreg.sweeps.folds import Folds
from jaxlogreg.sweeps.grid import as_column, as_requests, count_settings, l1_path, product, read_grids
from jaxlogreg.sweeps.members import Setting
from jaxlogreg.sweeps.preparation import make_batch, read_rows, read_setting, warn_of_failures
from jaxlogreg.sweeps.result import SweepResult
from jaxlogreg.sweeps.scoring import score_members
from jaxlogreg.sweeps.selection import check_selection, choose, warn_if_on_edge
from jaxlogreg.sweeps.variants import Variants
from jaxlogreg.warning import warn


@takes_a_request
def sweep(
    X: Any,
    y: Any,
    grid: dict[str, Any] | list[dict[str, Any]],
    *,
    cv: Any = None,
    validation: tuple[Any, ...] | None = None,
    select: str = "log_loss",
    rule: str = "best",
    refit: bool = True,
    **keywords: Any,
) -> SweepResult:
    """Fit every combination in `grid` on every fold. It takes `fit`'s keywords, and `max_members`.

    Args:
        grid: name -> values. The names are l2, l1, prior_std, seed, batch_size, and the arguments of `solver`,
            which is then a function that makes one, such as `optax.adam` or `GradientDescent`.
            `"l1": "auto"` is a path of 50 strengths, down from where the first coefficient enters.
            A list of such grids, with the same names, is swept one after another.
        cv: A number of stratified folds, each row's fold, a scikit-learn splitter, or what its `split` yields.
        validation: (X, y), (X, y, sample_weight) or (X, y, sample_weight, offset), in place of `cv`.
            With neither, the scores are of the training rows, and favour the weakest penalty.
        select: "log_loss", "accuracy", "brier", "roc_auc", or "log_evidence", which needs no held-out rows.
        rule: "best", or "one_se": the strongest penalty within one standard error of the best.
        refit: Fit the chosen setting to all the rows, as `result.best`. `covariance` and `clusters` are for that fit.
    """
    grids = read_grids(grid, keywords)
    if cv is not None and validation is not None:
        raise ValueError("cv and validation both choose the held-out rows: give only one")
    request = Request.of("sweep", keywords)
    check_indexes(X=X, cv=cv)
    dataset = read_rows(X, y, request)
    folds = Folds(Variants(), None) if cv is None else Folds.of(cv, dataset, request.seed)
    held_out = None if validation is None else _read_validation(validation, dataset)
    check_selection(select, rule, len(dataset.classes.labels), folds.count, grids[0])

    spec = dataset.spec(request, sum(map(count_settings, grids)) * folds.count)
    with spec.placement.arithmetic():
        minibatches = request.batch_size is not None or "batch_size" in grids[0]
        batch = make_batch(request, dataset, spec, folds.training, minibatches)
        batch = replace(batch, evidence=(evidence := select == "log_evidence"))
        points = _points(grids, batch)
        settings = [read_setting(own, dataset.encoding) for own in as_requests(request, points)]
        for setting in {setting.penalty.is_smooth: setting for setting in settings}.values():
            Uncertainty.of(
                setting.options, dataset, setting.penalty
            )  # now: a refit that is refused would lose the sweep
        if evidence:
            _check_evidence(settings, spec, dataset.encoding.n_features)
        members = batch.solve(settings)
        scored = batch.rows if held_out is None else held_out.place(spec)
        scores = score_members(members, batch, folds, scored, Scores(usual_scores(spec.n_classes)))

    axes = {name: [point[name] for point in points] for name in grids[0]}
    warn_of_failures(members, runs_every_step(settings[0].options))
    index, best = choose(scores[select], members.status, settings, select, rule), None
    if index is None:
        warn(f"No setting has a {select} that can be trusted, so none is chosen as best.")
    elif cv is not None or validation is not None or evidence or settings[0].options.first_order:
        warn_if_on_edge(points[index], axes)
    if refit and index is not None:
        with spec.placement.arithmetic():
            best = _refit(batch, settings[index], dataset)
    coef, intercept = from_theta(members.theta)
    return SweepResult(
        settings={name: as_column(values) for name, values in axes.items()},
        coef=coef,
        intercept=intercept,
        status=members.status,
        steps=members.steps,
        objective=members.objective.astype(float),
        history=members.curves() if request.history else None,
        scores=scores,
        select=select,
        best_index=index,
        best_setting=None if index is None else points[index],
        best=best,
        classes=dataset.classes.labels,
        feature_names=dataset.encoding.feature_names,
    )


def _points(grids: list[dict[str, Any]], batch: Batch) -> list[dict[str, Any]]:
    """Every combination of each grid, with "auto" spelled out."""
    if any(axes.get("l1") == "auto" for axes in grids):
        path = l1_path(batch)
        grids = [axes | {"l1": path} if axes.get("l1") == "auto" else axes for axes in grids]
    return [point for axes in grids for point in product(axes)]


def _refit(batch: Batch, setting: Setting, dataset: Dataset) -> Model:
    """As `fit` would, on the rows that are placed already."""
    task = make_task(batch.rows, batch.n_classes, *setting, batch.totals)
    run = run_task(task, setting.options, batch.init)
    check_valid(task, run)
    return finish(task, run, dataset, Uncertainty.of(setting.options, dataset, setting.penalty))


def _read_validation(validation: Any, dataset: Dataset) -> Observations:
    if not isinstance(validation, tuple | list) or not 2 <= len(validation) <= 4:
        raise ValueError("validation must be (X, y), (X, y, sample_weight) or (X, y, sample_weight, offset)")
    X, y, weight, offset = (*validation, None, None)[:4]
    if offset is None and dataset.observations.offset is not None:
        raise ValueError("the fit has offsets, so validation needs them too: (X, y, sample_weight or None, offset)")
    try:
        check_indexes(X=X, y=y, sample_weight=weight, offset=offset)
        matrix = read_features(X, dataset.encoding)
        check_not_empty(matrix)
        refuse_non_finite(matrix, dataset.encoding)
        labels, weight = read_labels(matrix, y, weight)
        classes = dataset.classes.labels
        return Observations(matrix, labels.encode_known(classes), weight, read_offset(offset, matrix, len(classes)))
    except ValueError as error:
        raise ValueError(f"in validation, {error}") from error


def _check_evidence(settings: list[Setting], spec: ModelSpec, n_features: int) -> None:
    check_hessian_fits(math.prod(spec.class_axis) * (n_features + 1), "log_evidence", "select by log_loss, with cv")
    for penalty, options in settings:
        if not penalty.is_smooth or not np.all(penalty.l2 > 0) or options.firth or not options.is_likelihood:
            raise ValueError(
                "log_evidence needs the cross-entropy and a Gaussian prior in every setting: "
                "l2 > 0 or prior_std, and no l1, penalty or label_smoothing"
            )
