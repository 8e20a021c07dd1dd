"""Turning the outcome of an exact fit or of a training run into a `Model`, with its statistics and warnings."""

import math
import zlib
from dataclasses import replace
from typing import Any

import numpy as np

from jaxlogreg.data.block import Data
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.sharded import Sharded
from jaxlogreg.data.variant import weigh_classes
from jaxlogreg.fitting.diagnosis import diagnose
from jaxlogreg.fitting.outcome import Outcome
from jaxlogreg.fitting.uncertainty import Uncertainty
from jaxlogreg.inference.posterior import Posterior
from jaxlogreg.inputs.counts import entropy
from jaxlogreg.inputs.dataset import Dataset
from jaxlogreg.interface.warning import warn
from jaxlogreg.model.model import Model
from jaxlogreg.model.predictor import FIRTH, MAXIMUM_LIKELIHOOD, NOT_ASKED, Statistics
from jaxlogreg.objective.bounds import Bounds
from jaxlogreg.objective.likelihoods import Squared
from jaxlogreg.objective.problem import Problem
from jaxlogreg.objective.sums import loss_and_gradient
from jaxlogreg.solvers.dispatch import fit_null_model
from jaxlogreg.solvers.firth import FirthProblem
from jaxlogreg.solvers.status import Status
from jaxlogreg.training.row_loss import RowLoss

_NEGLIGIBLE_DEVIANCE = 1e-4  # a rounding error of this size in the deviance changes no p value


def finish(outcome: Outcome, dataset: Dataset, uncertainty: Uncertainty | None) -> Model:
    """Return the model of a finished fit, and issue its warnings. `dataset.observations` may be only some rows."""
    placement = outcome.data.placement
    params = outcome.params
    if outcome.status == Status.INVALID_INPUT:
        raise ValueError(
            "the objective is not finite at the start: X, a weight, "
            f"a strength or init is too large for {placement.dtype}; rescale it"
        )
    with placement.arithmetic():
        notes = diagnose(outcome, dataset.encoding)
        posterior: Posterior | str = NOT_ASKED
        if uncertainty is not None:
            posterior, notes = uncertainty.conclude(outcome, dataset, notes)
            if isinstance(posterior, Posterior):
                params = posterior.mean
        for note in notes:
            warn(note)
        if isinstance(posterior, Posterior) and np.any(outcome.penalty.l2):
            notes.append(
                "The penalty shrinks the coefficients, "
                "so the intervals are the posterior's and p is not a classical test."
            )
        statistics = _statistics(outcome, dataset, uncertainty is not None, tuple(notes))
    return Model(
        coef=params.coef,
        intercept=params.intercept,
        classes=dataset.classes.labels,
        status=outcome.status,
        steps=outcome.steps,
        objective=outcome.objective,
        statistics=statistics,
        _encoding=dataset.encoding,
        _posterior=posterior,
        best_step=outcome.best_step,
        **outcome.curves._asdict(),
    )


def device_names(data: Data) -> tuple[str, ...]:
    """Return the names of the devices that hold the rows."""
    devices = data.mesh.devices.flat if isinstance(data, Sharded) else [data.placement.device or "cpu"]
    return tuple(map(str, devices))


def null_deviance(class_weights: np.ndarray, intercept: bool) -> float:
    """Return the deviance of the model with no features, for rows that have no offsets.

    It is -2 Σ weight · log(share) over the classes. Without an intercept, all the classes have the same share.
    """
    shares = class_weights / class_weights.sum() if intercept else 1 / len(class_weights)
    return float(-2 * (class_weights * np.log(shares)).sum())


def _statistics(outcome: Outcome, dataset: Dataset, thorough: bool, notes: tuple[str, ...]) -> Statistics:
    """Return the numbers that a model's summary and tests need. If `thorough`, they may cost further passes."""
    data = outcome.data
    penalty = outcome.penalty
    factors = dataset.classes.factors
    class_weights = dataset.classes.totals * (1.0 if factors is None else factors)
    is_likelihood = not isinstance(outcome.likelihood, Squared | RowLoss)

    for_tests = thorough or (penalty.is_smooth and not np.any(penalty.l2))
    loss, problem = _loss_of_the_rows(outcome, dataset, for_tests)
    null = None
    if is_likelihood and dataset.observations.offset is None:
        smoothing = outcome.likelihood.smoothing or 0
        smoothed_weights = class_weights + smoothing * (class_weights.mean() - class_weights)
        null = null_deviance(smoothed_weights, data.intercept)
    elif thorough:  # with offsets there is no formula, so the null model must be fitted
        with problem.data.placement.arithmetic():
            null = 2 * fit_null_model(problem).value.item()

    method, qualifiers = _described(outcome, dataset)
    return Statistics(
        estimate=", ".join([method, *qualifiers]),
        rows=dataset.n_rows,
        weight=math.fsum(dataset.classes.totals),
        intercept=data.intercept,
        n_parameters=_count_parameters(outcome, len(class_weights)),
        **_deviances(2 * loss if is_likelihood else None, null, dataset),
        dropped=dataset.dropped,
        fingerprint=() if qualifiers else _fingerprint(data, dataset),
        device=data.placement.device_kind,
        devices=device_names(data),
        notes=notes,
        counts=dataset.counts is not None,
        sampling_weights=dataset.sampling_weights,
        deviance_error=4 * problem.eps * abs(loss),
        offset=dataset.observations.offset is not None,
        objective_weight=class_weights.sum().item() / outcome.divisor,
    )


