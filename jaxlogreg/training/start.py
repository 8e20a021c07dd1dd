"""Starting a group: from step 0, or from where a checkpoint has left its runs."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxlogreg.training.advance import Snapshots, snapshots_of
from jaxlogreg.training.convergence import ConvergenceCheck
from jaxlogreg.training.evaluate import Metrics, held_out_scores, losses_of
from jaxlogreg.training.group import Group, Observed, RunStates
from jaxlogreg.training.observe import evaluations_in, observe
from jaxlogreg.training.progress import before_the_start
from jaxlogreg.training.saving import SavedRun


def start(group: Group) -> tuple[RunStates, Observed]:
    """Return the runs at step 0, once their starting point has been evaluated and observed."""
    training, n_runs, theta = group.training, len(group.runs), group.first_theta
    null_losses = training.null_losses()[group.variant_indices]
    losses_at_zero = null_losses
    if not training.loss_at_zero_is_null_loss(group.options):
        losses_at_zero = _losses_at(group, np.zeros_like(theta))
    losses, penalties = losses_at_zero, np.zeros(n_runs)
    if theta.any():
        losses = _losses_at(group, theta)
        penalties = np.array([run.config.penalty_at(theta) for run in group.runs])
    objectives = losses / group.divisors + penalties

    distinct, index = _one_run_of_each_variant(group)
    scores = held_out_scores(group, _snapshots_at(theta, distinct))[index]
    metrics = Metrics(_snapshots_at(theta, np.arange(n_runs)), objectives[:, None], scores, sums=None)
    first = jax.tree.map(lambda array: array[:, 0], evaluations_in(metrics))
    valid = np.isfinite(objectives) & (null_losses > 0)
    progress = before_the_start(first, losses_at_zero / group.divisors, valid, group.limits)
    observed = observe(group, Observed(progress, [ConvergenceCheck()] * n_runs), metrics)
    return group.first_states(np.arange(n_runs)), observed


def resume(group: Group, saved: Sequence[SavedRun]) -> tuple[RunStates, Observed]:
    """Return the runs as they were saved. Those that are still running are all at one step."""
    progress = jax.tree.map(lambda *values: np.stack(values), *(run.progress for run in saved))
    group.stepping_seconds[:] = [run.stepping_seconds for run in saved]
    group.evaluating_seconds[:] = [run.evaluating_seconds for run in saved]
    for index, run in enumerate(saved):
        if group.history and run.entries is not None:
            group.history.restore(index, run.entries)
    states = {index: run.state for index, run in enumerate(saved) if run.state and run.is_running}
    return group.states_from(saved[0].step, states), Observed(progress, [run.check for run in saved])


def _losses_at(group: Group, theta: np.ndarray) -> np.ndarray:
    """Return each run's loss of the rows at one theta. Runs on the same variant of the rows have the same."""
    distinct, index = _one_run_of_each_variant(group)
    return losses_of(group, _snapshots_at(theta, distinct))[index]


def _one_run_of_each_variant(group: Group) -> tuple[np.ndarray, np.ndarray]:
    """Return one run for each variant of the rows, and for every run the index of its variant among those."""
    return np.unique(group.variant_indices, return_index=True, return_inverse=True)[1:]


def _snapshots_at(theta: np.ndarray, runs: np.ndarray) -> Snapshots:
    """Return the snapshots of some runs at step 0, where all have the same theta."""
    return snapshots_of(runs, np.broadcast_to(theta, (len(runs), *theta.shape)))
