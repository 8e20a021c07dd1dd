"""The fit of a sweep's best setting to all the rows."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from jaxlogreg.checkpoints.saved_fit import SoFar
from jaxlogreg.checkpoints.store import Checkpoint
from jaxlogreg.fitting.outcome import Outcome
from jaxlogreg.fitting.single import ExactFit, TrainedFit
from jaxlogreg.inputs.request import Request
from jaxlogreg.interface.warning import warn
from jaxlogreg.objective.params import from_theta
from jaxlogreg.scores.curves import without_filler
from jaxlogreg.scores.held_out import HeldOut
from jaxlogreg.solvers.results import Results
from jaxlogreg.solvers.status import Status
from jaxlogreg.sweeps.settings import Setting
from jaxlogreg.sweeps.study import Study
from jaxlogreg.sweeps.training_runs import runs_of
from jaxlogreg.training.rules.family import built


def fit_to_all_the_rows(study: Study, setting: Setting, members: Results) -> Outcome:
    """Return the setting's fit to all the rows. `members` are its fits in the sweep, (seeds, folds).

    Without `cv` a member has had all the rows already. It is returned as it ended, unless it is an exact fit at an
    optimum, which is solved again to the precision of a single fit.
    """
    request = replace(setting.options, callback=None, goal=None, patience=None)
    member = members.at((0, 0))
    if request.first_order:
        return (
            _trained_again(study, setting, request, members)
            if study.cross_validated
            else _as_trained(study, setting, member)
        )
    if not study.cross_validated and member.status in (Status.STOPPED_EARLY, Status.MAX_STEPS):
        return _as_solved(study, setting, request, member)
    if components := study.shared_data.components_for([setting]):  # their steps are cheap, but many from afar
        if np.all(members.status[0] == Status.CONVERGED):
            request = replace(request, init=from_theta(members.theta[0].mean(0)))
        return ExactFit(study.shared_data.rows, None, setting.penalty, request, study.dataset, None, components).run()
    if not study.shared_data.data.in_memory:  # a stream's passes are expensive, and its member has made this very fit
        request = replace(request, init=from_theta(member.theta))
    return _exact_fit(study, setting, request).run()


def _as_trained(study: Study, setting: Setting, member: Results) -> Outcome:
    """Return the outcome of a training run of the sweep."""
    shared_data = study.shared_data_for(study.folds_of(setting))
    with shared_data.data.placement.arithmetic():
        training, (run,) = runs_of(shared_data, [setting], [0])
        return Outcome.trained(training, run, member)


def _as_solved(study: Study, setting: Setting, request: Request, member: Results) -> Outcome:
    """Return the outcome of an exact member that stopped short. The solver takes no step, and only describes it."""
    so_far = SoFar(from_theta(member.theta), int(member.steps), without_filler(member.history))
    outcome = _exact_fit(study, setting, replace(request, max_steps=so_far.steps)).run(so_far)
    return replace(outcome, status=Status(int(member.status)))


def _trained_again(study: Study, setting: Setting, request: Request, members: Results) -> Outcome:
    """Return a new training run on all the rows. If the folds stopped early, it takes the mean of their best steps."""
    stopped_early = bool(setting.options.patience or (members.status == Status.STOPPED_EARLY).any())
    request = replace(request, solver=built(request.solver))
    if stopped_early:
        request = replace(request, max_steps=round(members.best_step.mean()))
        if not request.max_steps:
            warn(
                "The best setting's folds stopped at their start, so its refit takes no step and is not trained. "
                "A goal was met there, or no step did better: ask for more, or try a lower learning rate."
            )
    checkpoint = None
    if of_sweep := study.shared_data.checkpoint:
        checkpoint = Checkpoint(
            of_sweep.file_of_refit(setting.key, request.most_steps), of_sweep.data, study.inputs.processes
        )
    with checkpoint or nullcontext():
        data, held_out = study.shared_data.data, _held_out(study, setting)
        outcome = TrainedFit(data, held_out, setting.penalty, request, study.dataset, checkpoint).run()
    if not stopped_early:
        return outcome
    status = Status.STOPPED_EARLY if outcome.status == Status.MAX_STEPS else outcome.status
    return replace(outcome, status=status, best_step=outcome.steps if setting.options.patience else None)


def _exact_fit(study: Study, setting: Setting, request: Request) -> ExactFit:
    return ExactFit(study.shared_data.data, _held_out(study, setting), setting.penalty, request, study.dataset)


def _held_out(study: Study, setting: Setting) -> HeldOut | None:
    """Return the rows of the refit's held-out curves. It has some only if the sweep was given `validation`."""
    if not study.validation:
        return None
    return study.shared_data_for(study.folds_of(setting)).held_out([0], study.shared_data.data)
