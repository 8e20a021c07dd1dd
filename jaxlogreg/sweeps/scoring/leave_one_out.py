"""Approximate leave-one-out (Rad and Maleki 2020): one Newton step from the fit to all the rows, for each row.

This file finds each setting's inverse Hessian, and scores the rows. `row_steps.py` takes their steps.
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
from jaxlogreg.scores.registry import higher_is_better, name_of, read_scores
from jaxlogreg.solvers.planning import check_hessian_fits
from jaxlogreg.solvers.results import Results
from jaxlogreg.solvers.status import Status
from jaxlogreg.sweeps.scoring.row_steps import contrasts, curvatures_along, left_out
from jaxlogreg.sweeps.settings import Setting, walking_order
from jaxlogreg.sweeps.shared_data import SharedData

_HIGH_LEVERAGE = 0.8  # a row that alone decides a weakly penalised coefficient reaches about this
_NEVER = 700  # log odds against a class that a fit has not seen
_RANKINGS = ("roc_auc", "average_precision")
_ROWS_TO_SHARE = 100  # for each coefficient, so that leverages are small, and their errors smaller still
_FLAT = 0.1  # where the first fit has 1: a direction with less curvature is all but flat, and moves nothing
_NEAR = 0.1  # the mean square difference in log odds within which fits share a Hessian's eigenvectors


class Shifts(NamedTuple):
    """How far each row's log odds move when it is left out of one setting's fit."""

    setting: int
    by_row: np.ndarray  # (N,) or (K, N)


def check_leave_one_out(settings: list[Setting], n_parameters: int) -> None:
    for penalty, options, *_ in settings:
        if options.firth or options.loss != "cross_entropy" or not isinstance(penalty.nonsmooth, Lasso | None):
            raise ValueError("cv='loo' is for the cross-entropy with l2, l1 or bounds: use folds, as in cv=5")
        if options.clusters is not None:
            raise ValueError("cv='loo' leaves out one row, and would split clusters: use folds, as in cv=5")
        if not penalty.selects:
            check_hessian_fits(n_parameters, "cv='loo'", "use folds, as in cv=5")


def without_rankings(scores: Scores, request: Request, select: Any) -> Scores:
    """Return the scores that judge each row alone.

    A row's absence lowers its own class's rate, so to rank rows that different fits predict is far too harsh.
    """
    asked = request.scores if np.iterable(request.scores) and not isinstance(request.scores, str) else [request.scores]
    for name in {name_of(each) for each in [*asked, select]}.intersection(_RANKINGS):
        raise ValueError(f"under cv='loo', {name} would be far too low: use folds, as in cv=5")
    return Scores(tuple(score for score in scores.each if score.name not in _RANKINGS))


def score_left_out(
    results: Results, shared_data: SharedData, settings: list[Setting], scores: Scores, select: str
) -> tuple[dict[str, np.ndarray], Shifts | None]:
    """Return (name -> (S, 1) scores, the shifts of a setting that has the best score).

    A fit has no scores if it is not at an optimum, or if some row's leverage is too high for one step to leave it out.
    """
    found = {name: np.full(results.status.shape, np.nan) for name in scores.names}
    found |= {"log_evidence": results.log_evidence} if shared_data.evidence else {}
    scored = as_rows(shared_data.rows)
    scored = scored if settings[0].options.score_class_weights else replace(scored, variant=None)
    y, weight = fetch(scored.compute(Rows.labels, in_dtype(scored, scored.dtype)))
    alone, without_class = _alone_in_class(y, weight * shared_data.rows.intercept, shared_data.n_classes)
    loss_alone = Scores(read_scores(["log_loss"], (), shared_data.n_classes))
    best, shifts, unscored = (np.inf, 0), None, 0
    for group, z, shift, leverage in _in_groups(results, shared_data, settings):
        shift = xp.where(alone, without_class, shift) if alone.any() else shift
        for name, values in zip(scores.names, scores.of_log_odds(z + shift, y, weight).T, strict=True):
            found[name][group] = values.T
        if alone.any():  # as in a fold that lacks a class, whose loss has no bound
            found["log_loss"][group] = loss_alone.of_log_odds(z + shift, y, weight * ~alone)[:, 0]
        too_high = fetch(((leverage > _HIGH_LEVERAGE) & ~alone).any((1, 2)))
        unscored += int(too_high.sum())
        for index, own, unreliable in zip(group, shift, too_high, strict=True):
            for name in scores.names if unreliable else ():
                found[name][index] = np.nan
            if (rank := (found[select][index, 0] * (-1 if higher_is_better(select) else 1), index)) < best:
                best, shifts = rank, np.full(own.shape, np.nan) if unreliable else own
    if unscored:
        warn(
            f"{unscored:,} of {len(settings):,} settings have no scores, since a row has a leverage near 1, where "
            "approximate leave-one-out fails. To compare them too, use folds, as in cv=10."
        )
    return found, None if shifts is None else Shifts(best[1], rows_first(fetch(shifts)[None]).T)


def shifts_of(
    index: int, results: Results, shared_data: SharedData, settings: list[Setting], scores: Scores
) -> Shifts | None:
    """Return the shifts of one setting."""
    alone = Results(*(field[[index]] for field in results))
    shifts = score_left_out(alone, shared_data, [settings[index]], scores, "log_loss")[1]
    return shifts and shifts._replace(setting=index)


def _alone_in_class(y: np.ndarray, weight: np.ndarray, n_classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return (flags on each row that is all of its class, the shift in log odds that rules that class out)."""
    members = (likelihood_for(n_classes).indicators(y) > 0) & (weight > 0)
    only = members & (members.sum(-1, keepdims=True) == 1)
    signs = -only.astype(np.int8) if n_classes > 2 else -np.diff(only.astype(np.int8), axis=1)
    return only.any(1, keepdims=True), np.int16(_NEVER) * signs


