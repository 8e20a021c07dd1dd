"""Approximate leave-one-out (Rad and Maleki 2020): for each row, one Newton step from the fit to all the rows.

This file finds the inverse Hessian of each setting's fit, and scores the rows. `row_steps.py` takes the Newton steps.
Here K is the number of logits for a row, P the length of a row with its intercept, and Q = K P.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from jaxlogreg.arrays import Array, in_dtype, nonzero, xp
from jaxlogreg.data.block import rows_first
from jaxlogreg.data.rows import Rows, as_rows
from jaxlogreg.inputs.request import Request
from jaxlogreg.interface.warning import warn
from jaxlogreg.objective.lasso import Lasso
from jaxlogreg.objective.likelihoods import Likelihood, likelihood_for, untempered
from jaxlogreg.objective.params import shift_origin
from jaxlogreg.objective.sums import data_hessian
from jaxlogreg.runtime import costs
from jaxlogreg.runtime.programs import fetch
from jaxlogreg.scores.held_out import Scores
from jaxlogreg.scores.registry import as_a_list, higher_is_better, name_of, read_scores
from jaxlogreg.solvers.planning import check_hessian_fits
from jaxlogreg.solvers.results import Results
from jaxlogreg.solvers.status import Status
from jaxlogreg.sweeps.scoring.row_steps import contrasts, curvatures_along, left_out
from jaxlogreg.sweeps.settings import Setting, walking_order
from jaxlogreg.sweeps.shared_data import SharedData

# A row that alone decides a weakly penalised coefficient has about this leverage. One step cannot leave it out.
_HIGH_LEVERAGE = 0.8
# The log odds against a class that a fit has never seen.
_NEVER = 700
_RANKINGS = ("roc_auc", "average_precision")
# Fits share a basis only with this many rows for each coefficient. Leverages are then small, and their errors smaller.
_ROWS_TO_SHARE = 100
# The floor on a fit's curvature along a shared direction, where the first fit's is 1. A direction with less curvature
# is nearly flat, and moves no row.
_FLAT = 0.1
# Two fits share a basis only if the mean square difference of their log odds is below this.
_NEAR = 0.1


class Shifts(NamedTuple):
    """How far each row's log odds move when the row is left out of one setting's fit."""

    setting: int
    by_row: np.ndarray  # (N,) or (K, N)


class _Fit(NamedTuple):
    """One setting's fit to all the rows. The arrays are (1, K, P)."""

    setting: int
    likelihood: Likelihood
    theta: np.ndarray  # for the centred rows
    free: np.ndarray  # flags on the coefficients that the penalty does not hold at zero or at a bound
    l2: np.ndarray  # the ridge on the free coefficients


class _LeftOut(NamedTuple):
    """The result of leaving out each row in turn, for a group of M settings."""

    settings: list[int]
    log_odds: Array  # (M, K, N), under the fits to all the rows
    shifts: Array  # (M, K, N)
    leverages: Array  # (M, 1, N)


def check_leave_one_out(settings: list[Setting], n_parameters: int) -> None:
    """Raise ValueError, before any work, if the approximation does not apply to one of the settings."""
    for penalty, options, *_ in settings:
        if options.firth or options.loss != "cross_entropy" or not isinstance(penalty.nonsmooth, Lasso | None):
            raise ValueError("cv='loo' is for the cross-entropy with l2, l1 or bounds: use folds, as in cv=5")
        if options.clusters is not None:
            raise ValueError("cv='loo' leaves out one row, and would split clusters: use folds, as in cv=5")
        if not penalty.selects:
            check_hessian_fits(n_parameters, "cv='loo'", "use folds, as in cv=5")


def without_rankings(scores: Scores, request: Request, select: Any) -> Scores:
    """Return the scores that judge each row alone. Raise ValueError if the user asked for one that ranks the rows.

    Leaving out a row lowers the rate of its own class, so a ranking of rows across those fits is far too pessimistic.
    """
    rankings = [name for name in map(name_of, [*as_a_list(request.scores), select]) if name in _RANKINGS]
    if rankings:
        raise ValueError(f"under cv='loo', {rankings[0]} would be far too low: use folds, as in cv=5")
    return Scores(tuple(score for score in scores.each if score.name not in _RANKINGS))


