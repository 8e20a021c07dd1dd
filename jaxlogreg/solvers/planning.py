"""From a problem's shape to a task: which method, which preconditioner, how large a sample, and which runner."""

import math
from dataclasses import replace

import numpy as np

from jaxlogreg.arrays import xp
from jaxlogreg.data.block import Data
from jaxlogreg.data.rows import Rows
from jaxlogreg.members import any_of, count_members
from jaxlogreg.objective.likelihoods import likelihood_for, smoothed
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.problem import Problem, Totals
from jaxlogreg.runtime import costs
from jaxlogreg.runtime.control import may_hold
from jaxlogreg.solvers.convergence.gap_estimate import GapEstimate
from jaxlogreg.solvers.convergence.stopping import PROMISE
from jaxlogreg.solvers.firth import FirthProblem
from jaxlogreg.solvers.methods.lbfgs import LBFGS
from jaxlogreg.solvers.methods.newton import Newton
from jaxlogreg.solvers.methods.proximal import ProximalLBFGS, ProximalNewton
from jaxlogreg.solvers.methods.stretched_newton import StretchedNewton
from jaxlogreg.solvers.options import Options
from jaxlogreg.solvers.preconditioners import Preconditioner
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal
from jaxlogreg.solvers.preconditioners.hessian import USEFUL_HESSIAN, Hessian
from jaxlogreg.solvers.preconditioners.kronecker import Kronecker
from jaxlogreg.solvers.runners.host import Host
from jaxlogreg.solvers.runners.resident import Resident
from jaxlogreg.solvers.task import Method, Plan, StoppingRule, Task

MOST_CLASSES = 5000  # a preconditioner factorises a matrix of this order
MOST_HESSIAN_PARAMETERS = 5000  # for Newton, Firth and the covariance: a few such matrices take 1 GB
_MOST_PROXIMAL_STEPS = 5000  # by default: under a diagonal they are cheap, and alike columns take thousands


def make_task(
    data: Data, n_classes: int, penalty: Penalty, options: Options, totals: Totals | None = None, in_sweep: bool = False
) -> Task:
    """Return the task of minimising the objective on `data`. A combination that cannot be done raises `ValueError`.

    The members of a batch may differ in their variant of the rows, and in their penalty.
    """
    check_combination(n_classes, penalty, options)
    centre = np.zeros(data.shape[1], data.placement.dtype)
    if data.intercept:
        data = data.centred(centre := data.typical_row())
    likelihood = smoothed(likelihood_for(n_classes), options.label_smoothing)
    totals, penalty = totals or Totals.of(data, likelihood), penalty.for_theta(data.shape[1], data.intercept)
    problem = (FirthProblem if options.firth else Problem)(data, likelihood, penalty)
    plan, method = make_plan(problem, options, in_sweep)  # from the strengths as given, which may not be traced
    divisor = np.ones((1, 1, 1), data.placement.dtype)
    if options.reduction == "mean":  # it is solved as a sum, so that the guards and standard errors keep their meaning
        divisor = totals.weight
        problem = replace(problem, penalty=penalty.scaled(divisor, divisor))
    return Task(problem, method, _stopping_rule(problem, options, totals), totals, totals, centre, divisor, plan)


def make_gap_estimator(problem: Problem, totals: Totals, options: Options) -> Task:
    """Return the task that judges points of `problem` which were found in some other way. See `GapEstimate`."""
    options = replace(options, solver="lbfgs")
    plan = _plan_for_the_host(problem, options, in_sweep=False)[0]
    plan = replace(plan, pilot=False, class_blocks=False, confined=not may_hold(problem.penalty.unconfined))
    centre, divisor = np.zeros(problem.data.shape[1], problem.dtype), np.ones((1, 1, 1), problem.dtype)
    return Task(problem, GapEstimate(), _stopping_rule(problem, options, totals), totals, totals, centre, divisor, plan)


def make_plan(problem: Problem, options: Options, in_sweep: bool) -> tuple[Plan, Method]:
    """Return the plan and the method for the problem's shape and device."""
    data, placement = problem.data, problem.data.placement
    plan, method = _plan_for_the_host(problem, options, in_sweep)
    n_members, n_parameters = count_members(data.variant, problem.penalty), math.prod(problem.theta_shape)
    large = n_members * n_parameters * max(data.shape[0], n_parameters) >= costs.MULTIPLICATIONS_WORTH_A_COMPILED_LOOP
    if placement.accelerated and isinstance(data, Rows) and large and not options.firth:
        bound_by_arithmetic = n_members * data.outputs >= costs.LOGITS_WORTH_BFLOAT16 and data.is_dense
        free_to_round = (
            placement.hardware.bfloat16_products and placement.precision is None and problem.dtype == np.float32
        )
        runner = Resident(ladder=isinstance(method, LBFGS) and bound_by_arithmetic and free_to_round)
        plan = replace(plan, runner=runner, pilot=False)  # whose kernels would be too small to fill an accelerator
    elif isinstance(method, ProximalLBFGS) and data.in_memory and not placement.traced:
        plan = _for_proximal_steps_in_numpy(problem, plan)
    if placement.traced:  # one program cannot change its kind of preconditioner
        plan = replace(plan, class_blocks=plan.class_blocks and not plan.runner.compiles)
    if plan.runner.compiles or placement.traced:  # where a branch that no member can take would still be compiled
        plan = replace(plan, confined=not may_hold(problem.penalty.unconfined))
    return plan, method


