"""Whether a run with a `tol` has reached the optimum. The exact solvers' gap estimate and guards decide."""

from typing import NamedTuple, cast

import numpy as np

from jaxlogreg.members import take_members
from jaxlogreg.objective.likelihoods import Likelihood
from jaxlogreg.objective.problem import Problem, penalised
from jaxlogreg.solvers.convergence.gap_estimate import Reviewed, first_with_a_verdict
from jaxlogreg.solvers.convergence.review import review
from jaxlogreg.solvers.convergence.wide_separation import checked_status
from jaxlogreg.solvers.planning import make_gap_estimator
from jaxlogreg.solvers.preconditioners import Summary
from jaxlogreg.solvers.rounds import begin
from jaxlogreg.solvers.state import Ending, State, WarmStart
from jaxlogreg.solvers.status import RUNNING, Status
from jaxlogreg.solvers.task import Task
from jaxlogreg.training.training_set import Run, TrainingSet


def gap_estimator_of(training: TrainingSet, run: Run) -> Task:
    """Return the task by which the exact solvers judge a run: that of the objective which the run really minimises."""
    config = run.config
    data, totals = take_members((training.data, training.totals), [run.variant_index])
    penalty = config.penalty_with_decay().for_theta(data.shape[1], config.fit_intercept)
    problem = Problem(data, cast(Likelihood, config.loss), penalty.scaled(config.divisor, config.divisor))
    return make_gap_estimator(problem, totals, run.options)


def examined(training: TrainingSet, run: Run, theta: np.ndarray, steps: int) -> tuple[Task, Ending]:
    """Return what the exact solvers find at a run's final theta, for standard errors and warnings."""
    task = gap_estimator_of(training, run)
    state = review(task, begin(task, WarmStart(theta[None], steps=np.int32(steps))))
    return task, Ending.of(state, Summary.of(state.preconditioner))


class ConvergenceCheck(NamedTuple):
    """What the test of one run's tolerance remembers from one evaluation to the next."""

    reviewed: Reviewed | None = None  # all that a checkpoint needs to keep
    collinear: bool = False  # whether the run has converged to one of many optima
    estimator: tuple[Task, State] | None = None

    def after(
        self,
        training: TrainingSet,
        run: Run,
        steps: np.ndarray,
        thetas: np.ndarray,
        sums: tuple[np.ndarray, np.ndarray] | None,
    ) -> tuple["ConvergenceCheck", np.ndarray]:
        """Return the check after some evaluations of the run, and for each evaluation a status or RUNNING.

        `sums` are the loss of the rows and its gradient at each theta. They are None at the start of a run.
        """
        thetas = np.asarray(thetas, float)
        task, state = self.estimator or self._first_estimator(training, run, thetas[:1])
        penalty = task.problem.penalty
        thetas = penalty.snapped(thetas, task.problem.eps)  # float32 leaves them just off a bound
        points = state.point if sums is None else penalised(penalty, thetas, *sums)
        state, found = first_with_a_verdict(task, state, points, steps[:, None, None])

        verdicts, collinear = np.full(len(steps), RUNNING, np.int32), False
        if found is not None:
            index, last = found
            status = checked_status(task, last.point.theta, last.verdict.status, last.steps)[0].item()
            if status != Status.MAX_STEPS:  # which the run's own limits give
                verdicts[index] = status
                collinear = bool(last.preconditioner.nullity.any()) and not np.all(penalty.l2[..., :-1] > 0)
        return ConvergenceCheck(Reviewed(state.point.theta, state.verdict), collinear, (task, state)), verdicts

    def _first_estimator(self, training: TrainingSet, run: Run, theta: np.ndarray) -> tuple[Task, State]:
        """Return the estimator at theta, or for a resumed run at its last review."""
        task = gap_estimator_of(training, run)
        return task, self.reviewed.state(task) if self.reviewed else begin(task, WarmStart(theta))
