"""The choices that follow from a problem's shape: which solver, which preconditioner, and how large a sample."""

import math
from dataclasses import dataclass

from jaxlogreg.arrays import is_traced
from jaxlogreg.batched import is_batched
from jaxlogreg.control import any_member
from jaxlogreg.data.rows import Rows
from jaxlogreg.solvers.options import Options
from jaxlogreg.solvers.preconditioners.base import Preconditioner
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal
from jaxlogreg.solvers.preconditioners.full import Hessian
from jaxlogreg.solvers.preconditioners.kronecker import Kronecker
from jaxlogreg.solvers.problem import Problem

MOST_HESSIAN_PARAMETERS = 5000  # for Newton, Firth and the covariance: a few such matrices take 1 GB
_CHEAP_HESSIAN = 256  # parameters; a sample's Hessian then costs less than a pass
_USEFUL_HESSIAN = 2048  # and up to here it still saves more passes than it costs


@dataclass(frozen=True)
class Plan:
    default_tol: float
    memory: int = 10  # of L-BFGS; none is Newton
    patience: int = 10  # steps allowed for each tenfold gain before the preconditioner is measured again
    preconditioner: type[Preconditioner] = Hessian
    sample_size: int | None = None  # None measures the preconditioner on all the rows
    cheap_preconditioner: bool = True  # so it confirms every fit, and not only one that gives cause
    pilot: bool = False  # start from a fit to the sample
    batched: bool = False  # one of many fits, side by side or along a path
    by_class: bool = False  # if the preconditioner proves slow, give each class its own block


def make_plan(problem: Problem, options: Options, batched: bool = False) -> Plan:
    (n_rows, n_features), n_parameters = problem.data.shape, math.prod(problem.theta_shape)
    batched, small = batched or is_batched(problem), is_small(problem)
    newton = options.solver == "newton" or (
        options.solver == "auto" and small and not batched and problem.data.in_memory
    )
    to_rounding = options.solver == "newton" or (options.solver == "auto" and small)
    default_tol = 1e-16 if to_rounding else 1e-10
    if options.firth:  # whose Hessian is not the likelihood's, so that it needs a memory
        check_hessian_fits(n_parameters, "firth=True", "use a penalty (l2), which also keeps coefficients finite")
        return Plan(default_tol)
    if newton:
        check_hessian_fits(n_parameters, "solver='newton'", "use solver='auto' or 'lbfgs'")
        return Plan(default_tol, memory=0, patience=1, batched=batched)

    preconditioner = Diagonal if runs_every_step(options) else _preconditioner(problem)
    cheap = preconditioner is Hessian and n_parameters <= _CHEAP_HESSIAN and problem.data.is_dense
    size = _sample_size(n_rows, n_parameters if preconditioner is Hessian else n_features + 1)
    if batched:  # each member sums its own Hessian
        size = min(size, max(2048, 20 * n_features))
    if not problem.data.in_memory:  # passes are dear, and a larger sample saves some
        size = min(n_rows, max(size, 10**7 // (n_features + 100)))
    sampled = preconditioner is not Diagonal and (n_rows >= 2.5 * size or not problem.data.in_memory)
    return Plan(
        default_tol,
        memory=4 if batched and n_parameters <= 32 else 10,  # for thousands of tiny members, the memory is the work
        patience=(3 if n_parameters <= _CHEAP_HESSIAN else 10) * (2 if batched else 1),
        preconditioner=preconditioner,
        sample_size=size if sampled else None,
        cheap_preconditioner=cheap and not batched,
        pilot=sampled and not options.first_order and size >= 30 * n_features,
        batched=batched,
        by_class=preconditioner is Kronecker and _blocks_fit(problem),
    )


def is_small(problem: Problem) -> bool:
    """So that a Hessian at every step costs little."""
    n_rows, n_parameters = problem.data.shape[0], math.prod(problem.theta_shape)
    return n_rows <= 50_000 and (n_rows + n_parameters) * n_parameters**2 <= 1e9


def runs_every_step(options: Options) -> bool:
    return options.first_order and not is_traced(options.tol) and options.tol == 0


def check_hessian_fits(n_parameters: int, asked: str, way_out: str) -> None:
    if n_parameters > MOST_HESSIAN_PARAMETERS:
        raise ValueError(
            f"{asked} needs a {n_parameters:,} x {n_parameters:,} Hessian, and the limit is "
            f"{MOST_HESSIAN_PARAMETERS:,} parameters: {way_out}"
        )


def _preconditioner(problem: Problem) -> type[Preconditioner]:
    n_parameters, penalty = math.prod(problem.theta_shape), problem.penalty
    spared = penalty.spares[:-1].any()
    penalised = not is_traced(spared) and not any_member(spared)
    widest_gram = _USEFUL_HESSIAN if problem.data.is_dense else _CHEAP_HESSIAN
    # Only the Hessian tells separation for certain, and only it serves L1 well where each class keeps other features.
    dense_with_l1 = not penalty.is_smooth and problem.data.is_dense and n_parameters <= _USEFUL_HESSIAN // 2
    if n_parameters <= _CHEAP_HESSIAN or (n_parameters <= _USEFUL_HESSIAN and (not penalised or dense_with_l1)):
        return Hessian
    if problem.theta_shape[-1] > widest_gram:
        return Diagonal
    return Kronecker if problem.likelihood.class_axis else Hessian


def _blocks_fit(problem: Problem) -> bool:
    """They draw their rows from memory, by a curvature for each row and class."""
    data, (n_classes, width) = problem.data, problem.theta_shape
    n_bytes = n_classes * (32 * width**2 + data.dtype.itemsize * data.shape[0])
    return isinstance(data, Rows) and n_bytes <= data.placement.budget


def _sample_size(n_rows: int, width: int) -> int:
    """Enough rows for a Gram matrix of this width, and more while that is cheap beside a pass."""
    return int(max(8 * width, min(20_000, 2e8 / width**2), min(n_rows // 200, 1e7 / width)))
