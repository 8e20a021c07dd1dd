"""One fit to rows that have been placed: in memory, on a mesh, in a stream, or left there by a sweep."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxlogreg.checkpoints import earlier
from jaxlogreg.checkpoints.identity import (
    KIND,
    Fields,
    by_key,
    record_of_fit,
    record_of_scores,
    record_of_training,
    run_key,
)
from jaxlogreg.checkpoints.saved_runs import SavedRuns
from jaxlogreg.checkpoints.store import Checkpoint, Saved
from jaxlogreg.data.block import Data
from jaxlogreg.fitting.outcome import Outcome, as_params
from jaxlogreg.fitting.recorder import Recorder
from jaxlogreg.inputs.dataset import Dataset
from jaxlogreg.inputs.numbers import read_init
from jaxlogreg.inputs.request import Request
from jaxlogreg.inputs.strengths import spread_of, standardised
from jaxlogreg.objective.likelihoods import likelihood_for
from jaxlogreg.objective.params import Params, joined, split
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.problem import Point, Totals
from jaxlogreg.progress import showing
from jaxlogreg.scores.curves import History
from jaxlogreg.scores.held_out import HeldOut
from jaxlogreg.solvers.convergence.precision import float64_would_go_further, leaving_steps_for_float64
from jaxlogreg.solvers.dispatch import find_start, minimise
from jaxlogreg.solvers.planning import make_task
from jaxlogreg.solvers.state import Observer
from jaxlogreg.solvers.task import Task
from jaxlogreg.training.loop import train
from jaxlogreg.training.member import Member, new_member
from jaxlogreg.training.training_set import TrainingSet

_EXACT_FIT: Fields = {KIND: "exact"}  # its parameters are a start for any other setting


class SoFar(NamedTuple):
    """Where an exact fit stands."""

    params: Params | None  # None before its start
    steps: int
    history: History | None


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
    if request.first_order:
        with data.placement.arithmetic():
            return _trained(data, held_out, penalty, request, dataset, checkpoint)
    so_far = so_far or SoFar(_first_params(request, dataset, checkpoint), 0, history_of(request, held_out))
    history = so_far.history
    with data.placement.arithmetic():
        n_classes = len(dataset.classes.labels)
        task = make_task(data, n_classes, _scaled(penalty, request, data), request, dataset.totals)
        recorder = Recorder(task, [history], held_out) if history else None
        start, passes = find_start(task, so_far.params)
        if recorder:
            recorder.charge(passes)
        observer = _saving(task, checkpoint, recorder) if checkpoint else recorder
        ending = minimise(leaving_steps_for_float64(task), start._replace(steps=np.int32(so_far.steps)), observer)
        outcome = Outcome.solved(task, ending, history)
    if not float64_would_go_further(task, ending):
        return outcome
    held_out = held_out and replace(held_out, rows=held_out.rows.widened())
    so_far = SoFar(outcome.params, outcome.steps, history)
    return fit_placed(data.widened(), held_out, penalty, request, dataset, checkpoint, so_far)


def history_of(request: Request, held_out: HeldOut | None) -> History | None:
    """Return an empty history, if the request keeps one."""
    names = held_out.scores.names if held_out else []
    return History(int(request.history), names, request.goal, request.callback) if request.history else None


def _first_params(request: Request, dataset: Dataset, checkpoint: Checkpoint | None) -> Params | None:
    init = read_init(request.init, dataset.classes.labels, dataset.encoding)
    saved = checkpoint and checkpoint.saved(_open(checkpoint, _EXACT_FIT, None))
    return split(saved[0].arrays["theta"]) if saved else init


def _scaled(penalty: Penalty, request: Request, data: Data) -> Penalty:
    return standardised(penalty, spread_of(data)) if request.standardize else penalty


def _trained(
    data: Data,
    held_out: HeldOut | None,
    penalty: Penalty,
    request: Request,
    dataset: Dataset,
    checkpoint: Checkpoint | None,
) -> Outcome:
    n_classes, init = len(dataset.classes.labels), read_init(request.init, dataset.classes.labels, dataset.encoding)
    training = TrainingSet(data, n_classes, dataset.totals or Totals.of(data, likelihood_for(n_classes)), held_out)
    member = new_member(training, request, training.recipe(request, _scaled(penalty, request, data)), init)
    member.history = history_of(request, held_out)
    if checkpoint:
        record = (
            record_of_fit(request, penalty, init) | record_of_scores(training) | record_of_training(request, training)
        )
        member.key = _open(checkpoint, record, member)
    with showing(f"{request.most_steps:,} steps", 1) as progress, progress.part(1):
        train([member], SavedRuns(checkpoint, [member]) if checkpoint else None)
    return Outcome.trained(member)


def _open(checkpoint: Checkpoint, record: Fields, member: Member | None) -> str:
    """Open the checkpoint for one fit, and return that fit's key."""
    for file in checkpoint.open_for(by_key([record])):
        earlier.take_up_fit(checkpoint, file, _key_of(record), member)
    return _key_of(record)


def _key_of(record: Fields) -> str:
    (setting_key,) = by_key([record])
    return run_key(setting_key, 0)


def _saving(task: Task, checkpoint: Checkpoint, recorder: Recorder | None) -> Observer:
    def observe(members: np.ndarray, point: Point, steps: np.ndarray) -> np.ndarray:
        checkpoint.put(Saved([_key_of(_EXACT_FIT)], {"theta": joined(as_params(task, point.theta))}, {"progress": []}))
        if not task.problem.data.in_memory or checkpoint.is_due():  # a stream's pass costs far more than a write
            checkpoint.write()
        return recorder(members, point, steps) if recorder else np.zeros(steps.shape, bool)

    return observe
