"""From a finished run to a `Model`."""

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

_NEGLIGIBLE_DEVIANCE = 1e-4  # of rounding error: it moves no p value


def finish(outcome: Outcome, dataset: Dataset, uncertainty: Uncertainty | None) -> Model:
    """Return the model, and give its warnings. `dataset.observations` may be only a part of the rows."""
    placement, params = outcome.data.placement, outcome.params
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
            params = posterior.mean if isinstance(posterior, Posterior) else params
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
    devices = data.mesh.devices.flat if isinstance(data, Sharded) else [data.placement.device or "cpu"]
    return tuple(map(str, devices))


def null_deviance(class_weights: np.ndarray, intercept: bool) -> float:
    """Where there are no offsets."""
    shares = class_weights / class_weights.sum() if intercept else 1 / len(class_weights)
    return float(-2 * (class_weights * np.log(shares)).sum())


def _statistics(outcome: Outcome, dataset: Dataset, thorough: bool, notes: tuple[str, ...]) -> Statistics:
    data, penalty, likelihood = outcome.data, outcome.penalty, outcome.likelihood
    factors, is_likelihood = dataset.classes.factors, not isinstance(likelihood, Squared | RowLoss)
    class_weights = dataset.classes.totals * (1.0 if factors is None else factors)
    for_tests = thorough or (penalty.is_smooth and not np.any(penalty.l2))
    loss, plain = _loss_of_the_rows(outcome, dataset, for_tests)
    null = None
    if is_likelihood and dataset.observations.offset is None:
        smoothing = likelihood.smoothing or 0
        null = null_deviance(class_weights + smoothing * (class_weights.mean() - class_weights), data.intercept)
    elif thorough:  # with offsets it takes a fit of its own
        with plain.data.placement.arithmetic():
            null = 2 * fit_null_model(plain).value.item()

    sets, aliased = len(class_weights) - 1, 0
    if outcome.proof and outcome.status == Status.CONVERGED:
        curvature = outcome.proof.ending.curvature
        aliased = curvature.nullity.item() * (1 if curvature.is_hessian else sets)
    n_coefficients = (
        sets * data.shape[1] - aliased if penalty.is_smooth else int(penalty.is_free(outcome.params.coef).sum())
    )
    method, terms = _described(outcome, dataset)
    return Statistics(
        estimate=", ".join([method, *terms]),
        rows=dataset.n_rows,
        weight=math.fsum(dataset.classes.totals),
        intercept=data.intercept,
        n_parameters=n_coefficients + sets * data.intercept,
        **_deviances(2 * loss if is_likelihood else None, null, dataset),
        dropped=dataset.dropped,
        fingerprint=() if terms else _fingerprint(data, dataset),
        device=data.placement.device_kind,
        devices=device_names(data),
        notes=notes,
        counts=dataset.counts is not None,
        sampling_weights=dataset.sampling_weights,
        deviance_error=4 * plain.eps * abs(loss),
        offset=dataset.observations.offset is not None,
        history_every=outcome.history_every,
        objective_weight=class_weights.sum().item() / outcome.divisor,
    )


def _loss_of_the_rows(outcome: Outcome, dataset: Dataset, for_tests: bool) -> tuple[float, Problem]:
    """Return the sum over rows, and the problem in whose dtype it was summed: float64, if a test could tell."""
    if outcome.proof is None:
        return outcome.loss, Problem(outcome.data, outcome.likelihood, outcome.penalty)
    (task, ending), plain = outcome.proof, outcome.proof.task.on(None)
    if for_tests and plain.eps * outcome.loss > _NEGLIGIBLE_DEVIANCE and isinstance(plain.data, Rows):
        rows = dataset.weighted().exactly_beside(plain.data)
        in_numpy = replace(rows.placement, device=None)  # one pass does not repay compiling
        plain = replace(plain, data=replace(rows, placement=in_numpy) if rows.placement.on_host else rows)
    if plain.eps == task.problem.eps and not isinstance(task.problem, FirthProblem):
        return outcome.loss, plain
    with plain.data.placement.arithmetic():
        return plain.data.total(loss_and_gradient, plain.likelihood, ending.point.theta)[0].item(), plain


def _described(outcome: Outcome, dataset: Dataset) -> tuple[str, list[str]]:
    """Return the estimate in words: its method, and whatever sets it apart from plain maximum likelihood."""
    penalty, likelihood = outcome.penalty, outcome.likelihood
    strengths = {"l2": penalty.l2} | ({penalty.nonsmooth.name: penalty.strength} if penalty.nonsmooth else {})
    terms = [_strength(name, np.ravel(values)) for name, values in strengths.items() if np.any(values)]
    method = "MAP estimate" if terms else MAXIMUM_LIKELIHOOD
    terms += ["within bounds"] * isinstance(penalty.nonsmooth, Bounds)
    terms += ["on the mean loss"] * bool(terms and outcome.divisor != 1)
    terms += ["class weights"] * (dataset.classes.factors is not None)
    if isinstance(likelihood, RowLoss):
        return "a loss of your own", terms
    terms += [f"label smoothing {likelihood.smoothing or 0:g}"] * bool(likelihood.smoothing)
    if outcome.proof and isinstance(outcome.proof.task.problem, FirthProblem):
        return FIRTH, terms
    return "least squares" if isinstance(likelihood, Squared) else method, terms


def _strength(name: str, values: np.ndarray) -> str:
    return f"{name} = {values[0]:g}" if np.ptp(values) == 0 else f"{name} from {values.min():g} to {values.max():g}"


def _deviances(deviance: float | None, null: float | None, dataset: Dataset) -> dict[str, Any]:
    """Under `trials` they are measured from the model that fits each row exactly, as R's glm measures them."""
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
    """Checksums of the labels and weights, and of which rows were dropped, where those are at hand."""
    rows = dataset.observations
    if not (data.in_memory and isinstance(rows.y, np.ndarray)) or isinstance(data, Sharded):
        return ()
    weight = None if rows.weight is None or (rows.weight == 1).all() else rows.weight
    parts = rows.y, weight, dataset.kept if dataset.dropped else None
    return tuple(0 if part is None else zlib.crc32(np.ascontiguousarray(part).data) for part in parts)
