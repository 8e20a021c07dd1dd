"""`sweep`: a grid of settings, cross-validated, in one batch."""

import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxlogreg.data.rows import Rows, in_dtype
from jaxlogreg.data.table import Form, Table
from jaxlogreg.fitting.finish import Uncertainty
from jaxlogreg.fitting.fit import fit
from jaxlogreg.inputs.dataset import Dataset, check_indexes, check_not_empty, read_labels, read_offset
from jaxlogreg.inputs.features import read_features, refuse_non_finite
from jaxlogreg.inputs.labels import weigh_classes
from jaxlogreg.objective.likelihoods import cross_entropy
from jaxlogreg.objective.params import from_theta
from jaxlogreg.solvers.plan import check_hessian_fits, runs_every_step
from jaxlogreg.solvers.status import UNUSABLE, Status
from jaxlogreg.sweeps.grid import as_column, as_keywords, l1_path, product, read_grids
from jaxlogreg.sweeps.members import Members, Setting, Variant
from jaxlogreg.sweeps.request import Request, warn_of_failures
from jaxlogreg.sweeps.result import SweepResult
from jaxlogreg.sweeps.scoring import score_fits
from jaxlogreg.sweeps.selection import check_selection, choose, warn_if_on_edge
from jaxlogreg.sweeps.variants import Folds, factors_within, with_class_weights
from jaxlogreg.warning import warn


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
    request = Request.of({name: value for name, value in keywords.items() if name not in ("covariance", "clusters")})
    check_indexes(X=X, cv=cv)
    dataset, form = request.read(X, y)
    folds = Folds.none(len(dataset.table)) if cv is None else Folds.of(cv, dataset, request.seed)
    held_out = None if validation is None else _read_validation(validation, dataset)
    check_selection(select, rule, form.n_classes, folds.count, grids[0])

    points = _points(grids, dataset, form)
    axes = {name: [point[name] for point in points] for name in grids[0]}
    settings = [replace(request, **as_keywords(request, point)).setting(dataset.encoding) for point in points]
    for setting in {setting.penalty.l1 is None: setting for setting in settings}.values():
        # Now, because a refit that is refused would lose the whole sweep.
        Uncertainty.of(keywords.get("covariance"), keywords.get("clusters"), dataset, *setting)
    if evidence := select == "log_evidence":
        _check_evidence(settings, form, dataset.encoding.n_features)
    with form.arithmetic():
        members, scores = _fit_and_score(request, settings, dataset, form, folds, held_out, evidence)

    warn_of_failures(members, runs_every_step(settings[0].options))
    index, best = choose(scores[select], members.status, settings, select, rule), None
    if index is None:
        warn(f"No setting has a {select} that can be trusted, so none is chosen as best.")
    elif cv is not None or validation is not None or evidence or settings[0].options.first_order:
        warn_if_on_edge(points[index], axes)
    if refit and index is not None:
        for_one = {name: value for name, value in keywords.items() if name not in ("max_members", "mesh")}
        best = fit(X, y, **for_one | as_keywords(request, points[index]))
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


def _points(grids: list[dict[str, Any]], dataset: Dataset, form: Form) -> list[dict[str, Any]]:
    """Every combination of each grid, with "auto" spelled out."""
    if any(axes.get("l1") == "auto" for axes in grids):
        with form.arithmetic():
            path = l1_path(dataset.weighted(), form)
        grids = [axes | {"l1": path} if axes.get("l1") == "auto" else axes for axes in grids]
    return [point for axes in grids for point in product(axes)]


def _fit_and_score(
    request: Request,
    settings: list[Setting],
    dataset: Dataset,
    form: Form,
    folds: Folds,
    validation: Table | None,
    evidence: bool,
) -> tuple[Members, dict[str, np.ndarray]]:
    table, class_weight = dataset.table, request.class_weight

    def training_weight(fold: int) -> np.ndarray:
        return table.weights() * folds.training(fold)

    def training_sets(run: np.ndarray) -> Variant:
        return Variant(weight=np.stack([training_weight(fold) for fold in run]))

    variants = with_class_weights(dataset, class_weight, training_sets)
    batch = request.batch(dataset.weighted(), form, folds.count, variants, evidence=evidence)
    members = batch.solve(settings)
    factors = [factors_within(dataset, class_weight, table.y, training_weight(fold)) for fold in range(folds.count)]
    if validation is None:
        scores = _scores(members, batch.rows, table, folds, factors, form)
    else:
        scores = _scores(members, validation.place(form), validation, Folds.none(len(validation)), factors, form)
    if evidence:
        converged = members.status == Status.CONVERGED
        scores["log_evidence"] = np.where(converged, members.log_evidence.astype(float), np.nan)
    return members, scores


def _scores(
    members: Members, rows: Rows, table: Table, folds: Folds, factors: list[Any], form: Form
) -> dict[str, np.ndarray]:
    """`rows` is `table` on the device. Each fold's rows are weighted by the class weights that it was fitted with."""
    rows = rows.centred(rows.typical_row() * form.intercept)
    failed = np.isin(members.status, UNUSABLE)
    most_rows = max(len(folds.held_out(fold)) for fold in range(folds.count))
    by_fold = []
    for fold in range(folds.count):
        y, weight = jax.device_put(in_dtype(weigh_classes(table.y, table.weight, factors[fold]), form.dtype))
        thetas = np.nan_to_num(members.theta[:, fold])
        by_fold.append(
            score_fits(
                replace(rows, y=y, weight=weight),
                cross_entropy(form.n_classes),
                thetas,
                folds.held_out(fold),
                most_rows,
            )
        )
    names = [name for name in ("log_loss", "accuracy", "brier", "roc_auc") if name in by_fold[0]]
    return {name: np.where(failed, np.nan, np.stack([scores[name] for scores in by_fold], axis=1)) for name in names}


def _read_validation(validation: Any, dataset: Dataset) -> Table:
    if not isinstance(validation, tuple | list) or not 2 <= len(validation) <= 4:
        raise ValueError("validation must be (X, y), (X, y, sample_weight) or (X, y, sample_weight, offset)")
    X, y, weight, offset = (*validation, None, None)[:4]
    if offset is None and dataset.table.offset is not None:
        raise ValueError("the fit has offsets, so validation needs them too: (X, y, sample_weight or None, offset)")
    try:
        check_indexes(X=X, y=y, sample_weight=weight, offset=offset)
        matrix = read_features(X, dataset.encoding)
        check_not_empty(matrix)
        refuse_non_finite(matrix, dataset.encoding)
        labels, weight = read_labels(matrix, y, weight)
        classes = dataset.classes.labels
        return Table(matrix, labels.encode_known(classes), weight, read_offset(offset, matrix, len(classes)))
    except ValueError as error:
        raise ValueError(f"in validation, {error}") from error


def _check_evidence(settings: list[Setting], form: Form, n_features: int) -> None:
    check_hessian_fits(math.prod(form.class_axis) * (n_features + 1), "log_evidence", "select by log_loss, with cv")
    for penalty, options in settings:
        if penalty.l1 is not None or not np.all(penalty.l2 > 0) or options.firth or options.loss != "cross_entropy":
            raise ValueError(
                "log_evidence needs the cross-entropy and a Gaussian prior in every setting: "
                "l2 > 0 or prior_std, and no l1"
            )
