"""From a problem's shape to a task: which solver, which preconditioner, and how large a sample."""

import math
from dataclasses import replace

import jax
import numpy as np

from jaxlogreg.arrays import xp
from jaxlogreg.control import may_hold
from jaxlogreg.data.block import Data
from jaxlogreg.data.rows import Rows
from jaxlogreg.members import any_of, count_members
from jaxlogreg.objective.likelihoods import Squared, cross_entropy, smoothed
from jaxlogreg.objective.params import Params
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.problem import Problem, Totals
from jaxlogreg.scores.held_out import HeldOut
from jaxlogreg.solvers.convergence.stopping import PROMISE
from jaxlogreg.solvers.first_order import FirstOrder, Rule
from jaxlogreg.solvers.firth import FirthProblem
from jaxlogreg.solvers.gradient_descent import GradientDescent, HandWrittenRule
from jaxlogreg.solvers.methods.lbfgs import LBFGS
from jaxlogreg.solvers.methods.newton import Newton
from jaxlogreg.solvers.methods.proximal import ProximalLBFGS, ProximalNewton
from jaxlogreg.solvers.optax_rule import OptaxRule
from jaxlogreg.solvers.options import Options
from jaxlogreg.solvers.preconditioners import Preconditioner
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal
from jaxlogreg.solvers.preconditioners.hessian import Hessian
from jaxlogreg.solvers.preconditioners.kronecker import Kronecker
from jaxlogreg.solvers.task import Plan, Recording, Solver, StoppingRule, Task

MOST_HESSIAN_PARAMETERS = 5000  # for Newton, Firth and the covariance: a few such matrices take 1 GB
_CHEAP_HESSIAN = 256  # parameters; a sample's Hessian then costs less than a pass
_USEFUL_HESSIAN = 2048  # and up to here it still saves more passes than it costs
_WORTH_SAMPLING = 2.5  # times the sample's rows; with fewer, its error costs more steps than it saves work
_WORTH_ROUNDING = 1e6  # multiplications in a Hessian; with fewer, a float32 copy of X costs more than it saves
_WORTH_RESIDING = 1e7  # multiplications in a pass or a step; with fewer, NumPy's algebra costs less than compiling
_BOUND_BY_ARITHMETIC = (
    32  # log odds for each row; with fewer, an accelerator waits for X's bytes, whatever the precision
)
_PILOT_ROWS = 30  # for each feature, below which a fit to the sample is too far from the fit to all the rows


