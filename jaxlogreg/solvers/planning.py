"""Planning a task from a problem's shape: the method, the preconditioner, the size of the sample, and the runner."""

import math
from dataclasses import replace
from typing import TypeVar

import numpy as np

from jaxlogreg.arrays import xp
from jaxlogreg.data.block import Data
from jaxlogreg.data.rows import Rows
from jaxlogreg.members import any_of, count_members
from jaxlogreg.objective.components import PrincipalComponents
from jaxlogreg.objective.likelihoods import likelihood_for, smoothed
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.problem import Problem, Totals
from jaxlogreg.runtime import costs
from jaxlogreg.runtime.control import may_hold
from jaxlogreg.solvers.convergence.gap_estimate import GapEstimate
from jaxlogreg.solvers.convergence.stopping import PROMISE
from jaxlogreg.solvers.firth import FirthProblem
from jaxlogreg.solvers.methods.adaptive_newton import AdaptiveNewton
from jaxlogreg.solvers.methods.lbfgs import LBFGS
from jaxlogreg.solvers.methods.low_rank_newton import LowRankNewton
from jaxlogreg.solvers.methods.newton import Newton
from jaxlogreg.solvers.methods.proximal import ProximalLBFGS, ProximalNewton
from jaxlogreg.solvers.options import Options
from jaxlogreg.solvers.preconditioners import Preconditioner
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal
from jaxlogreg.solvers.preconditioners.hessian import USEFUL_HESSIAN, Hessian
from jaxlogreg.solvers.preconditioners.kronecker import Kronecker
from jaxlogreg.solvers.preconditioners.low_rank import LowRank
from jaxlogreg.solvers.runners.host import Host
from jaxlogreg.solvers.runners.resident import Resident
from jaxlogreg.solvers.switching import plan_with
from jaxlogreg.solvers.task import Method, Plan, StoppingRule, SwitchReason, Task

_DataT = TypeVar("_DataT", bound=Data)

MOST_CLASSES = 5000  # a preconditioner factorises a matrix of this order
MOST_HESSIAN_PARAMETERS = 5000  # for Newton, Firth and the covariance: a few such matrices take 1 GB
_MOST_PROXIMAL_STEPS = 5000  # the default limit; such steps are cheap, and nearly collinear columns need thousands


def make_task(
    data: _DataT,
    n_classes: int,
    penalty: Penalty,
    options: Options,
    totals: Totals | None = None,
    in_sweep: bool = False,
    components: PrincipalComponents | None = None,
) -> Task[_DataT]:
    """Return the task of minimising the objective on `data`. An unsupported combination raises `ValueError`.

    The members that are solved together may differ in their variant of the rows, and in their penalty. Given the
    `components` of the rows, they are preconditioned by those, and must all have a smooth penalty with a ridge.
    """
    check_combination(n_classes, penalty, options)
    centre = np.zeros(data.shape[1], data.placement.dtype)
    if data.intercept:
        centre = data.typical_row()
        data = data.centred(centre)
    likelihood = smoothed(likelihood_for(n_classes), options.label_smoothing)
    totals = totals or Totals.of(data, likelihood)
    penalty = penalty.for_theta(data.shape[1], data.intercept)
    problem_type = FirthProblem if options.firth else Problem
    problem = problem_type(data, likelihood, penalty, components=components)
    plan, method = make_plan(problem, options, in_sweep)  # before scaling, which could make the strengths traced
    divisor = np.ones((1, 1, 1), data.placement.dtype)
    if options.reduction == "mean":  # solved as a sum, so that the guards and standard errors keep their meaning
        divisor = totals.weight
        problem = replace(problem, penalty=penalty.scaled(divisor, divisor))
    return Task(problem, method, _stopping_rule(problem, options, totals), totals, totals, centre, divisor, plan)


def make_gap_estimator(problem: Problem, totals: Totals, options: Options) -> Task:
    """Return a task that estimates the gap at points which another optimiser has found. See `GapEstimate`."""
    options = replace(options, solver="lbfgs")
    plan, _ = _plan_for_the_host(problem, options, in_sweep=False)
    plan = replace(plan.without_class_blocks(), pilot=False, confined=not may_hold(problem.penalty.unconfined))
    centre = np.zeros(problem.data.shape[1], problem.dtype)
    divisor = np.ones((1, 1, 1), problem.dtype)
    return Task(problem, GapEstimate(), _stopping_rule(problem, options, totals), totals, totals, centre, divisor, plan)


