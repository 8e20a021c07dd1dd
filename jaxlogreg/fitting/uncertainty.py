"""Which covariance a fit may have, and its posterior once it has finished."""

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
_MOST_UNASKED = 1000  # parameters, for which "auto" gives a covariance


@dataclass(frozen=True)
class Uncertainty:
    """The covariance that was asked for."""

    sandwich: Sandwich | None  # None for Laplace's
    caveats: list[str]

    @classmethod
    def of(cls, request: Request, dataset: Dataset, penalty: Penalty) -> "Uncertainty | None":
        """Return None if there is to be none. It refuses, before any work, what would mislead or cannot be held."""
        covariance, against_laplace = request.covariance, _against_laplace(dataset)
        n_parameters = math.prod(dataset.class_axis) * (dataset.encoding.n_features + 1)
        if covariance == "auto":
            valid = penalty.is_smooth and request.is_likelihood and not request.patience
            if dataset.clusters is None and not (valid and n_parameters <= _MOST_UNASKED):
                return None
            covariance = "sandwich" if against_laplace else "laplace"
        if covariance is None:
            return None
        if covariance not in COVARIANCES:
            raise ValueError(f"unknown covariance {covariance!r}: use one of {COVARIANCES}")
        if penalty.nonsmooth:
            why = (
                f"after the {penalty.nonsmooth.name} penalty has selected the features"
                if penalty.selects
                else "under bounds"
            )
            raise ValueError(f"a covariance is not valid {why}: use bootstrap, or l2")
        if not request.is_likelihood:
            instead = (
                "a loss with label_smoothing"
                if request.label_smoothing
                else "the squared loss"
                if request.loss == "squared"
                else "your own loss"
            )
            raise ValueError(f"a covariance needs a likelihood, and {instead} is not one")
        if covariance == "laplace" and against_laplace:
            raise ValueError(f"covariance='laplace' {against_laplace}: use covariance='sandwich'")
        check_hessian_fits(n_parameters, "the covariance", "leave it out, or use bootstrap")
        caveats = [] if dataset.clusters is None else few_clusters(dataset.clusters, dataset.observations.weight)
        return cls(_sandwich(dataset) if covariance == "sandwich" else None, caveats)

    def conclude(self, outcome: Outcome, dataset: Dataset, notes: list[str]) -> tuple[Posterior | str, list[str]]:
        """Return (the posterior or the reason that there is none, the fit's `notes` and then its own)."""
        posterior = _posterior(outcome, self.sandwich, dataset)
        if isinstance(posterior, str):
            return posterior, notes or [f"There are no standard errors: {posterior}."]
        if posterior.aliased.any():
            aliased = name_columns(posterior.aliased, dataset.encoding)
            notes = [*notes, f"The fit holds the aliased (collinear) {aliased} at 0, with no standard error."]
        return posterior, notes + self.caveats


def _against_laplace(dataset: Dataset) -> str | None:
    """Return why the objective is not the rows' likelihood, if it is not."""
    if dataset.clusters is not None:
        return "would ignore the clusters"
    if dataset.classes.factors is not None:
        return "would take class weights for counts of rows that were never seen"
    if dataset.sampling_weights:
        return "takes weights for counts of rows, and these are not whole numbers"
    return None


def _sandwich(dataset: Dataset) -> Sandwich:
    """Return the draws that the rows stand for. Only a whole weight on a plain label counts copies."""
    if dataset.clusters is not None:
        return Sandwich(clusters=dataset.clusters)
    counts, factors = dataset.counts, dataset.classes.factors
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
    status = outcome.status
    if status == Status.SEPARATED:
        return "the classes are separated, so the fit has no optimum; use firth=True or l2"
    if status != Status.CONVERGED or outcome.proof is None:
        return f"the fit did not converge ({status.name})"
    task, ending = outcome.proof
    problem, point = task.on(None), ending.point
    # Under a weak penalty a fit can be at its optimum, for all the objective shows, with a curvature that is not.
    if too_flat(ending.curvature, problem.eps).any() and lost_rank_or_faded(task, point, ending.curvature)[1]:
        return (
            f"some rows are nearly separated, and {problem.dtype} rounding hides their curvature; "
            "pass X as float64, or strengthen the penalty"
        )
    hessian = exact_hessian(problem, point.theta)
    if np.any(hessian.flat_columns() & (problem.penalty.l2 > 0)):  # which only rounding has made flat
        return collinearity(hessian.flat_columns(), dataset.encoding).rstrip(".")
    root = covariance_root(problem, point.theta, hessian, task.centre, sandwich)
    evidence, l2 = None, problem.penalty.l2[..., :-1]
    if l2.size and np.all(l2 > 0) and not isinstance(task.problem, FirthProblem):
        evidence = log_evidence(problem, point, hessian).item()
    kind = "laplace" if sandwich is None else "sandwich" if sandwich.clusters is None else "cluster"
    return Posterior(as_params(task, without_aliased(hessian, point.theta)), root @ root.T, kind, evidence, root)