def make_task(
    data: Data,
    n_classes: int,
    penalty: Penalty,
    options: Options,
    totals: Totals | None = None,
    held_out: HeldOut | None = None,
    *,
    in_batch: bool = False,
    first_order: FirstOrder | None = None,
) -> Task:
    """Return the task of minimising the objective on `data`. A combination that cannot be done raises `ValueError`.

    The members of a batch may differ in their variant of the rows, their penalty, and their `first_order` solver.
    """
    check_combination(n_classes, penalty, options)
    centre = np.zeros(data.shape[1], data.placement.dtype)
    if data.intercept and not options.first_order:
        centre = data.typical_row()
        data, held_out = data.centred(centre), held_out and replace(held_out, rows=held_out.rows.centred(centre))
    likelihood = smoothed(Squared() if options.loss == "squared" else cross_entropy(n_classes), options.label_smoothing)
    totals, penalty = totals or Totals.of(data, likelihood), penalty.for_theta(data.shape[1], data.intercept)
    divisor = np.ones((1, 1, 1), data.placement.dtype)
    if options.reduction == "mean":  # it is solved as a sum, so that the guards and standard errors keep their meaning
        divisor = totals.weight
        penalty = penalty.scaled(divisor, divisor)
    problem = (FirthProblem if options.firth else Problem)(data, likelihood, penalty)

    plan, implied = make_plan(problem, options, in_batch, bool(held_out and held_out.scores.any_users)), penalty
    if plan.first_order:
        first_order = first_order or first_order_solver(options, data, n_classes)
        at_hand = problem if data.in_memory else replace(problem, data=data.sampled(data.preview(0)))
        rule = first_order.rule.suited_to(at_hand, first_order.batch_size, divisor)
        decay = divisor * rule.implied_l2() * (np.arange(data.shape[1] + 1) < data.shape[1])
        first_order, implied = replace(first_order, rule=rule), replace(penalty, l2=penalty.l2 + decay)
    every = int(options.history)
    recording = Recording(every or 1, options.most_steps // every + 1 if every else 0, held_out)
    solver, stopping = (
        first_order or second_order_solver(problem, plan),
        _stopping_rule(problem, options, totals, implied),
    )
    if plan.resident or data.placement.traced:  # where a branch that no member can take would still be compiled
        plan = replace(plan, confined=not may_hold(implied.unconfined))
    return Task(problem, solver, stopping, totals, totals, implied, centre, divisor, recording, plan)


def make_plan(problem: Problem, options: Options, in_batch: bool, users_scores: bool = False) -> Plan:
    """Return the plan. Scores that users have written may not be fit to compile, and keep the steps on the host."""
    plan, data, placement = _plan_on_any_device(problem, options, in_batch), problem.data, problem.data.placement
    if not (placement.accelerated and isinstance(data, Rows)) or options.firth:
        return plan
    n_members, n_parameters = count_members(data.variant, problem.penalty), math.prod(problem.theta_shape)
    large = n_members * n_parameters * max(data.shape[0], n_parameters) >= _WORTH_RESIDING
    if not (plan.every_step or (large and not users_scores)):
        return plan
    cheap = plan.method == "lbfgs" and n_members * data.outputs >= _BOUND_BY_ARITHMETIC and not options.history
    cheap = cheap and placement.precision is None and data.is_dense and problem.dtype == np.float32
    plan = replace(plan, resident=True, pilot=False)  # whose kernels would be too small to fill an accelerator
    # `solve` is one program. It cannot change its kind of preconditioner, and the ladder would add half to it.
    return replace(plan, class_blocks=False) if placement.traced else replace(plan, cheap=cheap)


def _plan_on_any_device(problem: Problem, options: Options, in_batch: bool) -> Plan:
    data, (n_rows, n_features), n_parameters = problem.data, problem.data.shape, math.prod(problem.theta_shape)
    if options.firth:  # whose Hessian is not the likelihood's, so that it needs L-BFGS's corrections
        check_hessian_fits(n_parameters, "firth=True", "use a penalty (l2), which also keeps coefficients finite")
        return Plan(options.solver, "lbfgs", Hessian)
    variant = getattr(data, "variant", None)
    alone = not in_batch or count_members(variant, problem.penalty) == 1
    if options.solver == "newton" or (options.solver == "auto" and is_small(problem) and data.in_memory and alone):
        check_hessian_fits(n_parameters, "solver='newton'", "use solver='auto' or 'lbfgs'")
        in_numpy = isinstance(data, Rows) and data.placement.device is None and data.is_dense and data.centre is None
        rough = in_numpy and problem.dtype == float and n_rows * n_parameters**2 > _WORTH_ROUNDING
        return Plan(options.solver, "newton", Hessian, rough_hessian=rough, in_batch=in_batch)

    kind = Diagonal if options.every_step else _preconditioner(problem)
    size = _sample_size(n_rows, n_parameters if kind is Hessian else n_features + 1)
    if in_batch:  # each member may have to sum its own
        size = min(size, max(2048, 20 * n_features))
    if not data.in_memory:  # passes are dear, and a larger sample saves some
        size = min(n_rows, max(size, 10**7 // (n_features + 100)))
    sampled = kind is not Diagonal and (n_rows >= _WORTH_SAMPLING * size or not data.in_memory)
    return Plan(
        asked="first order" if options.first_order else options.solver,
        method="first order" if options.first_order else "lbfgs",
        preconditioner=kind,
        sample_size=size if sampled else None,
        always_confirm=kind is Hessian and n_parameters <= _CHEAP_HESSIAN and data.is_dense and not in_batch,
        pilot=sampled and not options.first_order and size >= _PILOT_ROWS * n_features,
        class_blocks=kind is Kronecker and not options.first_order and _class_blocks_fit(problem),
        in_batch=in_batch,
        own_labels=variant is not None and variant.labels is not None and variant.counts is None,
        every_step=options.every_step,
        blind=options.every_step and bool(options.minibatch(n_rows)) and not (options.history or options.patience),
    )


def second_order_solver(problem: Problem, plan: Plan) -> Solver:
    smooth, n_parameters = problem.penalty.is_smooth, math.prod(problem.theta_shape)
    if plan.method == "newton":
        return Newton() if smooth else ProximalNewton()
    n_pairs = 4 if plan.in_batch and n_parameters <= 32 else 10  # for thousands of tiny members, the pairs are the work
    cheap = n_parameters <= _CHEAP_HESSIAN and not isinstance(problem, FirthProblem)
    window = (3 if cheap else 10) * (2 if plan.in_batch else 1)  # the dearer a preconditioner, the longer it is kept
    return (LBFGS if smooth else ProximalLBFGS)(n_pairs, window)


def first_order_solver(options: Options, data: Data, n_classes: int) -> FirstOrder:
    """Return the solver of one member. This traces an optax optimiser."""
    rule: Rule
    if isinstance(options.solver, GradientDescent):
        rule = HandWrittenRule.of(options.solver)
    else:
        class_axis = (n_classes,) * (n_classes > 2)
        shapes = (*class_axis, data.shape[1]), class_axis
        rule = OptaxRule.of(
            options.solver, Params(*(jax.ShapeDtypeStruct(shape, data.placement.dtype) for shape in shapes))
        )
    batch_size = options.minibatch(data.shape[0])
    stride = (int(options.history) or data.shape[0] // batch_size) if batch_size else 1
    return FirstOrder(rule, xp.asarray(options.seed, dtype=np.int32).reshape(1, 1, 1), batch_size, stride)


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
    if penalty.nonsmooth and (options.firth or (options.first_order and penalty.selects)):
        other = "firth=True" if options.firth else "a first-order solver, which never reaches exact zeros"
        raise ValueError(f"{penalty.nonsmooth.name} cannot be combined with {other}: use it with solver='auto' alone")
    if n_classes > 2 and (options.loss == "squared" or options.firth):
        raise ValueError(
            f"{'firth=True' if options.firth else 'the squared loss'} is for two classes, and there are {n_classes}"
        )


def _stopping_rule(problem: Problem, options: Options, totals: Totals, implied: Penalty) -> StoppingRule:
    """Where the last steps are cheap, the default is to go as far as rounding allows."""
    to_rounding = options.solver == "newton" or (options.solver == "auto" and is_small(problem))
    tol, ceiling = (1e-16 if to_rounding else 1e-10, PROMISE / 10) if options.tol is None else (options.tol, np.inf)
    n_rows, weight = problem.data.shape[0], totals.weight
    epoch = n_rows // (options.minibatch(n_rows) or n_rows)
    could_lack_an_optimum = np.bool_(not options.firth) & (options.label_smoothing == 0)
    lacks_a_class = any_of(totals.class_weights == 0) & problem.data.intercept & could_lack_an_optimum
    return StoppingRule(
        tol=1.0 * (xp.where(tol == 0, -1, tol) if options.first_order else tol),
        ceiling=ceiling,
        max_steps=xp.asarray(options.most_steps, dtype=np.int32),
        patience=None if options.patience is None else np.int32(min(options.patience * epoch, 2**31 - 1)),
        null_loss=weight * math.log(problem.likelihood.n_classes),
        typical_weight=totals.squared_weights / weight,
        may_separate=(any_of(implied.unconfined) & could_lack_an_optimum) | lacks_a_class,
        lacks_a_class=lacks_a_class,
    )


def _preconditioner(problem: Problem) -> type[Preconditioner]:
    (outputs, width), penalty, dense = problem.theta_shape, problem.penalty, problem.data.is_dense
    # Only the Hessian tells separation for certain, and only it serves L1 well where each class keeps other features.
    needed = may_hold(penalty.unconfined) or (
        dense and not penalty.is_smooth and outputs * width <= _USEFUL_HESSIAN / 2
    )
    if outputs * width <= (_USEFUL_HESSIAN if needed else _CHEAP_HESSIAN):
        return Hessian
    if width > (_USEFUL_HESSIAN if dense else _CHEAP_HESSIAN):
        return Diagonal
    return Kronecker if outputs > 1 else Hessian


def _class_blocks_fit(problem: Problem) -> bool:
    """They draw their rows from memory, by a curvature for each row and class."""
    data, (n_classes, width) = problem.data, problem.theta_shape
    n_bytes = n_classes * (32 * width**2 + problem.dtype.itemsize * data.shape[0])
    return isinstance(data, Rows) and n_bytes <= data.placement.budget


def _sample_size(n_rows: int, width: int) -> int:
    """Return enough rows for a Gram matrix of this width, and more while that is cheap beside a pass."""
    return int(max(8 * width, min(20_000, 2e8 / width**2), min(n_rows // 200, 1e7 / width)))