def without_components(task: Task) -> Task:
    """Return the task as it would have been planned if its rows had no principal components."""
    if task.problem.components is None:
        return task
    problem = replace(task.problem, components=None)
    plan, method = make_plan(problem, Options(task.plan.requested_solver), task.plan.in_sweep)
    return replace(task, problem=problem, plan=plan, method=method)


def make_plan(problem: Problem, options: Options, in_sweep: bool) -> tuple[Plan, Method]:
    """Return the plan and the method for the problem's shape and device."""
    data = problem.data
    placement = data.placement
    plan, method = _plan_for_the_host(problem, options, in_sweep)
    n_members = count_members(data.variant, problem.penalty)
    n_parameters = math.prod(problem.theta_shape)
    large = n_members * n_parameters * max(data.shape[0], n_parameters) >= costs.MULTIPLICATIONS_WORTH_A_COMPILED_LOOP
    if placement.accelerated and isinstance(data, Rows) and large and not options.firth:
        bound_by_arithmetic = n_members * data.outputs >= costs.LOGITS_WORTH_BFLOAT16 and data.is_dense
        may_use_bfloat16 = (
            placement.hardware.bfloat16_products and placement.precision is None and problem.dtype == np.float32
        )
        runner = Resident(isinstance(method, LBFGS) and bound_by_arithmetic and may_use_bfloat16)
        plan = replace(plan, runner=runner, pilot=False)  # a fit to a sample is too small to fill an accelerator
    elif isinstance(method, ProximalLBFGS) and data.in_memory and not placement.traced:
        plan = _for_proximal_steps_in_numpy(problem, plan)
    if placement.traced and plan.runner.compiles:  # a single program cannot change its kind of preconditioner
        plan = plan.without_class_blocks()
    if plan.runner.compiles or placement.traced:  # avoid compiling guards that no member can need
        plan = replace(plan, confined=not may_hold(problem.penalty.unconfined))
    return plan, method


def _plan_for_the_host(problem: Problem, options: Options, in_sweep: bool) -> tuple[Plan, Method]:
    """Return the plan and the method for a loop in Python. `make_plan` adapts them to the device."""
    data = problem.data
    n_rows, n_features = data.shape
    n_parameters = math.prod(problem.theta_shape)
    if options.firth:  # the Hessian of Firth's objective is not the likelihood's, so L-BFGS has to correct it
        check_hessian_fits(n_parameters, "firth=True", "use a penalty (l2), which also keeps coefficients finite")
        return Plan(options.solver, Host(), Hessian), _lbfgs(problem, in_sweep=False)
    if problem.components is not None:
        return _plan_with_components(problem, options, in_sweep)
    alone = not in_sweep or count_members(data.variant, problem.penalty) == 1
    if options.solver == "newton" or (options.solver == "auto" and is_small(problem) and data.in_memory and alone):
        check_hessian_fits(n_parameters, "solver='newton'", "use solver='auto' or 'lbfgs'")
        return Plan(options.solver, Host(), Hessian, in_sweep=in_sweep), _newton(problem, options)

    kind = _preconditioner(problem)
    size = _sample_size(problem, kind, in_sweep)
    sampled = kind is not Diagonal and (n_rows >= costs.ROWS_FOR_EACH_SAMPLED_ROW * size or not data.in_memory)
    cheap_hessian = kind is Hessian and n_parameters <= costs.CHEAP_HESSIAN_PARAMETERS and data.is_dense
    plan = Plan(
        requested_solver=options.solver,
        runner=Host(),
        preconditioner=kind,
        sample_size=size if sampled else None,
        always_confirm=cheap_hessian and not in_sweep,
        pilot=sampled and size >= costs.PILOT_ROWS_FOR_EACH_FEATURE * n_features,
        in_sweep=in_sweep,
    )
    if kind is Kronecker and _class_blocks_fit(problem):
        plan = plan.allowing(SwitchReason.SLOW_PROGRESS)
    return plan, _lbfgs(problem, in_sweep)


