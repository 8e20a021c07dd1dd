"""One fit to rows that have been placed: in memory, on a mesh, in a stream, or left there by a sweep."""

import numpy as np

from jaxlogreg.checkpoints.identity import (
    Fields,
    record_of_exact_solver,
    record_of_fit,
    record_of_scores,
    record_of_training,
)
from jaxlogreg.checkpoints.saved_fit import SavedFit, SoFar, open_for_one_fit
from jaxlogreg.checkpoints.saved_runs import SavedRuns
from jaxlogreg.checkpoints.store import Checkpoint
from jaxlogreg.data.block import Data
from jaxlogreg.fitting.outcome import Outcome, as_params
from jaxlogreg.fitting.recorder import Recorder
from jaxlogreg.inputs.dataset import Dataset
from jaxlogreg.inputs.numbers import read_init
from jaxlogreg.inputs.request import Request
from jaxlogreg.inputs.strengths import spread_of, standardised
from jaxlogreg.interface.progress_bar import showing
from jaxlogreg.objective.likelihoods import likelihood_for
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.problem import Point, Totals
from jaxlogreg.scores.curves import History, Label
from jaxlogreg.scores.held_out import HeldOut
from jaxlogreg.solvers.convergence.precision import minimise_in_enough_precision
from jaxlogreg.solvers.dispatch import find_start
from jaxlogreg.solvers.planning import make_task
from jaxlogreg.solvers.state import Observer
from jaxlogreg.solvers.task import Task
from jaxlogreg.training.train import train
from jaxlogreg.training.training_set import Run, TrainingSet


class SingleFit:
    """A fit that is ready to be made. `penalty` is as the user stated it, before any standardising."""

    def __init__(
        self, data: Data, held_out: HeldOut | None, penalty: Penalty, request: Request, dataset: Dataset
    ) -> None:
        self._data, self._held_out, self._penalty, self._request = data, held_out, penalty, request
        self._totals = dataset.totals
        self._n_classes = len(dataset.classes.labels)
        self._init = read_init(request.init, dataset.classes.labels, dataset.encoding)

    def run(self, checkpoint: Checkpoint | None = None) -> Outcome:
        """Make the fit, or go on with it from a checkpoint, and return how it ended."""
        with self._data.placement.arithmetic():
            if self._request.first_order:
                return self._trained(checkpoint)
            start = SoFar(self._init, steps=0)
            if checkpoint is None:
                return self.solved_from(start)
            saved = SavedFit(checkpoint, self._record() | record_of_exact_solver(self._request))
            return self.solved_from(saved.resumed(self._request) or start, saved)

    def solved_from(self, so_far: SoFar, saved: SavedFit | None = None) -> Outcome:
        """Return how an exact fit ends, which continues the steps and the history that it has made `so_far`."""
        history = self._request.new_history(self._held_out.scores.names if self._held_out else [], [Label()])
        if history and so_far.entries is not None:
            history.restore(0, so_far.entries)
        with self._data.placement.arithmetic():
            task = self._task_on(self._data)
            recorder = Recorder(task, history, self._held_out) if history else None
            start, passes = find_start(task, so_far.params)
            if recorder:
                recorder.add_passes(passes)
            observer = _saving(task, saved, history, recorder) if saved else recorder
            start = start._replace(steps=np.int32(so_far.steps))
            task, ending = minimise_in_enough_precision(
                task, start, observer, task_in_float64=lambda: self._task_on(self._data.widened())
            )
            return Outcome.solved(task, ending, history)

    def _task_on(self, data: Data) -> Task:
        return make_task(data, self._n_classes, self._penalty_on(data), self._request, self._totals)

    def _trained(self, checkpoint: Checkpoint | None) -> Outcome:
        """Return how a training run ends. It is trained as a group of one."""
        data, request = self._data, self._request
        totals = self._totals or Totals.of(data, likelihood_for(self._n_classes))
        training = TrainingSet(data, self._n_classes, totals, self._held_out, self._init)
        run, saved = Run(request, training.config_of(request, self._penalty_on(data)), variant_index=0), None
        if checkpoint:
            key = open_for_one_fit(checkpoint, self._record() | record_of_training(request, training), (training, run))
            run = run._replace(key=key)
            saved = SavedRuns(checkpoint, training, [run])
        with showing(f"{request.most_steps:,} steps", 1) as bar, bar.section(1):
            results = train(training, [run], saved)
        return Outcome.trained(training, run, results.at((0, 0)))

    def _penalty_on(self, data: Data) -> Penalty:
        """Return the penalty on the coefficients of X as it is."""
        return standardised(self._penalty, spread_of(data)) if self._request.standardize else self._penalty

    def _record(self) -> Fields:
        """Return what a checkpoint knows the fit by, apart from its rows and its solver."""
        scores = record_of_scores(self._held_out, self._n_classes)
        return record_of_fit(self._request, self._penalty, self._init) | scores


def _saving(task: Task, saved: SavedFit, history: History | None, recorder: Recorder | None) -> Observer:
    """Return an observer that saves an exact fit at each step, and then shows the step to any recorder."""

    def observe(members: np.ndarray, point: Point, steps: np.ndarray) -> np.ndarray:
        saved.save(SoFar(as_params(task, point.theta), steps.item(), history.entries_of(0) if history else None))
        return recorder(members, point, steps) if recorder else np.zeros(steps.shape, bool)

    return observe