def _plan_for_the_host(problem: Problem, options: Options, in_sweep: bool) -> tuple[Plan, Method]:
    data, (n_rows, n_features), n_parameters = problem.data, problem.data.shape, math.prod(problem.theta_shape)
    if options.firth:  # whose Hessian is not the likelihood's, so that it needs L-BFGS's corrections
        check_hessian_fits(n_parameters, "firth=True", "use a penalty (l2), which also keeps coefficients finite")
        return Plan(options.solver, Host(), Hessian), _lbfgs(problem, in_sweep=False)
    alone = not in_sweep or count_members(data.variant, problem.penalty) == 1
    if options.solver == "newton" or (options.solver == "auto" and is_small(problem) and data.in_memory and alone):
        check_hessian_fits(n_parameters, "solver='newton'", "use solver='auto' or 'lbfgs'")
        return Plan(options.solver, Host(), Hessian, in_sweep=in_sweep), _newton(problem, options)

    kind = _preconditioner(problem)
    size = _sample_size(n_rows, n_parameters if kind is Hessian else n_features + 1)
    if in_sweep and kind is Hessian and not problem.penalty.is_smooth:  # a step costs each member some factorisations
        size = max(size, 14 * n_parameters)
    if in_sweep:  # each member may have to sum its own
        size = min(size, max(2048, 20 * n_features))
    if not data.in_memory:  # passes are dear, and a larger sample saves some
        size = min(n_rows, max(size, 10**7 // (n_features + 100)))
    sampled = kind is not Diagonal and (n_rows >= costs.ROWS_FOR_EACH_SAMPLED_ROW * size or not data.in_memory)
    plan = Plan(
        asked=options.solver,
        runner=Host(),
        preconditioner=kind,
        sample_size=size if sampled else None,
        always_confirm=kind is Hessian
        and n_parameters <= costs.CHEAP_HESSIAN_PARAMETERS
        and data.is_dense
        and not in_sweep,
        pilot=sampled and size >= costs.PILOT_ROWS_FOR_EACH_FEATURE * n_features,
        class_blocks=kind is Kronecker and _class_blocks_fit(problem),
        in_sweep=in_sweep,
    )
    return plan, _lbfgs(problem, in_sweep)


def _for_proximal_steps_in_numpy(problem: Problem, plan: Plan) -> Plan:
    """Return the plan with the diagonal, where one proximal step under its own would cost as much as many passes."""
    (outputs, width), n_rows, penalty = problem.theta_shape, problem.data.shape[0], problem.penalty
    if plan.preconditioner is Hessian:  # which alone tells separation for certain
        dear = (
            outputs * width > costs.EXPENSIVE_FACTOR_PARAMETERS
            and n_rows < costs.WELL_DETERMINED_ROWS_PER_COLUMN * width
            and not may_hold(penalty.unconfined)
        )
    else:
        dear = plan.preconditioner is Kronecker and n_rows < costs.EXPENSIVE_PASS_ROWS_PER_COLUMN * width
    if not dear:
        return plan
    if penalty.selects or n_rows < width:
        return plan.going_on_with(Diagonal)
    return replace(plan, diagonal_if_crowded=True)


def _newton(problem: Problem, options: Options) -> Method:
    data, n_parameters = problem.data, math.prod(problem.theta_shape)
    in_numpy = isinstance(data, Rows) and data.placement.device is None and data.is_dense and data.centre is None
    may_round = (
        in_numpy and problem.dtype == float and data.shape[0] * n_parameters**2 > costs.MULTIPLICATIONS_WORTH_FLOAT32
    )
    if not problem.penalty.is_smooth:  # only a step of length 1 ends on the corners
        return ProximalNewton(may_round)
    return (StretchedNewton if options.solver == "auto" else Newton)(may_round)


def _lbfgs(problem: Problem, in_sweep: bool) -> Method:
    n_parameters = math.prod(problem.theta_shape)
    n_pairs = 4 if in_sweep and n_parameters <= 32 else 10  # for thousands of tiny members, the pairs are the work
    cheap = n_parameters <= costs.CHEAP_HESSIAN_PARAMETERS and not isinstance(problem, FirthProblem)
    window = (3 if cheap else 10) * (2 if in_sweep else 1)  # the dearer a preconditioner, the longer it is kept
    return (LBFGS if problem.penalty.is_smooth else ProximalLBFGS)(n_pairs, window)


def is_small(problem: Problem) -> bool:
    """Return whether a Hessian at every step costs little."""
    n_rows, n_parameters = problem.data.shape[0], math.prod(problem.theta_shape)
    return n_rows <= 50_000 and (n_rows + n_parameters) * n_parameters**2 <= 1e9


def check_hessian_fits(n_parameters: int, asked: str, way_out: str) -> None:
    if n_parameters > MOST_HESSIAN_PARAMETERS:
        raise ValueError(
            f"{asked} needs a {n_parameters:,} x {n_parameters:,} Hessian, and the limit is "
            f"{MOST_HESSIAN_PARAMETERS:,} parameters: {way_out}"
        )


def check_combination(n_classes: int, penalty: Penalty, options: Options) -> None:
    if n_classes > MOST_CLASSES:
        raise ValueError(
            f"y has {n_classes:,} classes, and the limit for an exact solver is {MOST_CLASSES:,}: "
            "use an optax optimiser. Or is it continuous, or an ID? For counts of successes, pass trials="
        )
    if options.firth and penalty.nonsmooth:
        raise ValueError(
            f"{penalty.nonsmooth.name} cannot be combined with firth=True: use it with solver='auto' alone"
        )
    if options.firth and n_classes > 2:
        raise ValueError(f"firth=True is for two classes, and there are {n_classes}")


def _stopping_rule(problem: Problem, options: Options, totals: Totals) -> StoppingRule:
    """Return the rule. Where the last steps are cheap, the default is to go as far as rounding allows."""
    to_rounding = options.solver == "newton" or (options.solver == "auto" and is_small(problem))
    tol, ceiling = (1e-16 if to_rounding else 1e-10, PROMISE / 10) if options.tol is None else (options.tol, np.inf)
    many_and_cheap = options.max_steps is None and not (problem.penalty.is_smooth or problem.data.placement.traced)
    max_steps, weight = _MOST_PROXIMAL_STEPS if many_and_cheap else options.most_steps, totals.weight
    could_lack_an_optimum = np.bool_(not options.firth) & (options.label_smoothing == 0)
    lacks_a_class = any_of(totals.class_weights == 0) & problem.data.intercept & could_lack_an_optimum
    return StoppingRule(
        tol=1.0 * tol,
        ceiling=ceiling,
        max_steps=xp.asarray(max_steps, dtype=np.int32),
        null_loss=weight * math.log(problem.likelihood.n_classes),
        typical_weight=totals.squared_weights / weight,
        may_separate=(any_of(problem.penalty.unconfined) & could_lack_an_optimum) | lacks_a_class,
        lacks_a_class=lacks_a_class,
    )


def _preconditioner(problem: Problem) -> type[Preconditioner]:
    (outputs, width), penalty, dense = problem.theta_shape, problem.penalty, problem.data.is_dense
    # Only the Hessian tells separation for certain, and only it serves L1 well where each class keeps other features.
    needed = may_hold(penalty.unconfined) or (dense and not penalty.is_smooth and outputs * width <= USEFUL_HESSIAN / 2)
    if outputs * width <= (USEFUL_HESSIAN if needed else costs.CHEAP_HESSIAN_PARAMETERS):
        return Hessian
    if width > (USEFUL_HESSIAN if dense else costs.CHEAP_HESSIAN_PARAMETERS):
        return Diagonal
    return Kronecker if outputs > 1 else Hessian


def finds_collinear_columns(outputs: int, width: int) -> bool:
    """Return whether an unpenalised fit of this shape has a preconditioner with a rank, whatever the layout of X."""
    return outputs * width <= USEFUL_HESSIAN or width <= costs.CHEAP_HESSIAN_PARAMETERS


def _class_blocks_fit(problem: Problem) -> bool:
    """They draw their rows from memory, by a curvature for each row and class."""
    data, (n_classes, width) = problem.data, problem.theta_shape
    n_bytes = n_classes * (32 * width**2 + problem.dtype.itemsize * data.shape[0])
    return isinstance(data, Rows) and n_bytes <= data.placement.budget


def _sample_size(n_rows: int, width: int) -> int:
    """Return enough rows for a Gram matrix of this width, and more while that is cheap beside a pass."""
    return int(max(8 * width, min(20_000, 2e8 / width**2), min(n_rows // 200, 1e7 / width)))
