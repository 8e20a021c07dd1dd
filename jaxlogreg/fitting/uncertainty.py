"""Deciding which covariance a fit may have, and computing its posterior once the fit has finished."""

import math
from dataclasses import dataclass

import numpy as np

from jaxlogreg.fitting.diagnosis import collinearity, name_columns
from jaxlogreg.fitting.outcome import Outcome, as_params
from jaxlogreg.inference.covariance import Sandwich, covariance_root, log_evidence, without_aliased
from jaxlogreg.inference.posterior import Posterior
from jaxlogreg.inputs.dataset import Dataset, few_clusters
from jaxlogreg.inputs.numbers import are_whole
from jaxlogreg.inputs.request import Request
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.solvers.convergence.guards import lost_rank_or_faded, too_flat
from jaxlogreg.solvers.firth import FirthProblem
from jaxlogreg.solvers.planning import check_hessian_fits
from jaxlogreg.solvers.preconditioners.hessian import exact_hessian
from jaxlogreg.solvers.status import Status

COVARIANCES = ("laplace", "sandwich", "auto")
_MOST_PARAMETERS_FOR_AUTO = 1000  # with more, covariance="auto" gives no covariance


@dataclass(frozen=True)
class Uncertainty:
    """The covariance that was asked for."""

    sandwich: Sandwich | None  # None for the Laplace approximation
    caveats: list[str]  # warnings that are given if there turns out to be a posterior

    @classmethod
    def of(cls, request: Request, dataset: Dataset, penalty: Penalty) -> "Uncertainty | None":
        """Return the covariance that the request asks for, or None if the fit is to have none.

        A covariance that would mislead, or that is too large for memory, raises ValueError before any work is done.
        """
        covariance = request.covariance
        against_laplace = _against_laplace(dataset)
        n_parameters = math.prod(dataset.class_axis) * (dataset.encoding.n_features + 1)
        if covariance == "auto":
            valid = penalty.is_smooth and request.is_likelihood and not request.patience
            if dataset.clusters is None and not (valid and n_parameters <= _MOST_PARAMETERS_FOR_AUTO):
                return None
            covariance = "sandwich" if against_laplace else "laplace"
        if covariance is None:
            return None
        if covariance not in COVARIANCES:
            raise ValueError(f"unknown covariance {covariance!r}: use one of {COVARIANCES}")
        _check_objective(request, penalty)
        if covariance == "laplace" and against_laplace:
            raise ValueError(f"covariance='laplace' {against_laplace}: use covariance='sandwich'")
        check_hessian_fits(n_parameters, "the covariance", "leave it out, or use bootstrap")
        caveats = [] if dataset.clusters is None else few_clusters(dataset.clusters, dataset.observations.weight)
        return cls(_sandwich(dataset) if covariance == "sandwich" else None, caveats)

    def conclude(self, outcome: Outcome, dataset: Dataset, notes: list[str]) -> tuple[Posterior | str, list[str]]:
        """Return (the posterior, or the reason that there is none; the fit's `notes`, with any about the posterior)."""
        posterior = _posterior(outcome, self.sandwich, dataset)
        if isinstance(posterior, str):
            return posterior, notes or [f"There are no standard errors: {posterior}."]
        if posterior.aliased.any():
            aliased = name_columns(posterior.aliased, dataset.encoding)
            notes = [*notes, f"The fit holds the aliased (collinear) {aliased} at 0, with no standard error."]
        return posterior, notes + self.caveats


def _check_objective(request: Request, penalty: Penalty) -> None:
    """Raise ValueError unless the objective is a likelihood with a smooth penalty, which any covariance needs."""
    if penalty.nonsmooth:
        after_selection = f"after the {penalty.nonsmooth.name} penalty has selected the features"
        why = after_selection if penalty.selects else "under bounds"
        raise ValueError(f"a covariance is not valid {why}: use bootstrap, or l2")
    if not request.is_likelihood:
        if request.label_smoothing:
            loss = "a loss with label_smoothing"
        elif request.loss == "squared":
            loss = "the squared loss"
        else:
            loss = "your own loss"
        raise ValueError(f"a covariance needs a likelihood, and {loss} is not one: use bootstrap")


def _against_laplace(dataset: Dataset) -> str | None:
    """Return why the Laplace approximation would mislead on these rows, or None if it would not."""
    if dataset.clusters is not None:
        return "would ignore the clusters"
    if dataset.classes.factors is not None:
        return "would take class weights for counts of rows that were never seen"
    if dataset.sampling_weights:
        return "takes weights for counts of rows, and these are not whole numbers"
    return None


def _sandwich(dataset: Dataset) -> Sandwich:
    """Return the sandwich estimator, with the independent draws that the rows stand for.

    A weight counts copies of a row only if it is a whole number and the row's label is a plain class.
    """
    if dataset.clusters is not None:
        return Sandwich(clusters=dataset.clusters)
    counts = dataset.counts
    factors = dataset.classes.factors
    grouped = counts is not None and counts.trials.max() > 1
    if counts and grouped and counts.repeats.max() > 1 and are_whole(counts.repeats):
        raise ValueError(
            "a sandwich cannot take both trials and weights that count copies: repeat the rows, "
            "or for sampling weights make each row its own cluster, with clusters=np.arange(len(y))"
        )
    if grouped or dataset.sampling_weights or dataset.observations.y.dtype.kind == "f":
        return Sandwich()
    return Sandwich(class_factors=np.ones(len(dataset.classes.labels)) if factors is None else factors)


def _posterior(outcome: Outcome, sandwich: Sandwich | None, dataset: Dataset) -> Posterior | str:
    """Return the Gaussian posterior at a fit's optimum, or the reason that there is none."""
    status = outcome.status
    if status == Status.SEPARATED:
        return "the classes are separated, so the fit has no optimum; use firth=True or l2"
    if status != Status.CONVERGED or outcome.proof is None:
        return f"the fit did not converge ({status.name})"
    task, ending = outcome.proof
    problem = task.on(None)
    point = ending.point
    # Under a weak penalty the objective can have converged while the curvature is still far from that at the optimum.
    if too_flat(ending.curvature, problem.eps).any() and lost_rank_or_faded(task, point, ending.curvature)[1]:
        return (
            f"some rows are nearly separated, and {problem.dtype} rounding hides their curvature; "
            "pass X as float64, or strengthen the penalty"
        )
    hessian = exact_hessian(problem, point.theta)
    if np.any(hessian.flat_columns() & (problem.penalty.l2 > 0)):  # only rounding can make a penalised column flat
        return collinearity(hessian.flat_columns(), dataset.encoding).rstrip(".")
    root = covariance_root(problem, point.theta, hessian, task.centre, sandwich)
    evidence = None
    l2 = problem.penalty.l2[..., :-1]
    if l2.size and np.all(l2 > 0) and not isinstance(task.problem, FirthProblem):
        evidence = log_evidence(problem, point, hessian).item()
    if sandwich is None:
        kind = "laplace"
    elif sandwich.clusters is None:
        kind = "sandwich"
    else:
        kind = "cluster"
    mean = as_params(task, without_aliased(hessian, point.theta))
    return Posterior(mean, root @ root.T, kind, evidence, root)