def _count_parameters(outcome: Outcome, n_classes: int) -> int:
    """Return the number of free parameters. Aliased coefficients, and those that a penalty holds, do not count."""
    n_contrasts = n_classes - 1
    n_intercepts = n_contrasts if outcome.data.intercept else 0
    if not outcome.penalty.is_smooth:
        return int(outcome.penalty.is_free(outcome.params.coef).sum()) + n_intercepts
    n_aliased = 0
    if outcome.proof and outcome.status == Status.CONVERGED:
        curvature = outcome.proof.ending.curvature
        # The nullity of a Hessian counts parameters. That of any other preconditioner counts columns.
        n_aliased = curvature.nullity.item() * (1 if curvature.is_hessian else n_contrasts)
    return n_contrasts * outcome.data.shape[1] - n_aliased + n_intercepts


def _loss_of_the_rows(outcome: Outcome, dataset: Dataset, for_tests: bool) -> tuple[float, Problem]:
    """Return (the loss summed over the rows, the problem in whose dtype it was summed).

    With `for_tests`, the loss is summed again in float64 if its rounding error could change a p value.
    """
    if outcome.proof is None:
        return outcome.loss, Problem(outcome.data, outcome.likelihood, outcome.penalty)
    task, ending = outcome.proof
    problem = task.on(None)
    if for_tests and problem.eps * outcome.loss > _NEGLIGIBLE_DEVIANCE and isinstance(problem.data, Rows):
        rows = dataset.weighted().exactly_beside(problem.data)
        if rows.placement.on_host:  # one pass does not repay compiling, so it runs in NumPy
            rows = replace(rows, placement=replace(rows.placement, device=None))
        problem = replace(problem, data=rows)
    if problem.eps == task.problem.eps and not isinstance(task.problem, FirthProblem):
        return outcome.loss, problem
    with problem.data.placement.arithmetic():
        loss = problem.data.total(loss_and_gradient, problem.likelihood, ending.point.theta)[0]
    return loss.item(), problem


def _described(outcome: Outcome, dataset: Dataset) -> tuple[str, list[str]]:
    """Return the estimate in words: (its method, whatever sets it apart from plain maximum likelihood)."""
    penalty = outcome.penalty
    likelihood = outcome.likelihood
    strengths = {"l2": penalty.l2}
    if penalty.nonsmooth:
        strengths[penalty.nonsmooth.name] = penalty.strength
    penalties = [_strength(name, np.ravel(values)) for name, values in strengths.items() if np.any(values)]

    qualifiers = list(penalties)
    if isinstance(penalty.nonsmooth, Bounds):
        qualifiers.append("within bounds")
    if qualifiers and outcome.divisor != 1:
        qualifiers.append("on the mean loss")
    if dataset.classes.factors is not None:
        qualifiers.append("class weights")
    if isinstance(likelihood, RowLoss):
        return "a loss of your own", qualifiers
    if likelihood.smoothing:
        qualifiers.append(f"label smoothing {likelihood.smoothing:g}")

    if outcome.proof and isinstance(outcome.proof.task.problem, FirthProblem):
        return FIRTH, qualifiers
    if isinstance(likelihood, Squared):
        return "least squares", qualifiers
    method = "MAP estimate" if penalties else MAXIMUM_LIKELIHOOD
    return method, qualifiers


def _strength(name: str, values: np.ndarray) -> str:
    """Return a penalty's strength in words, or the range of its strengths if they differ between coefficients."""
    return f"{name} = {values[0]:g}" if np.ptp(values) == 0 else f"{name} from {values.min():g} to {values.max():g}"


def _deviances(deviance: float | None, null: float | None, dataset: Dataset) -> dict[str, Any]:
    """Return the deviance, the null deviance and the log likelihood, as fields of `Statistics`.

    Under `trials`, deviances are measured from the model that fits each row exactly, as R's glm measures them.
    """
    if deviance is None or dataset.counts is None:
        return {"deviance": deviance, "null_deviance": null, "log_likelihood": deviance and -deviance / 2}
    y, weight = weigh_classes(dataset.counts.proportions, dataset.counts.weight, dataset.classes.factors)
    saturated = 2 * float(weight @ entropy(y))
    return {
        "deviance": max(deviance - saturated, 0.0),
        "null_deviance": null and max(null - saturated, 0.0),
        "log_likelihood": dataset.counts.log_arrangements() - deviance / 2,
    }


def _fingerprint(data: Data, dataset: Dataset) -> tuple[int, ...]:
    """Return checksums of the labels, the weights and the dropped rows, or () if the rows are not all on the host."""
    rows = dataset.observations
    if not data.in_memory or isinstance(data, Sharded) or not isinstance(rows.y, np.ndarray):
        return ()
    weight = None if rows.weight is None or (rows.weight == 1).all() else rows.weight
    kept = dataset.kept if dataset.dropped else None
    return tuple(0 if part is None else zlib.crc32(np.ascontiguousarray(part).data) for part in (rows.y, weight, kept))