class _Fit(NamedTuple):
    setting: int
    likelihood: Likelihood
    theta: np.ndarray  # (1, K, P), as are these two
    free: np.ndarray
    l2: np.ndarray


def _in_groups(
    results: Results, shared_data: SharedData, settings: list[Setting]
) -> Iterator[tuple[list[int], Array, Array, Array]]:
    """Yield (some settings, their log odds, the shifts, the leverages). The arrays are (M, K or 1, N).

    A Hessian costs many times a fit along a path. So on tall data, near fits share a basis in which
    their Hessians are nearly diagonal, and each measures only its own diagonal. The error is of the second order.
    """
    centre, fits = shared_data.rows.typical_row() * shared_data.rows.intercept, []
    every, present = (
        replace(as_rows(shared_data.rows).about(centre), intercept=True),
        np.append(np.ones(len(centre), bool), shared_data.rows.intercept),
    )
    for index in walking_order(settings)[::-1].tolist():
        if results.status[index, 0] in (Status.CONVERGED, Status.STALLED):
            problem, theta = shared_data.task(settings[index]).on(None), results.theta[index]
            free = problem.penalty.is_free(theta) & present
            fits.append(
                _Fit(
                    index, untempered(problem.likelihood), shift_origin(theta, centre), free, problem.penalty.l2 * free
                )
            )
    while fits:
        first, rows = fits[0], every
        columns = np.union1d(np.flatnonzero((first.free | (first.theta != 0)).any(1)), [0, len(centre)])
        if len(columns) < len(present) / 2:
            rows = every.take_columns(columns[:-1].astype(np.int32))
        else:
            columns = np.arange(len(present))
        n_rows, size = rows.shape[0], rows.outputs * len(columns)
        check_hessian_fits(size, "cv='loo'", "use folds, as in cv=5, or a stronger l1")
        gram = rows.total(data_hessian, first.likelihood, first.theta[..., columns], gram=size)[0]
        shares = rows.outputs <= costs.FEW_CLASSES and n_rows >= max(
            _ROWS_TO_SHARE * size, costs.MULTIPLICATIONS_WORTH_A_SHARED_BASIS / size**2
        )
        group = _near(fits[: 1 + shares * rows.placement.budget // (64 * n_rows * rows.outputs)], gram, columns)

        theta, free, l2 = (np.stack(parts, 1)[..., columns] for parts in zip(*(fit[2:] for fit in group), strict=True))
        basis, variances = _basis_of_classes(gram, free[0], l2[0], float(np.finfo(rows.dtype).eps))
        model = first.likelihood, theta, contrasts(basis)
        if len(group) > 1:
            of_ridge = l2.reshape(-1, size) @ basis.reshape(-1, size).T ** 2
            curvatures = rows.total(curvatures_along, *model, gram=size)[0] + of_ridge
            variances = variances / np.maximum(curvatures, _FLAT)
        found, done = rows.per_row(left_out, *model, variances, gram=size)[0], [fit.setting for fit in group]
        yield done, found[:, : rows.outputs], found[:, rows.outputs : -1], found[:, -1:]
        fits = [fit for fit in fits if fit.setting not in done]


def _near(fits: list[_Fit], gram: np.ndarray, columns: np.ndarray) -> list[_Fit]:
    """Return the first, and those that differ from it a little: in the scale of l2, or else by fewer free columns."""
    group, curvature = fits[:1], np.diag(gram).reshape(-1, len(columns))[:, -1].min()  # the rarest class's intercept
    for fit in fits[1:]:
        first, last = group[0], group[-1]
        step = fit.theta - first.theta
        inside = step[..., columns].ravel()
        rescaled = (
            np.allclose(fit.l2 * last.l2.sum(), last.l2 * fit.l2.sum(), atol=0) and (fit.free == first.free).all()
        )
        nested = (fit.free <= last.free).all() and all((each.l2 * fit.free == fit.l2).all() for each in (first, last))
        alike = (nested or (rescaled and (last.free == first.free).all())) and fit.likelihood == first.likelihood
        if alike and not np.delete(step, columns, -1).any() and inside @ gram @ inside < _NEAR * curvature:
            group.append(fit)
    return group


def _basis_of_classes(gram: np.ndarray, free: np.ndarray, l2: np.ndarray, eps: float) -> tuple[np.ndarray, np.ndarray]:
    """Return `_basis` as (R, K, P), for `free` and `l2` of (M, K, P).

    Where a column is free in every class, their mean changes no probability. It is rotated apart, and left out.
    """
    _, outputs, width = free.shape
    if outputs == 1:
        basis, flags = _basis(gram, free[:, 0], l2[:, 0], eps)
        return basis[:, None], flags
    everywhere, helmert = free.all((0, 1)), scipy.linalg.helmert(outputs, full=True)

    def rotated(rotation: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        by_class = vectors.reshape(-1, outputs, width)
        return np.where(everywhere, rotation @ by_class, by_class).reshape(vectors.shape)

    free = np.concatenate([free[:, :1] & ~everywhere, free[:, 1:]], axis=1).reshape(len(free), -1)
    basis, flags = _basis(rotated(helmert, rotated(helmert, gram).T), free, l2.reshape(free.shape), eps)
    return rotated(helmert.T, basis).reshape(-1, outputs, width), flags


def _basis(gram: np.ndarray, free: np.ndarray, l2: np.ndarray, eps: float) -> tuple[np.ndarray, np.ndarray]:
    """Return (R, Q) directions V with V H Vᵀ = I for the first fit, and (M, R) flags on those that each fit may take.

    Where all have the same free columns, V diag(l2) Vᵀ is diagonal too. Otherwise V is triangular.
    """
    order = np.argsort(-free.sum(0), kind="stable")[: free[0].sum()]
    hessian = (gram + np.diag(l2[0]))[np.ix_(order, order)]
    units = np.sqrt(nonzero(np.diag(hessian)))
    values, vectors = np.linalg.eigh(hessian / units / units[:, None])
    root = vectors / np.sqrt(np.maximum(values, 30 * eps))
    if (free != free[0]).any():
        root = scipy.linalg.rq(root)[0]
    elif len(free) > 1:
        root = root @ np.linalg.eigh(root.T * (l2.sum(0)[order] / units**2) @ root)[1]
    basis = np.zeros((len(order), len(gram)))
    basis[:, order] = root.T / units
    return basis, 1.0 * free[:, order]
