"""Approximate leave-one-out (Rad and Maleki 2020): one Newton step from the fit to all the rows, for each row.

This file finds each setting's inverse Hessian, and scores the rows. `row_steps.py` takes their steps.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.linalg

from jaxlogreg.arrays import Array, in_dtype, nonzero
from jaxlogreg.data.block import rows_first
from jaxlogreg.data.rows import Rows
from jaxlogreg.objective.lasso import Lasso
from jaxlogreg.objective.likelihoods import Likelihood, untempered
from jaxlogreg.objective.params import shift_origin
from jaxlogreg.objective.sums import data_hessian
from jaxlogreg.programs import fetch
from jaxlogreg.scores.held_out import Scores
from jaxlogreg.scores.registry import higher_is_better
from jaxlogreg.solvers.planning import check_hessian_fits
from jaxlogreg.solvers.status import Status
from jaxlogreg.sweeps.batch import Batch
from jaxlogreg.sweeps.path import Results, Setting, walking_order
from jaxlogreg.sweeps.row_steps import FEW_CLASSES, contrasts, curvatures_along, left_out
from jaxlogreg.warning import warn

_HIGH_LEVERAGE = 0.8  # a row that alone decides a weakly penalised coefficient reaches about this
_WORTH_SHARING = 1e8  # multiplications in a Hessian
_ROWS_TO_SHARE = 100  # for each coefficient, so that leverages are small, and their errors smaller still
_FLAT = 0.1  # where the first fit has 1: a direction with less curvature is all but flat, and moves nothing
_NEAR = 0.1  # the mean square difference in log odds within which fits share a Hessian's eigenvectors


def check_leave_one_out(settings: list[Setting], n_parameters: int) -> None:
    for penalty, options, _ in settings:
        if options.firth or options.loss != "cross_entropy" or not isinstance(penalty.nonsmooth, Lasso | None):
            raise ValueError("cv='loo' is for the cross-entropy with l2, l1 or bounds: use folds, as in cv=5")
        if not penalty.selects:
            check_hessian_fits(n_parameters, "cv='loo'", "use folds, as in cv=5")


def score_left_out(
    results: Results, batch: Batch, settings: list[Setting], scores: Scores, select: str
) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
    """Return (name -> (S, 1) scores, how far each row's log odds move at the best setting).

    A fit that is not at an optimum has no scores.
    """
    found = {name: np.full(results.status.shape, np.nan) for name in scores.names}
    found |= {"log_evidence": results.log_evidence} if batch.evidence else {}
    scored = batch.rows if settings[0].options.score_class_weights else replace(batch.rows, variant=None)
    labels, best, shifts = scored.compute(Rows.labels, in_dtype(scored, scored.dtype)), (np.inf, 0), None
    unsure: dict[int, int] = {}  # setting -> its rows of high leverage
    for group, z, shift, leverage in _in_groups(results, batch, settings):
        for name, values in zip(scores.names, scores.of_log_odds(z + shift, *labels).T, strict=True):
            found[name][group] = values.T
        for index, own, high in zip(group, shift, fetch((leverage > _HIGH_LEVERAGE).sum((1, 2))), strict=True):
            unsure |= {index: high} if high else {}
            if (rank := (found[select][index, 0] * (-1 if higher_is_better(select) else 1), index)) < best:
                best, shifts = rank, own
    if unsure:
        which = "the best among them" if best[1] in unsure else "but not the best"
        warn(
            f"In {len(unsure):,} of {len(settings):,} settings, {which}, "
            f"up to {max(unsure.values()):,} rows have a leverage near 1, so approximate leave-one-out is unreliable. "
            "Strengthen the penalty, or use folds, as in cv=10."
        )
    return found, None if shifts is None else rows_first(fetch(shifts)[None]).T


class _Fit(NamedTuple):
    setting: int
    likelihood: Likelihood
    theta: np.ndarray  # (1, K, P), as are these two
    free: np.ndarray
    l2: np.ndarray


def _in_groups(
    results: Results, batch: Batch, settings: list[Setting]
) -> Iterator[tuple[list[int], Array, Array, Array]]:
    """Yield (some settings, their log odds, the shifts, the leverages). The arrays are (M, K or 1, N).

    A Hessian costs many times a fit along a path. So on tall data, near fits share a basis in which
    their Hessians are nearly diagonal, and each measures only its own diagonal. The error is of the second order.
    """
    centre, fits = batch.rows.typical_row() * batch.rows.intercept, []
    every, present = (
        replace(batch.rows.about(centre), intercept=True),
        np.append(np.ones(len(centre), bool), batch.rows.intercept),
    )
    for index in walking_order(settings)[::-1].tolist():
        if results.status[index, 0] in (Status.CONVERGED, Status.STALLED):
            problem, theta = batch.task(settings[index]).on(None), results.theta[index]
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
        shares = rows.outputs <= FEW_CLASSES and n_rows >= max(_ROWS_TO_SHARE * size, _WORTH_SHARING / size**2)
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
