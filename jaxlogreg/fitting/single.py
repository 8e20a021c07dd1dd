"""One fit to rows that have been placed: in memory, on a mesh, in a stream, or left there by a sweep."""

from dataclasses import replace

import numpy as np

from jaxlogreg.checkpoints.identity import (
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
from jaxlogreg.objective.params import Params
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.problem import Point, Totals
from jaxlogreg.scores.curves import History
from jaxlogreg.scores.held_out import HeldOut
from jaxlogreg.solvers.convergence.precision import float64_would_go_further, leaving_steps_for_float64
from jaxlogreg.solvers.dispatch import find_start, minimise
from jaxlogreg.solvers.planning import make_task
from jaxlogreg.solvers.state import Observer
from jaxlogreg.solvers.task import Task
from jaxlogreg.training.loop import train
from jaxlogreg.training.member import new_member
from jaxlogreg.training.training_set import TrainingSet


def fit_placed(
    data: Data,
    held_out: HeldOut | None,
    penalty: Penalty,
    request: Request,
    dataset: Dataset,
    checkpoint: Checkpoint | None = None,
    so_far: SoFar | None = None,
) -> Outcome:
    """Return how the fit ended. An exact fit goes on from `so_far`, and in float64 if float32 is too coarse for it."""
    n_classes, init = len(dataset.classes.labels), read_init(request.init, dataset.classes.labels, dataset.encoding)
    with data.placement.arithmetic():
        if request.first_order:
            return _trained(data, held_out, penalty, request, dataset, init, checkpoint)
        so_far, saved = so_far or SoFar(init, 0, history_of(request, held_out)), None
        if checkpoint:
            record = record_of_fit(request, penalty, init) | record_of_scores(held_out, n_classes)
            saved = SavedFit(checkpoint, record | record_of_exact_solver(request))
            so_far = saved.resumed(so_far, request.max_steps)

    while True:
        with data.placement.arithmetic():
            task = make_task(data, n_classes, _scaled(penalty, request, data), request, dataset.totals)
            recorder = Recorder(task, [so_far.history], held_out) if so_far.history else None
            start, passes = find_start(task, so_far.params)
            if recorder:
                recorder.charge(passes)
            observer = _saving(task, saved, so_far.history, recorder) if saved else recorder
            ending = minimise(leaving_steps_for_float64(task), start._replace(steps=np.int32(so_far.steps)), observer)
            outcome = Outcome.solved(task, ending, so_far.history)
        if not float64_would_go_further(task, ending):
            return outcome
        data, held_out = data.widened(), held_out and replace(held_out, rows=held_out.rows.widened())
        so_far = so_far._replace(params=outcome.params, steps=outcome.steps)


def history_of(request: Request, held_out: HeldOut | None) -> History | None:
    """Return an empty history, if the request keeps one."""
    names = held_out.scores.names if held_out else []
    return History(int(request.history), names, request.goal, request.callback) if request.history else None


def _scaled(penalty: Penalty, request: Request, data: Data) -> Penalty:
    return standardised(penalty, spread_of(data)) if request.standardize else penalty


def _trained(
    data: Data,
    held_out: HeldOut | None,
    penalty: Penalty,
    request: Request,
    dataset: Dataset,
    init: Params | None,
    checkpoint: Checkpoint | None,
) -> Outcome:
    n_classes = len(dataset.classes.labels)
    training = TrainingSet(data, n_classes, dataset.totals or Totals.of(data, likelihood_for(n_classes)), held_out)
    member = new_member(training, request, training.recipe(request, _scaled(penalty, request, data)), init)
    member.history = history_of(request, held_out)
    if checkpoint:
        record = record_of_fit(request, penalty, init) | record_of_scores(held_out, n_classes)
        member.key = open_for_one_fit(checkpoint, record | record_of_training(request, training), member)
    with showing(f"{request.most_steps:,} steps", 1) as progress, progress.part(1):
        train([member], SavedRuns(checkpoint, [member]) if checkpoint else None)
    return Outcome.trained(member)


def _saving(task: Task, saved: SavedFit, history: History | None, recorder: Recorder | None) -> Observer:
    def observe(members: np.ndarray, point: Point, steps: np.ndarray) -> np.ndarray:
        saved.save(as_params(task, point.theta), steps.item(), history)
        return recorder(members, point, steps) if recorder else np.zeros(steps.shape, bool)

    return observe