def score_left_out(
    results: Results, shared_data: SharedData, settings: list[Setting], scores: Scores, select: str
) -> tuple[dict[str, np.ndarray], Shifts | None]:
    """Return (each score's name -> its (S, 1) values, the shifts of the setting that is best by `select`).

    A fit has no scores if it is not at an optimum, or if some row's leverage is too high for one step to leave it out.
    """
    rows = as_rows(shared_data.rows)
    table = {name: np.full(results.status.shape, np.nan) for name in scores.names}
    if shared_data.evidence:
        table["log_evidence"] = results.log_evidence

    scored_rows = rows if settings[0].options.score_class_weights else replace(rows, variant=None)
    y, weight = fetch(scored_rows.compute(Rows.labels, in_dtype(scored_rows, scored_rows.dtype)))
    # Only an intercept can rule out a class, so without one no row is treated as the last of its class.
    alone, shift_without_class = _alone_in_class(y, weight * rows.intercept, shared_data.n_classes)
    log_loss = Scores(read_scores(["log_loss"], (), shared_data.n_classes))

    sign = -1 if higher_is_better(select) else 1
    best_rank = (np.inf, 0)  # (the score, signed so that lower is better; the setting, which breaks a tie)
    best_shifts = None
    n_unscored = 0
    centre = rows.typical_row() * rows.intercept
    fits = _fits_at_an_optimum(results, shared_data, settings, centre)
    for group in _leave_out_in_groups(rows.minus(centre), fits):
        shifts = xp.where(alone, shift_without_class, group.shifts) if alone.any() else group.shifts
        z = group.log_odds + shifts
        for name, values in zip(scores.names, scores.of_log_odds(z, y, weight).T, strict=True):
            table[name][group.settings] = values.T
        if alone.any():  # the loss of such a row has no bound, so it is left out, as in a fold that lacks a class
            table["log_loss"][group.settings] = log_loss.of_log_odds(z, y, weight * ~alone)[:, 0]

        too_high = fetch(((group.leverages > _HIGH_LEVERAGE) & ~alone).any((1, 2)))
        for index, shift, unreliable in zip(group.settings, shifts, too_high, strict=True):
            if unreliable:
                n_unscored += 1
                for name in scores.names:
                    table[name][index] = np.nan
            rank = (sign * table[select][index, 0], index)
            if rank < best_rank:
                best_rank = rank
                best_shifts = np.full(shift.shape, np.nan) if unreliable else shift

    if n_unscored:
        warn(
            f"{n_unscored:,} of {len(settings):,} settings have no scores, since a row has a leverage near 1, where "
            "approximate leave-one-out fails. To compare them too, use folds, as in cv=10."
        )
    if best_shifts is None:
        return table, None
    return table, Shifts(best_rank[1], rows_first(fetch(best_shifts)[None]).T)


def shifts_of(
    index: int, results: Results, shared_data: SharedData, settings: list[Setting], scores: Scores
) -> Shifts | None:
    """Return the shifts of the setting at `index`, or None if it has no scores."""
    results_of_setting = Results(*(field[[index]] for field in results))
    _, shifts = score_left_out(results_of_setting, shared_data, [settings[index]], scores, "log_loss")
    return None if shifts is None else shifts._replace(setting=index)


