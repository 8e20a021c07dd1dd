"""Which covariance a fit may have, and its posterior once it has finished."""

import math
from dataclasses import dataclass

import numpy as np

from jaxlogreg.fitting.diagnosis import collinearity, doubts_about_errors, name_columns
from jaxlogreg.fitting.solve import reported
from jaxlogreg.inference.covariance import covariance_of, log_evidence, without_aliased
from jaxlogreg.inference.posterior import Posterior
from jaxlogreg.inputs.dataset import Dataset, few_clusters
from jaxlogreg.inputs.request import Request
from jaxlogreg.objective.params import Params, from_theta
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.problem import Point
from jaxlogreg.solvers.firth import FirthProblem
from jaxlogreg.solvers.planning import check_hessian_fits
from jaxlogreg.solvers.preconditioners.hessian import exact_hessian
from jaxlogreg.solvers.state import State
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task

COVARIANCES = ("laplace", "sandwich", "auto")
_MOST_UNASKED = 1000  # parameters, for which "auto" gives a covariance


@dataclass(frozen=True)
class Uncertainty:
    """The covariance that was asked for."""

    kind: str
    clusters: np.ndarray | None
    caveats: list[str]

    @classmethod
    def of(cls, request: Request, dataset: Dataset, penalty: Penalty) -> "Uncertainty | None":
        """Refuses, before any work is done, what would mislead or cannot be held."""
        covariance, clusters = request.covariance, request.clusters
        if clusters is not None and covariance != "sandwich":
            raise ValueError("clusters needs covariance='sandwich'")
        n_parameters = math.prod(dataset.class_axis) * (dataset.encoding.n_features + 1)
        if covariance == "auto":
            valid = penalty.is_smooth and request.is_likelihood and dataset.classes.factors is None
            covariance = "laplace" if valid and not request.patience and n_parameters <= _MOST_UNASKED else None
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
            instead = "a loss with label_smoothing" if request.label_smoothing else "the squared loss"
            raise ValueError(f"a covariance needs a likelihood, and {instead} is not one")
        check_hessian_fits(n_parameters, "the covariance", "leave it out, or use bootstrap")
        if dataset.clusters is None:
            return cls(covariance, None, [])
        return cls("cluster", dataset.clusters, few_clusters(dataset.clusters, dataset.observations.weight))

    def conclude(
        self, task: Task, state: State, dataset: Dataset, notes: list[str]
    ) -> tuple[Posterior | str, list[str]]:
        """Return (the posterior or the reason that there is none, the fit's `notes` and then its own)."""
        posterior = _posterior(task, state.point, Status(state.verdict.status.item()), self, dataset)
        notes = notes + _caveats(posterior, dataset, warned=bool(notes)) + self.caveats
        return posterior, notes + (doubts_about_errors(task, state) if isinstance(posterior, Posterior) else [])


def as_reported(task: Task, theta: np.ndarray) -> Params:
    """Return one fit's parameters as users have them, for the rows before they were centred."""
    coef, intercept = from_theta(reported(theta, task.centre, task.problem.penalty)[0])
    return Params(np.ascontiguousarray(coef), intercept[()])


def _posterior(task: Task, point: Point, status: Status, asked: Uncertainty, dataset: Dataset) -> Posterior | str:
    if status == Status.SEPARATED:
        return "the classes are separated, so the fit has no optimum; use firth=True or l2"
    if status != Status.CONVERGED:
        return f"the fit did not converge ({status.name})"
    problem = task.on(None)
    hessian = exact_hessian(problem, point.theta)
    if np.any(hessian.flat_columns() & (problem.penalty.l2 > 0)):  # which only rounding has made flat
        return collinearity(hessian.flat_columns(), dataset.encoding).rstrip(".")
    covariance = covariance_of(problem, point.theta, hessian, task.centre, asked.kind != "laplace", asked.clusters)
    evidence, l2 = None, problem.penalty.l2[..., :-1]
    if l2.size and np.all(l2 > 0) and not isinstance(task.problem, FirthProblem):
        decay = problem.penalty.value(point.theta) - task.problem.penalty.value(point.theta)  # which is a prior too
        point = point._replace(value=point.value + decay)
        evidence = log_evidence(problem, point, hessian).item()
    return Posterior(as_reported(task, without_aliased(hessian, point.theta)), covariance, asked.kind, evidence)


def _caveats(posterior: Posterior | str, dataset: Dataset, warned: bool) -> list[str]:
    if isinstance(posterior, str):
        return [] if warned else [f"There are no standard errors: {posterior}."]
    notes = []
    if posterior.aliased.any():
        aliased = name_columns(posterior.aliased, dataset.encoding)
        notes.append(f"The fit holds the aliased (collinear) {aliased} at 0, with no standard error.")
    if dataset.classes.factors is not None:
        notes.append(
            "The standard errors take class weights as counts of rows that were never seen: "
            "use bootstrap, or no class_weight."
        )
    elif posterior.kind == "sandwich" and not dataset.weights_are_repeats:
        notes.append(
            "The sandwich takes a row of weight 3 as three copies of it. For sampling weights, or for "
            "the trials behind a proportion, make each row its own cluster: clusters=np.arange(len(y))."
        )
    return notes
