"""One fit to rows that have been placed: in memory, on a mesh, in a stream, or left there by a sweep."""

from abc import ABC, abstractmethod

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
from jaxlogreg.fitting.agreement import check_same_steps
from jaxlogreg.fitting.outcome import Outcome, as_params
from jaxlogreg.fitting.recorder import Recorder
from jaxlogreg.inputs.dataset import Dataset
from jaxlogreg.inputs.numbers import read_init
from jaxlogreg.inputs.request import Request
from jaxlogreg.inputs.strengths import spread_of, standardised
from jaxlogreg.interface.progress_bar import showing
from jaxlogreg.objective.components import PrincipalComponents
from jaxlogreg.objective.likelihoods import likelihood_for
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.problem import Point, Totals
from jaxlogreg.runtime.processes import processes_of
from jaxlogreg.scores.curves import History, Label
from jaxlogreg.scores.held_out import HeldOut
from jaxlogreg.solvers.convergence.second_attempt import continued_if_needed, leaving_steps_in_reserve
from jaxlogreg.solvers.dispatch import find_start, minimise
from jaxlogreg.solvers.planning import make_task
from jaxlogreg.solvers.state import Observer
from jaxlogreg.solvers.task import Task
from jaxlogreg.training.train import train
from jaxlogreg.training.training_set import Run, TrainingSet


class SingleFit(ABC):
    """A fit that is ready to be made. `penalty` is as the user stated it, before any standardising."""

    def __init__(
        self,
        data: Data,
        held_out: HeldOut | None,
        penalty: Penalty,
        request: Request,
        dataset: Dataset,
        checkpoint: Checkpoint | None = None,
        components: PrincipalComponents | None = None,
    ) -> None:
        self._data, self._held_out, self._penalty, self._request = data, held_out, penalty, request
        self._checkpoint, self._components = checkpoint, components  # a sweep may have found those of the rows
        self._totals = dataset.totals
        self._n_classes = len(dataset.classes.labels)
        self._init = read_init(request.init, dataset.classes.labels, dataset.encoding)

    @abstractmethod
    def run(self) -> Outcome:
        """Make the fit, or go on with it from its checkpoint, and return how it ended."""

    def _penalty_on(self, data: Data) -> Penalty:
        """Return the penalty on the coefficients of X as it is."""
        return standardised(self._penalty, spread_of(data)) if self._request.standardize else self._penalty

    def _record(self) -> Fields:
        """Return what a checkpoint knows the fit by, apart from its rows and its solver."""
        scores = record_of_scores(self._held_out, self._n_classes)
        return record_of_fit(self._request, self._penalty, self._init) | scores


class ExactFit(SingleFit):
    """A fit by an exact solver."""

    def run(self, so_far: SoFar | None = None) -> Outcome:
        """Return how the fit ends. It continues any steps and history that it has made `so_far`, or has saved."""
        with self._data.placement.arithmetic():
            saved = None
            if self._checkpoint:
                saved = SavedFit(self._checkpoint, self._record() | record_of_exact_solver(self._request))
                so_far = saved.resumed(self._request)
            so_far = so_far or SoFar(self._init, steps=0)
            history = self._request.new_history(self._held_out.scores.names if self._held_out else [], [Label()])
            if history and so_far.entries is not None:
                history.restore(0, so_far.entries)

            task = self._task_on(self._data)
            recorder = Recorder(task, history, self._held_out, self._request.record) if history else None
            start, passes = find_start(task, so_far.params)
            if recorder:
                recorder.add_passes(passes)
            observer = _saving(task, saved, history, recorder) if saved else recorder
            ending = minimise(leaving_steps_in_reserve(task), start._replace(steps=np.int32(so_far.steps)), observer)
            task, ending = continued_if_needed(task, ending, observer, lambda: self._task_on(self._data.widened()))
            return Outcome.solved(task, ending, history)

    def _task_on(self, data: Data) -> Task:
        penalty = self._penalty_on(data)
        return make_task(data, self._n_classes, penalty, self._request, self._totals, components=self._components)


class TrainedFit(SingleFit):
    """A training run, which is trained as a group of one."""

    def run(self) -> Outcome:
        data, request = self._data, self._request
        with data.placement.arithmetic():
            totals = self._totals or Totals.of(data, likelihood_for(self._n_classes))
            training = TrainingSet(data, self._n_classes, totals, self._held_out, self._init)
            run = Run(request, training.config_of(request, self._penalty_on(data)), variant_index=0)
            check_same_steps(processes_of(request.mesh), training, [run])
            saved = None
            if self._checkpoint:
                record = self._record() | record_of_training(request, training)
                run = run._replace(key=open_for_one_fit(self._checkpoint, record, (training, run)))
                saved = SavedRuns(self._checkpoint, training, [run])
            with showing(f"{request.most_steps:,} steps", 1) as bar, bar.section(1):
                results = train(training, [run], saved)
            return Outcome.trained(training, run, results.at((0, 0)))


def _saving(task: Task, saved: SavedFit, history: History | None, recorder: Recorder | None) -> Observer:
    """Return an observer that saves an exact fit at each step, and then shows the step to any recorder."""

    def observe(members: np.ndarray, point: Point, steps: np.ndarray) -> np.ndarray:
        saved.save(SoFar(as_params(task, point.theta), steps.item(), history.entries_of(0) if history else None))
        return recorder(members, point, steps) if recorder else np.zeros(steps.shape, bool)

    return observe
