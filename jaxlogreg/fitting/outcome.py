"""How one fit ended, whether an exact solver or a training run made it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.data.block import Data
from jaxlogreg.objective.params import Params, from_theta, shift_origin
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.runtime.control import may_hold
from jaxlogreg.scores.curves import History
from jaxlogreg.solvers.state import Ending
from jaxlogreg.solvers.status import UNUSABLE, Status
from jaxlogreg.solvers.task import Task
from jaxlogreg.training.member import Member


class Proof(NamedTuple):
    """What the exact side has found at a fit's parameters."""

    task: Task
    ending: Ending


@dataclass(frozen=True)
class Outcome:
    params: Params
    objective: float
    loss: float  # the sum over rows
    status: Status
    steps: int
    data: Data
    likelihood: Any  # or a loss of the user's own
    penalty: Penalty  # by feature and as users state it, with any weight decay that amounts to a ridge
    divisor: float
    history: History | None
    proof: Proof | None  # None for a run that never asked how far it had to go
    best_step: int | None = None

    @classmethod
    def solved(cls, task: Task, ending: Ending, history: History | None) -> "Outcome":
        problem, point, divisor = task.problem, ending.point, task.divisor.item()
        by_feature = jax.tree.map(lambda on_theta: on_theta[0, 0, :-1], problem.penalty)
        return cls(
            as_params(task, point.theta),
            point.value.item() / divisor,
            (point.value - problem.penalty.value(point.theta)).item(),
            Status(ending.status.item()),
            ending.steps.item(),
            problem.data,
            problem.likelihood,
            by_feature.scaled(1 / divisor, 1 / divisor),
            divisor,
            history,
            Proof(task, ending),
        )

    @classmethod
    def trained(cls, member: Member) -> "Outcome":
        (look, status, steps), recipe = member.result(), member.recipe
        theta, divisor = member.as_reported(look.theta), float(recipe.divisor)
        judged = not member.options.every_step and status not in UNUSABLE
        return cls(
            _contiguous(from_theta(theta)),
            look.value,
            divisor * (look.value - (float(recipe.penalty_at(theta)) if np.any(recipe.penalty.l2) else 0)),
            status,
            steps,
            member.training.data,
            recipe.loss,
            replace(recipe.penalty, l2=recipe.penalty.l2 + recipe.rule.implied_l2),
            divisor,
            member.history,
            Proof(*member.judged(theta, steps)) if judged else None,
            look.step if member.options.patience else None,
        )


def reported(theta: Array, centre: Array, penalty: Penalty) -> Array:
    """Return an exact fit's theta for the rows as given. Over classes it sums to zero, unless the penalty decides."""
    theta = shift_origin(theta, -centre) if may_hold(centre != 0) else theta
    return penalty.centred(penalty.project(theta))  # a fit in float32 has only kept to rounded bounds


def as_params(task: Task, theta: np.ndarray) -> Params:
    """Return one exact fit's parameters as users have them."""
    return _contiguous(from_theta(reported(theta, task.centre, task.problem.penalty)[0]))


def _contiguous(params: Params) -> Params:
    return Params(np.ascontiguousarray(params.coef), params.intercept[()])