def _alone_in_class(y: np.ndarray, weight: np.ndarray, n_classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return (flags on each row that is the only one of its class, the shift in log odds that rules the class out)."""
    in_class = (likelihood_for(n_classes).indicators(y) > 0) & (weight > 0)
    only = in_class & (in_class.sum(-1, keepdims=True) == 1)
    signs = -only.astype(np.int8) if n_classes > 2 else -np.diff(only.astype(np.int8), axis=1)
    return only.any(1, keepdims=True), np.int16(_NEVER) * signs


def _fits_at_an_optimum(
    results: Results, shared_data: SharedData, settings: list[Setting], centre: np.ndarray
) -> list[_Fit]:
    """Return the fits that converged or stalled, in reverse `walking_order`, so that weak penalties come first."""
    in_the_model = np.append(np.ones(len(centre), bool), shared_data.rows.intercept)
    fits = []
    for index in walking_order(settings)[::-1].tolist():
        if results.status[index, 0] not in (Status.CONVERGED, Status.STALLED):
            continue
        problem = shared_data.task(settings[index]).on(None)
        theta = results.theta[index]
        free = problem.penalty.is_free(theta) & in_the_model
        likelihood = untempered(problem.likelihood)
        fits.append(_Fit(index, likelihood, shift_origin(theta, centre), free, problem.penalty.l2 * free))
    return fits


def _leave_out_in_groups(centred: Rows, fits: list[_Fit]) -> Iterator[_LeftOut]:
    """Yield the result of leaving out each row, for one group of the fits after another.

    A Hessian costs many times as much as a fit along a path, so only the first fit of a group has one. On tall data,
    fits that are near it share a basis in which their Hessians are nearly diagonal, and each measures only its own
    diagonal. The error is of the second order.
    """
    # With a column of ones, even a model with no intercept has the curvature that `_near_the_first` uses as a scale.
    centred = replace(centred, intercept=True)
    while fits:
        first = fits[0]
        rows, columns = _columns_in_use(centred, first)
        n_parameters = rows.outputs * len(columns)
        check_hessian_fits(n_parameters, "cv='loo'", "use folds, as in cv=5, or a stronger l1")
        gram = rows.total(data_hessian, first.likelihood, first.theta[..., columns], gram=n_parameters)[0]

        candidates = fits[: _most_fits_in_a_group(rows, n_parameters)]
        group = _leave_out(rows, columns, _near_the_first(candidates, gram, columns), gram)
        yield group
        fits = [fit for fit in fits if fit.setting not in group.settings]


def _columns_in_use(rows: Rows, fit: _Fit) -> tuple[Rows, np.ndarray]:
    """Return (the rows with only the columns that a fit uses, the indices of those columns in theta).

    If the fit uses half of the columns or more, all are kept. The intercept and the first column are always kept.
    """
    intercept = rows.shape[1]
    in_use = (fit.free | (fit.theta != 0)).any(1)
    columns = np.union1d(np.flatnonzero(in_use), [0, intercept])
    if len(columns) < (intercept + 1) / 2:
        return rows.take_columns(columns[:-1].astype(np.int32)), columns
    return rows, np.arange(intercept + 1)


def _most_fits_in_a_group(rows: Rows, n_parameters: int) -> int:
    """Return how many fits may share a basis. It is 1 unless sharing is both accurate and worth the work."""
    n_rows = rows.shape[0]
    is_accurate = n_rows >= _ROWS_TO_SHARE * n_parameters
    hessian_is_expensive = n_rows >= costs.MULTIPLICATIONS_WORTH_A_SHARED_BASIS / n_parameters**2
    if not (is_accurate and hessian_is_expensive and rows.outputs <= costs.FEW_CLASSES):
        return 1
    return 1 + rows.budget() // (costs.LEAVE_ONE_OUT_BYTES_PER_LOGIT * n_rows * rows.outputs)


def _near_the_first(fits: list[_Fit], gram: np.ndarray, columns: np.ndarray) -> list[_Fit]:
    """Return the first fit, and the other fits that can share its basis.

    `gram` is the Hessian of the first fit's loss in the given `columns`.
    """
    first = fits[0]
    rarest_class_curvature = np.diag(gram).reshape(-1, len(columns))[:, -1].min()  # along that class's intercept
    group = [first]
    for fit in fits[1:]:
        step = fit.theta - first.theta
        uses_other_columns = np.delete(step, columns, -1).any()
        if uses_other_columns or fit.likelihood != first.likelihood or not _penalty_suits(fit, group):
            continue
        step = step[..., columns].ravel()
        if step @ gram @ step < _NEAR * rarest_class_curvature:
            group.append(fit)
    return group


def _penalty_suits(fit: _Fit, group: list[_Fit]) -> bool:
    """Return whether one basis can serve the penalties of a group and of one more fit.

    That holds if they differ only in the scale of l2, or only in that each fit frees a subset of the previous fit's
    coefficients.
    """
    first = group[0]
    last = group[-1]
    same_free = (fit.free == first.free).all() and (last.free == first.free).all()
    if same_free and np.allclose(fit.l2 * last.l2.sum(), last.l2 * fit.l2.sum(), atol=0):
        return True
    same_l2 = (first.l2 * fit.free == fit.l2).all() and (last.l2 * fit.free == fit.l2).all()
    return bool(same_l2 and (fit.free <= last.free).all())


def _leave_out(rows: Rows, columns: np.ndarray, group: list[_Fit], gram: np.ndarray) -> _LeftOut:
    """Leave out each row from each fit of a group, in the basis that follows from the first fit's `gram`."""
    n_parameters = len(gram)
    likelihood = group[0].likelihood
    theta = np.stack([fit.theta for fit in group], 1)[..., columns]  # (1, M, K, P)
    free = np.stack([fit.free for fit in group], 1)[..., columns]
    l2 = np.stack([fit.l2 for fit in group], 1)[..., columns]

    # The first fit has a curvature of 1 along each direction of the basis. Any other fit must measure its curvatures.
    basis, variances = _basis_of_classes(gram, free[0], l2[0], float(np.finfo(rows.dtype).eps))
    directions = contrasts(basis)
    if len(group) > 1:
        of_ridge = l2.reshape(-1, n_parameters) @ basis.reshape(-1, n_parameters).T ** 2
        of_loss = rows.total(curvatures_along, likelihood, theta, directions, gram=n_parameters)[0]
        variances = variances / np.maximum(of_loss + of_ridge, _FLAT)

    by_row = rows.per_row(left_out, likelihood, theta, directions, variances, gram=n_parameters)[0]
    return _LeftOut(
        settings=[fit.setting for fit in group],
        log_odds=by_row[:, : rows.outputs],
        shifts=by_row[:, rows.outputs : -1],
        leverages=by_row[:, -1:],
    )


def _basis_of_classes(gram: np.ndarray, free: np.ndarray, l2: np.ndarray, eps: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the directions of `_basis` as (R, K, P), and its flags, for `free` and `l2` of the shape (M, K, P).

    If a column is free in every class, the mean of its coefficients changes no probability. Helmert's rotation makes
    that mean the first coordinate, which is then left out.
    """
    n_fits, outputs, width = free.shape
    if outputs == 1:
        basis, flags = _basis(gram, free[:, 0], l2[:, 0], eps)
        return basis[:, None], flags
    always_free = free.all((0, 1))
    helmert = scipy.linalg.helmert(outputs, full=True)

    def rotated(rotation: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        by_class = vectors.reshape(-1, outputs, width)
        return np.where(always_free, rotation @ by_class, by_class).reshape(vectors.shape)

    rotated_gram = rotated(helmert, rotated(helmert, gram).T)
    free_without_means = np.concatenate([free[:, :1] & ~always_free, free[:, 1:]], axis=1)
    basis, flags = _basis(rotated_gram, free_without_means.reshape(n_fits, -1), l2.reshape(n_fits, -1), eps)
    return rotated(helmert.T, basis).reshape(-1, outputs, width), flags


def _basis(gram: np.ndarray, free: np.ndarray, l2: np.ndarray, eps: float) -> tuple[np.ndarray, np.ndarray]:
    """Return (R, Q) directions V with V H Vᵀ = I for the first fit, and (M, R) flags on the directions of each fit.

    If all the fits have the same free coefficients, V diag(l2) Vᵀ is diagonal too. Otherwise V is triangular, so that a
    fit with fewer free coefficients uses only the first directions.
    """
    # The first fit's free coefficients, beginning with those that are free in the most fits.
    order = np.argsort(-free.sum(0), kind="stable")[: free[0].sum()]
    hessian = (gram + np.diag(l2[0]))[np.ix_(order, order)]
    units = np.sqrt(nonzero(np.diag(hessian)))
    values, vectors = np.linalg.eigh(hessian / units / units[:, None])
    root = vectors / np.sqrt(np.maximum(values, 30 * eps))
    if (free != free[0]).any():
        root = scipy.linalg.rq(root)[0]
    elif len(free) > 1:
        ridge = root.T * (l2.sum(0)[order] / units**2) @ root
        root = root @ np.linalg.eigh(ridge)[1]
    basis = np.zeros((len(order), len(gram)))
    basis[:, order] = root.T / units
    return basis, free[:, order].astype(float)
