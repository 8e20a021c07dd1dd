"""A problem with all that is needed to solve it."""

from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from jaxlogreg.arrays import Array, constant, pytree, static, xp
from jaxlogreg.data.block import Data, Sample
from jaxlogreg.data.rows import rows_of
from jaxlogreg.objective.likelihoods import Squared, cross_entropy, smoothed
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.scores.held_out import HeldOut
from jaxlogreg.solvers.first_order.solver import FirstOrder, rule_of
from jaxlogreg.solvers.firth import FirthProblem
from jaxlogreg.solvers.history import History
from jaxlogreg.solvers.line_search import LineSearch
from jaxlogreg.solvers.options import Options
from jaxlogreg.solvers.plan import Plan, make_plan
from jaxlogreg.solvers.preconditioners.base import Preconditioner
from jaxlogreg.solvers.preconditioners.factor import STEP_ERROR
from jaxlogreg.solvers.problem import Problem, Totals, base_rates, totals_of
from jaxlogreg.solvers.stopping import PROMISE, StoppingRule, fitted_to

Solver: TypeAlias = LineSearch | FirstOrder
DEFAULT_MAX_STEPS = 1000


@pytree
class Task:
    problem: Problem
    solver: Solver
    stopping: StoppingRule
    totals: Totals
    implied_penalty: Penalty  # of the objective that the solver really minimises
    centre: Array  # theta is for the rows x - centre, whose log odds lose no digits to a large mean
    divisor: Array  # what users see is the objective over this; for a mean, `problem` has the penalty times it
    history: History
    plan: Plan = static()

    def on(self, sample: "Sample | None") -> Problem:
        """The problem whose curvature the solver meets, on a sample of the rows or on all."""
        return Problem(rows_of(self.problem.data, sample), self.problem.likelihood, self.implied_penalty)

    def measure(self, sample: "Sample | None", theta: Array, sums: Any = None) -> Preconditioner:
        return self.plan.preconditioner.measure(self.on(sample), theta, STEP_ERROR, sums)

    def cold_start(self) -> Array:
        zeros = np.zeros(self.problem.theta_shape, self.problem.data.dtype)
        return base_rates(self.totals, zeros) if self.problem.data.intercept and not self.solver.first_order else zeros


def make_task(
    data: Data,
    n_classes: int,
    penalty: Penalty,
    options: Options,
    totals: Totals | None = None,
    batched: bool = False,
    held_out: HeldOut | None = None,
) -> Task:
    """The task of minimising the objective on `data`. A combination that cannot be done raises `ValueError`."""
    check_combination(n_classes, penalty, options)
    centre = np.zeros(data.shape[1], data.dtype)
    if data.intercept and not options.first_order:
        centre = (constant(data) if data.placement.traced else data).typical_row()
        data, held_out = data.centred(centre), held_out and replace(held_out, rows=held_out.rows.centred(centre))
    likelihood = smoothed(Squared() if options.loss == "squared" else cross_entropy(n_classes), options.label_smoothing)
    kind = FirthProblem if options.firth else Problem
    problem = kind(data, likelihood, penalty.for_theta(data.shape[1], data.intercept, data.dtype))
    plan = make_plan(problem, options, batched)
    max_steps = DEFAULT_MAX_STEPS if options.max_steps is None else options.max_steps
    every = int(options.history)
    history = History(every or 1, max_steps // every + 1 if every else 0, held_out)
    stopping = _stopping_rule(options, plan, max_steps, data.dtype)
    return assemble(
        problem,
        make_solver(options, plan, data, likelihood.class_axis),
        options.reduction,
        stopping,
        centre,
        plan,
        history,
        totals,
    )


def assemble(
    problem: Problem,
    solver: Solver,
    reduction: str,
    stopping: StoppingRule,
    centre: Array,
    plan: Plan,
    history: History,
    totals: Totals | None = None,
) -> Task:
    """The part of `make_task` that each member of a batch does for itself."""
    totals, divisor = totals or totals_of(problem.data, problem.likelihood), np.ones((), problem.data.dtype)
    if reduction == "mean":  # the guards and the standard errors are those of a sum
        divisor, penalty = totals.class_weights.sum().astype(divisor.dtype), problem.penalty
        problem = replace(
            problem, penalty=replace(penalty, l2=divisor * penalty.l2).with_kinks(divisor * penalty.kinks)
        )
    if isinstance(solver, FirstOrder):
        solver = solver.suited_to(problem, divisor)
    implied = solver.implied_penalty(problem.penalty) if isinstance(solver, FirstOrder) else problem.penalty
    stopping = fitted_to(stopping, totals, implied, np.bool_(problem.data.intercept))
    return Task(problem, solver, stopping, totals, implied, centre, divisor, history, plan)


def make_solver(options: Options, plan: Plan, data: Data, class_axis: tuple[int, ...]) -> Solver:
    if not options.first_order:
        return LineSearch(plan.memory, plan.patience)
    n_rows, seed = data.shape[0], xp.asarray(options.seed, dtype=np.int32)
    batch_size = int(options.batch_size) if options.batch_size and options.batch_size < n_rows else None
    epoch = n_rows // batch_size if batch_size else 1
    stride = (int(options.history) or epoch) if batch_size else 1
    patience = None if options.patience is None else np.int32(min(options.patience * epoch, 2**31 - 1))
    return FirstOrder(rule_of(options.solver, data, class_axis), seed, patience, n_rows, batch_size, stride)


def check_combination(n_classes: int, penalty: Penalty, options: Options) -> None:
    if penalty.sparsity and (options.first_order or options.firth):
        other = "firth=True" if options.firth else "a first-order solver, which never reaches exact zeros"
        raise ValueError(f"{penalty.sparsity.name} cannot be combined with {other}: use it with solver='auto' alone")
    if n_classes > 2 and (options.loss == "squared" or options.firth):
        raise ValueError(
            f"{'firth=True' if options.firth else 'the squared loss'} is for two classes, and there are {n_classes}"
        )


def _stopping_rule(options: Options, plan: Plan, max_steps: Array, dtype: Any) -> StoppingRule:
    tol, ceiling = (plan.default_tol, PROMISE / 10) if options.tol is None else (options.tol, np.inf)
    if options.first_order:
        tol = xp.where(tol == 0, -1, tol)
    return StoppingRule(
        tol=xp.asarray(tol, dtype=dtype),
        ceiling=xp.asarray(ceiling, dtype=dtype),
        max_steps=xp.asarray(max_steps, dtype=np.int32),
        always_finite=np.bool_(options.firth) | (options.label_smoothing != 0),
        null_loss=np.zeros((), dtype),  # these four wait for `fitted_to`
        typical_weight=np.zeros((), dtype),
        lacks_a_class=np.False_,
        may_separate=np.True_,
        eps=float(np.finfo(dtype).eps),
    )
