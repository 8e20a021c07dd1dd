"""One fit to rows that have been placed: in memory, on a mesh, in a stream, or left there by a sweep."""

from dataclasses import replace

import numpy as np

from jaxlogreg.data.block import Data
from jaxlogreg.fitting.checkpoint import Checkpoint, Record
from jaxlogreg.fitting.identity import identity_of_runs
from jaxlogreg.fitting.outcome import Outcome, as_params
from jaxlogreg.fitting.recorder import Recorder
from jaxlogreg.fitting.saved_runs import SavedRuns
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
from jaxlogreg.solvers.convergence.guards import too_flat
from jaxlogreg.solvers.convergence.precision import float64_would_go_further
from jaxlogreg.solvers.dispatch import find_start, minimise
from jaxlogreg.solvers.planning import make_task
from jaxlogreg.solvers.state import Observer
from jaxlogreg.solvers.status import Status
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
) -> Outcome:
    """Return how the fit ended. An exact fit that float32 is too coarse for goes on, or is made again, in float64."""
    with data.placement.arithmetic():
        scaled = standardised(penalty, spread_of(data)) if request.standardize else penalty
        if request.first_order:
            return _trained(data, held_out, scaled, request, dataset, checkpoint)
        n_classes, history = len(dataset.classes.labels), history_of(request, held_out)
        task = make_task(data, n_classes, scaled, request, dataset.totals)
        recorder = Recorder(task, [history], held_out) if history else None
        start, passes = find_start(task, _first_params(request, dataset, data.shape[1], checkpoint))
        if recorder:
            recorder.charge(passes)
        ending = minimise(task, start, _saving(task, checkpoint, recorder) if checkpoint else recorder)
        outcome = Outcome.solved(task, ending, history)
    flat = data.placement != data.placement.widest() and too_flat(ending.curvature, task.problem.eps).any()
    if outcome.status == Status.STOPPED_EARLY or not (flat or float64_would_go_further(task, ending)):
        return outcome
    data, held_out = data.widened(), held_out and replace(held_out, rows=held_out.rows.widened())
    taken = 0
    if not (flat or request.history):  # so that float64 has only to finish, and no curve is cut short
        taken = outcome.steps
        request = replace(request, init=outcome.params, max_steps=int(task.stopping.max_steps) - taken)
    outcome = fit_placed(data, held_out, penalty, request, dataset, checkpoint)
    return replace(outcome, steps=taken + outcome.steps)


def history_of(request: Request, held_out: HeldOut | None) -> History | None:
    """Return an empty history, if the request keeps one."""
    names = held_out.scores.names if held_out else []
    return History(int(request.history), names, request.goal, request.callback) if request.history else None


def _trained(
    data: Data,
    held_out: HeldOut | None,
    penalty: Penalty,
    request: Request,
    dataset: Dataset,
    checkpoint: Checkpoint | None,
) -> Outcome:
    n_classes = len(dataset.classes.labels)
    training = TrainingSet(data, n_classes, dataset.totals or Totals.of(data, likelihood_for(n_classes)), held_out)
    init = read_init(request.init, dataset.classes.labels, data.shape[1])
    member = new_member(training, request, training.recipe(request, penalty), init)
    member.history = history_of(request, held_out)
    if checkpoint:
        checkpoint.check(identity_of_runs([request], [member.recipe], training))
    with showing(f"{request.most_steps:,} steps", 1) as progress, progress.part(1):
        train([member], SavedRuns(checkpoint, [member]) if checkpoint else None)
    return Outcome.trained(member)


def _first_params(request: Request, dataset: Dataset, n_features: int, checkpoint: Checkpoint | None) -> Params | None:
    init = request.init
    if checkpoint:  # which keeps only the parameters: they are a sound start whatever the settings
        checkpoint.check({"kind of solver": "exact"})
        init = split(saved.arrays["theta"]) if (saved := checkpoint.saved(0)) else init
    return read_init(init, dataset.classes.labels, n_features)


def _saving(task: Task, checkpoint: Checkpoint, recorder: Recorder | None) -> Observer:
    def observe(members: np.ndarray, point: Point, steps: np.ndarray) -> np.ndarray:
        checkpoint.put(0, Record({"theta": joined(as_params(task, point.theta))}, {}))
        if not task.problem.data.in_memory or checkpoint.is_due():  # a stream's pass costs far more than a write
            checkpoint.write()
        return recorder(members, point, steps) if recorder else np.zeros(steps.shape, bool)

    return observe