def _plan_with_components(problem: Problem, options: Options, in_sweep: bool) -> tuple[Plan, Method]:
    """Return the plan, with Newton-CG for rows that NumPy can take as one block, and otherwise with L-BFGS."""
    data = problem.data
    plan = Plan(options.solver, Host(), LowRank, in_sweep=in_sweep)
    if isinstance(data, Rows) and data.placement.on_host and data.centre is None and data.is_small_enough_to_copy:
        return plan, LowRankNewton()
    return plan, LBFGS(costs.LBFGS_PAIRS, costs.MOST_LBFGS_STEPS_UNDER_COMPONENTS // 4)


def _for_proximal_steps_in_numpy(problem: Problem, plan: Plan) -> Plan:
    """Use the diagonal where one proximal step under the planned preconditioner would cost as much as many passes.

    Tall data under bounds alone keep the planned preconditioner, and switch only if many bounds become active.
    """
    outputs, width = problem.theta_shape
    n_rows = problem.data.shape[0]
    penalty = problem.penalty
    if plan.preconditioner is Hessian:
        expensive = (
            outputs * width > costs.EXPENSIVE_FACTOR_PARAMETERS
            and n_rows < costs.WELL_DETERMINED_ROWS_PER_COLUMN * width
            and not may_hold(penalty.unconfined)  # only the Hessian detects separation for certain
        )
    else:
        expensive = plan.preconditioner is Kronecker and n_rows < costs.EXPENSIVE_PASS_ROWS_PER_COLUMN * width
    if not expensive:
        return plan
    if penalty.selects or n_rows < width:
        return plan_with(Diagonal, plan)
    return plan.allowing(SwitchReason.MANY_ACTIVE_BOUNDS)


def _newton(problem: Problem, options: Options) -> Method:
    """Return the variant of Newton's method that suits the penalty and the keyword `solver`."""
    data = problem.data
    in_numpy = isinstance(data, Rows) and data.placement.device is None and data.is_dense and data.centre is None
    multiplications = data.shape[0] * math.prod(problem.theta_shape) ** 2
    may_use_float32 = in_numpy and problem.dtype == float and multiplications > costs.MULTIPLICATIONS_WORTH_FLOAT32
    if not problem.penalty.is_smooth:  # only a step of length 1 ends exactly on zeros and bounds
        return ProximalNewton(may_use_float32)
    if options.solver == "auto":
        return AdaptiveNewton(may_use_float32)
    return Newton(may_use_float32)


def _lbfgs(problem: Problem, in_sweep: bool) -> Method:
    """Return L-BFGS, with its number of pairs and the window of steps over which its progress is judged."""
    n_parameters = math.prod(problem.theta_shape)
    tiny_members = in_sweep and n_parameters <= costs.TINY_MEMBER_PARAMETERS
    n_pairs = costs.LBFGS_PAIRS_FOR_TINY_MEMBERS if tiny_members else costs.LBFGS_PAIRS
    cheap = n_parameters <= costs.CHEAP_HESSIAN_PARAMETERS and not isinstance(problem, FirthProblem)
    window = costs.STEPS_UNDER_A_CHEAP_PRECONDITIONER if cheap else costs.STEPS_UNDER_AN_EXPENSIVE_PRECONDITIONER
    if in_sweep:  # each member may have to measure a preconditioner
        window *= 2
    return LBFGS(n_pairs, window) if problem.penalty.is_smooth else ProximalLBFGS(n_pairs, window)


def is_small(problem: Problem) -> bool:
    """Return whether the problem is so small that a Hessian at every step costs little."""
    n_rows = problem.data.shape[0]
    n_parameters = math.prod(problem.theta_shape)
    multiplications = (n_rows + n_parameters) * n_parameters**2
    return n_rows <= costs.MOST_ROWS_FOR_NEWTON and multiplications <= costs.MOST_MULTIPLICATIONS_FOR_NEWTON


def check_hessian_fits(n_parameters: int, asked: str, way_out: str) -> None:
    """Raise `ValueError` if the Hessian is too large. The message names what was `asked` for, and the `way_out`."""
    if n_parameters > MOST_HESSIAN_PARAMETERS:
        raise ValueError(
            f"{asked} needs a {n_parameters:,} x {n_parameters:,} Hessian, and the limit is "
            f"{MOST_HESSIAN_PARAMETERS:,} parameters: {way_out}"
        )


def check_combination(n_classes: int, penalty: Penalty, options: Options) -> None:
    """Raise `ValueError` if no exact solver supports this number of classes with this penalty and these options."""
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
        raise ValueError(f"firth=True is for two classes, and there are {n_classes}: use a penalty (l2)")


def _stopping_rule(problem: Problem, options: Options, totals: Totals) -> StoppingRule:
    """Return the stopping rule. Where the last steps are cheap, the default is to go as far as rounding allows."""
    to_rounding = options.solver == "newton" or (options.solver == "auto" and is_small(problem))
    if options.tol is None:
        tol = 1e-16 if to_rounding else 1e-10
        ceiling = PROMISE / 10
    else:
        tol = options.tol
        ceiling = np.inf
    many_and_cheap = options.max_steps is None and not (problem.penalty.is_smooth or problem.data.placement.traced)
    max_steps = _MOST_PROXIMAL_STEPS if many_and_cheap else options.most_steps
    weight = totals.weight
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
    """Return the kind of preconditioner with which L-BFGS starts."""
    outputs, width = problem.theta_shape
    penalty = problem.penalty
    dense = problem.data.is_dense
    # Only the Hessian detects separation for certain, or serves L1 well where the classes keep different features.
    needed = may_hold(penalty.unconfined) or (dense and not penalty.is_smooth and outputs * width <= USEFUL_HESSIAN / 2)
    if outputs * width <= (USEFUL_HESSIAN if needed else costs.CHEAP_HESSIAN_PARAMETERS):
        return Hessian
    if width > (USEFUL_HESSIAN if dense else costs.CHEAP_HESSIAN_PARAMETERS):
        return Diagonal
    return Kronecker if outputs > 1 else Hessian


def finds_collinear_columns(outputs: int, width: int) -> bool:
    """Return whether an unpenalised fit of this shape detects collinear columns, whatever the layout of X."""
    return outputs * width <= USEFUL_HESSIAN or width <= costs.CHEAP_HESSIAN_PARAMETERS


def _class_blocks_fit(problem: Problem) -> bool:
    """Return whether `ClassBlocks` can be used: the rows are in memory, with room for the blocks and the curvatures."""
    data = problem.data
    n_classes, width = problem.theta_shape
    n_bytes = n_classes * (32 * width**2 + problem.dtype.itemsize * data.shape[0])
    return isinstance(data, Rows) and n_bytes <= data.budget()


def _sample_size(problem: Problem, kind: type[Preconditioner], in_sweep: bool) -> int:
    """Return the number of rows on which to measure the preconditioner.

    The sample has enough rows for the preconditioner's Gram matrix, and more while they are cheap beside a pass.
    """
    n_rows, n_features = problem.data.shape
    n_parameters = math.prod(problem.theta_shape)
    width = n_parameters if kind is Hessian else n_features + 1
    needed = costs.SAMPLED_ROWS_FOR_EACH_COLUMN * width
    always_cheap = min(costs.CHEAP_SAMPLE_ROWS, costs.CHEAP_SAMPLE_MULTIPLICATIONS / width**2)
    cheap_beside_a_pass = min(n_rows // costs.ROWS_FOR_EACH_FREE_SAMPLED_ROW, costs.MOST_SAMPLE_CELLS / width)
    size = int(max(needed, always_cheap, cheap_beside_a_pass))
    if in_sweep:
        if kind is Hessian and not problem.penalty.is_smooth:
            size = max(size, costs.PROXIMAL_SAMPLE_ROWS_PER_PARAMETER * n_parameters)
        size = min(size, max(costs.SWEEP_SAMPLE_ROWS, costs.SWEEP_SAMPLE_ROWS_PER_FEATURE * n_features))
    if not problem.data.in_memory:  # a pass over a stream is expensive, and a larger sample saves passes
        size = min(n_rows, max(size, costs.MOST_SAMPLE_CELLS // (n_features + costs.STREAM_SAMPLE_EXTRA_COLUMNS)))
    return size
