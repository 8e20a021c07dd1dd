"""How one fit ended, whether an exact solver or a training run made it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.data.block import Data
from jaxlogreg.objective.params import Params, from_theta, shift_origin
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.runtime.control import may_hold
from jaxlogreg.scores.curves import Curves, History
from jaxlogreg.solvers.results import Results
from jaxlogreg.solvers.state import Ending
from jaxlogreg.solvers.status import UNUSABLE, Status
from jaxlogreg.solvers.task import Task
from jaxlogreg.training.convergence import examined
from jaxlogreg.training.training_set import Run, TrainingSet


class Proof(NamedTuple):
    """What the exact solvers have found at a fit's parameters, from which its warnings and standard errors come."""

    task: Task
    ending: Ending


@dataclass(frozen=True)
class Outcome:
    """All that `finish` needs to build a `Model`."""

    params: Params
    objective: float
    loss: float  # the sum over rows
    status: Status
    steps: int
    data: Data
    likelihood: Any  # or a loss of the user's own
    penalty: Penalty  # by feature and as users state it, with any weight decay that amounts to a ridge
    divisor: float
    curves: Curves
    proof: Proof | None  # None for a run that had no `tol`, or that diverged
    best_step: int | None = None

    @classmethod
    def solved(cls, task: Task, ending: Ending, history: History | None) -> "Outcome":
        """Return the outcome of an exact fit."""
        problem, point, divisor = task.problem, ending.point, task.divisor.item()
        by_feature = jax.tree.map(lambda on_theta: on_theta[0, 0, :-1], problem.penalty)
        return cls(
            params=as_params(task, point.theta),
            objective=point.value.item() / divisor,
            loss=(point.value - problem.penalty.value(point.theta)).item(),
            status=Status(ending.status.item()),
            steps=ending.steps.item(),
            data=problem.data,
            likelihood=problem.likelihood,
            penalty=by_feature.scaled(1 / divisor, 1 / divisor),
            divisor=divisor,
            curves=Curves.of_one_fit(history.entries_of(0), history.steps, history.columns) if history else Curves(),
            proof=Proof(task, ending),
        )

    @classmethod
    def trained(cls, training: TrainingSet, run: Run, result: Results) -> "Outcome":
        """Return the outcome of a training run, whose `result` has no leading axes."""
        options, config, theta = run.options, run.config, result.theta
        status, steps, objective = Status(int(result.status)), int(result.steps), float(result.objective)
        penalty_value = float(config.penalty_at(theta)) if np.any(config.penalty.l2) else 0
        columns = options.columns(training.score_names)
        has_proof = not options.takes_every_step and status not in UNUSABLE
        return cls(
            params=_contiguous(from_theta(theta)),
            objective=objective,
            loss=float(config.divisor) * (objective - penalty_value),
            status=status,
            steps=steps,
            data=training.data,
            likelihood=config.loss,
            penalty=config.penalty_with_decay(),
            divisor=float(config.divisor),
            curves=Curves.of_one_fit(result.history, options.entry_steps, columns) if options.history else Curves(),
            proof=Proof(*examined(training, run, theta, steps)) if has_proof else None,
            best_step=int(result.best_step) if options.patience else None,
        )


def reported(theta: Array, centre: Array, penalty: Penalty) -> Array:
    """Return an exact fit's theta for the rows as given. It sums to zero over the classes, where it can."""
    theta = shift_origin(theta, -centre) if may_hold(centre != 0) else theta
    return penalty.centred(penalty.project(theta))  # a fit in float32 has only kept to rounded bounds


def as_params(task: Task, theta: np.ndarray) -> Params:
    """Return one exact fit's parameters as users have them."""
    return _contiguous(from_theta(reported(theta, task.centre, task.problem.penalty)[0]))


def _contiguous(params: Params) -> Params:
    return Params(np.ascontiguousarray(params.coef), params.intercept[()])
