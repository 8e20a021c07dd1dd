"""From a finished run to a `Model`."""

import math
import zlib
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from jaxlogreg.data.block import Data
from jaxlogreg.data.observations import ModelSpec
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.sharded import Sharded
from jaxlogreg.data.variant import weigh_classes
from jaxlogreg.fitting.diagnosis import diagnose
from jaxlogreg.fitting.uncertainty import Uncertainty, as_reported
from jaxlogreg.inference.posterior import Posterior
from jaxlogreg.inputs.counts import entropy
from jaxlogreg.inputs.dataset import Dataset
from jaxlogreg.model.model import Model
from jaxlogreg.model.predictor import FIRTH, MAXIMUM_LIKELIHOOD, NOT_ASKED, Statistics
from jaxlogreg.objective.bounds import Bounds
from jaxlogreg.objective.likelihoods import Squared
from jaxlogreg.objective.problem import Problem
from jaxlogreg.solvers.dispatch import fit_null_model
from jaxlogreg.solvers.firth import FirthProblem
from jaxlogreg.solvers.history import curves
from jaxlogreg.solvers.state import State
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task
from jaxlogreg.warning import warn

_NEGLIGIBLE_DEVIANCE = 1e-4  # of rounding error: it moves no p value


def check_valid(task: Task, state: State) -> None:
    """For a run whose input has been found finite."""
    if state.verdict.status == Status.INVALID_INPUT:
        raise ValueError(
            "the objective is not finite at the start: X, a weight, "
            f"a strength or init is too large for {task.problem.dtype}; rescale it"
        )


