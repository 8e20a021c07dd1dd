"""A sweep of training runs."""

from collections.abc import Sequence

import numpy as np

from jaxlogreg.checkpoints.saved_runs import SavedRuns
from jaxlogreg.fitting.agreement import check_same_steps
from jaxlogreg.inference.covariance import log_evidence
from jaxlogreg.inputs.strengths import standardised
from jaxlogreg.interface.progress_bar import ProgressBar
from jaxlogreg.members import take_members
from jaxlogreg.runtime.chunks import in_chunks
from jaxlogreg.runtime.processes import processes_of
from jaxlogreg.solvers.preconditioners.hessian import exact_hessian
from jaxlogreg.solvers.results import Results
from jaxlogreg.solvers.status import Status
from jaxlogreg.sweeps.settings import Setting
from jaxlogreg.sweeps.shared_data import SharedData
from jaxlogreg.training.convergence import examined
from jaxlogreg.training.train import train
from jaxlogreg.training.training_set import Run, TrainingSet


def train_settings(shared_data: SharedData, settings: list[Setting], bar: ProgressBar) -> Results:
    """Return the results of a training run of every setting on every split.

    All the splits train together if memory allows. Folds with held-out curves or `patience` train one at a time. A
    fold's batches are drawn from all N rows, in which its held-out rows have no weight.
    """
    by_chunk = []
    for splits in in_chunks(range(shared_data.splits.count), shared_data.most_splits):
        training, runs = runs_of(shared_data, settings, splits)
        check_same_steps(processes_of(shared_data.request.mesh), training, runs)
        checkpoint = SavedRuns(shared_data.checkpoint, training, runs) if shared_data.checkpoint else None
        with bar.section(len(runs)):
            results = train(training, runs, checkpoint, shared_data.devices, shared_data.request.max_members)
        if shared_data.evidence:
            for index in np.flatnonzero(results.status == Status.CONVERGED):
                results.log_evidence[index] = _log_evidence(training, runs[index], results.at((index, 0)))
        by_chunk.append(Results(*(field.reshape(len(settings), len(splits), *field.shape[2:]) for field in results)))
    return Results.joined(by_chunk, axis=1)


def runs_of(
    shared_data: SharedData, settings: Sequence[Setting], splits: Sequence[int]
) -> tuple[TrainingSet, list[Run]]:
    """Return the rows of some consecutive splits, and a run of each setting on each of them, setting by setting."""
    data, totals, spread = shared_data.split(shared_data.data, splits)
    held_out = shared_data.held_out(splits, data)
    training = TrainingSet(data, shared_data.n_classes, totals, held_out, shared_data.init, shared_data.traces)
    runs = []
    for setting in settings:
        for index, split in enumerate(splits):
            penalty = setting.penalty
            if spread is not None:
                penalty = standardised(penalty, take_members(spread, [index]))
            config = training.config_of(setting.options, penalty, index)
            runs.append(Run(setting.options, config, index, setting.label(split), setting.run_key(split)))
    return training, runs


def _log_evidence(training: TrainingSet, run: Run, result: Results) -> float:
    """Return the Laplace approximation to the log evidence, for a run that has converged."""
    task, ending = examined(training, run, result.theta, int(result.steps))
    return log_evidence(task.problem, ending.point, exact_hessian(task.problem, ending.point.theta)).item()