def finish(task: Task, state: State, dataset: Dataset, uncertainty: Uncertainty | None) -> Model:
    """`dataset.observations` may be only a part of the rows."""
    point = state.point
    status, steps = Status(state.verdict.status.item()), state.steps.item()
    params = as_reported(task, point.theta)
    notes = diagnose(task, state, dataset.encoding)
    posterior: Posterior | str = NOT_ASKED
    if uncertainty is not None:
        posterior, notes = uncertainty.conclude(task, state, dataset, notes)
        params = posterior.mean if isinstance(posterior, Posterior) else params
    for note in notes:
        warn(note)
    if isinstance(posterior, Posterior) and np.any(task.implied_penalty.l2[..., :-1]):
        notes.append(
            "The penalty shrinks the coefficients, so the intervals are the posterior's and p is not a classical test."
        )
    history = validation_history = None
    if state.history is not None:
        entries = np.asarray(state.history)[0, : steps // task.recording.every + 1]
        history, validation_history = curves(entries, task.recording.names)
    return Model(
        coef=params.coef,
        intercept=params.intercept,
        classes=dataset.classes.labels,
        status=status,
        steps=steps,
        objective=(point.value / task.divisor).item(),
        history=history,
        statistics=_statistics(task, state, dataset, uncertainty is not None, tuple(notes)),
        _encoding=dataset.encoding,
        _posterior=posterior,
        validation_history=validation_history,
        best_step=state.best and state.best.step.item(),
    )


def device_names(data: Data) -> tuple[str, ...]:
    devices = data.mesh.devices.flat if isinstance(data, Sharded) else [data.placement.device or "cpu"]
    return tuple(map(str, devices))


def null_deviance(class_weights: np.ndarray, intercept: bool) -> float:
    """Where there are no offsets."""
    shares = class_weights / class_weights.sum() if intercept else 1 / len(class_weights)
    return float(-2 * (class_weights * np.log(shares)).sum())


def _statistics(task: Task, state: State, dataset: Dataset, thorough: bool, notes: tuple[str, ...]) -> Statistics:
    point, preconditioner, converged = state.point, state.preconditioner, state.verdict.status == Status.CONVERGED
    problem, penalty = task.problem, task.problem.penalty
    firth, squared = isinstance(problem, FirthProblem), isinstance(problem.likelihood, Squared)
    factors, intercept = dataset.classes.factors, problem.data.intercept
    class_weights = dataset.classes.totals * (1.0 if factors is None else factors)
    plain, for_tests = task.on(None), thorough or (penalty.is_smooth and not np.any(penalty.l2))
    if for_tests and not task.plan.every_step and problem.eps * point.value > _NEGLIGIBLE_DEVIANCE:
        plain = _in_float64(plain, task, dataset)
    with plain.data.placement.arithmetic() if plain.eps < problem.eps else nullcontext():
        again = firth or plain.eps < problem.eps
        value = replace(plain, penalty=penalty).evaluate(point.theta).value if again else point.value
    deviance = None if squared else 2 * (value - penalty.value(point.theta)).item()
    null = None
    if not squared and dataset.observations.offset is None:
        smoothing = problem.likelihood.smoothing or 0
        null = null_deviance(class_weights + smoothing * (class_weights.mean() - class_weights), intercept)
    elif thorough:  # with offsets it takes a fit of its own
        with plain.data.placement.arithmetic():
            null = 2 * fit_null_model(plain).value.item()

    sets, width = len(class_weights) - 1, problem.data.shape[1]
    aliased = preconditioner.nullity.item() * (1 if preconditioner.is_hessian else sets) if converged else 0
    n_coefficients = sets * width - aliased if penalty.is_smooth else int(penalty.is_free(point.theta)[..., :-1].sum())
    strengths = {"l2": task.implied_penalty.l2} | (
        {penalty.nonsmooth.name: penalty.strength} if penalty.nonsmooth else {}
    )
    terms = [
        _strength(name, (values / task.divisor)[0, 0, :-1])
        for name, values in strengths.items()
        if values[..., :-1].any()
    ]
    method = "MAP estimate" if terms else MAXIMUM_LIKELIHOOD
    terms += ["within bounds"] * isinstance(penalty.nonsmooth, Bounds)
    terms += ["on the mean loss"] * bool(terms and task.divisor != 1)
    terms += ["class weights"] * (dataset.classes.factors is not None)
    terms += [f"label smoothing {problem.likelihood.smoothing or 0:g}"] * bool(problem.likelihood.smoothing)
    if firth or squared:
        method = FIRTH if firth else "least squares"
    return Statistics(
        estimate=", ".join([method, *terms]),
        rows=dataset.n_rows,
        weight=math.fsum(dataset.classes.totals),
        intercept=intercept,
        n_parameters=n_coefficients + sets * intercept,
        **_deviances(deviance, null, dataset),
        dropped=dataset.dropped,
        fingerprint=() if terms else _fingerprint(task, dataset),
        device=problem.data.placement.device_kind,
        devices=device_names(problem.data),
        notes=notes,
        counts=dataset.counts is not None,
        sampling_weights=dataset.sampling_weights,
        deviance_error=4 * plain.eps * abs(value).item(),
        offset=dataset.observations.offset is not None,
        history_every=task.recording.every,
        objective_weight=(class_weights.sum() / task.divisor).item(),
    )


def _in_float64(problem: Problem, task: Task, dataset: Dataset) -> Problem:
    """Return the problem with sums in the device's widest float, if its rows are in one place."""
    if not isinstance(rows := problem.data, Rows):
        return problem
    spec = ModelSpec(rows.placement.widest(), len(dataset.classes.labels), rows.intercept)
    if rows.placement.on_host:  # one pass does not repay compiling
        spec = replace(spec, placement=replace(spec.placement, device=None))
    with spec.placement.arithmetic():
        return replace(problem, data=dataset.weighted().place(spec).about(np.asarray(task.centre, float)))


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


def _fingerprint(task: Task, dataset: Dataset) -> tuple[int, ...]:
    """Checksums of the labels and weights, and of which rows were dropped, where those are at hand."""
    rows = dataset.observations
    if not (task.problem.data.in_memory and isinstance(rows.y, np.ndarray)) or isinstance(task.problem.data, Sharded):
        return ()
    weight = None if rows.weight is None or (rows.weight == 1).all() else rows.weight
    parts = rows.y, weight, dataset.kept if dataset.dropped else None
    return tuple(0 if part is None else zlib.crc32(np.ascontiguousarray(part).data) for part in parts)
