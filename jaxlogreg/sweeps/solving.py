"""Fitting the settings of a sweep: each goes to the exact solvers or to training. One warning tells of any failures."""

from collections import defaultdict
from collections.abc import Sequence

import jax
import numpy as np

from jaxlogreg.fitting.diagnosis import REMEDIES, remedy
from jaxlogreg.interface.progress_bar import showing
from jaxlogreg.interface.warning import warn
from jaxlogreg.solvers.results import Results
from jaxlogreg.solvers.status import UNUSABLE, Status
from jaxlogreg.sweeps.exact.path import solve_exactly
from jaxlogreg.sweeps.settings import Setting, walking_order
from jaxlogreg.sweeps.shared_data import SharedData
from jaxlogreg.sweeps.training_runs import train_settings


def fit_settings(shared_data: SharedData, settings: Sequence[Setting]) -> Results:
    """Return every setting's fit to every split."""
    paths = _paths_of_exact_fits(settings)
    trained = [index for index, setting in enumerate(settings) if setting.options.first_order]
    n_fits = len(settings) * shared_data.splits.count
    with shared_data.rows.placement.arithmetic(), showing(f"{n_fits:,} fits", n_fits) as bar:
        results = [solve_exactly(shared_data, [settings[index] for index in path], bar) for path in paths]
        if trained:
            results.append(train_settings(shared_data, [settings[index] for index in trained], bar))
    return Results.in_order(results, [*paths, trained])


def _paths_of_exact_fits(settings: Sequence[Setting]) -> list[list[int]]:
    """Return the indices of exact settings that differ only in their strengths, each list in its walking order."""
    exact = [index for index, setting in enumerate(settings) if not setting.options.first_order]
    if not exact:
        return []
    paths = defaultdict(list)
    for index in np.take(exact, walking_order([settings[index] for index in exact])).tolist():
        penalty, options = settings[index].penalty, settings[index].options
        kind = jax.tree.structure(penalty), float(options.label_smoothing), options.max_steps, options.solver
        paths[kind].append(index)
    return list(paths.values())


def warn_of_failures(results: Results, settings: Sequence[Setting]) -> None:
    """Give one warning for all the fits that are not at a unique optimum, with a remedy for each cause."""
    takes_every_step = np.array([setting.options.takes_every_step for setting in settings])[:, None]
    ended_as_asked = takes_every_step & (results.status == Status.MAX_STEPS)
    lacks_a_class = results.lacking.any(-1) & ~np.isin(results.status, UNUSABLE)
    counts = {status: int(((results.status == status) & ~ended_as_asked & ~lacks_a_class).sum()) for status in REMEDIES}
    n_lacking = int(lacks_a_class.sum())
    n_collinear = int((results.collinear & (results.status == Status.CONVERGED)).sum())

    on_a_sum = settings[0].options.reduction == "sum"
    notes = [f"{count:,} {status.name}: {remedy(status, on_a_sum)}" for status, count in counts.items() if count]
    if n_lacking:
        notes.append(f"{n_lacking:,} on rows that lack a class, which no penalty fixes: Merge or drop rare classes.")
    if n_collinear:
        notes.append(
            f"{n_collinear:,} with collinear or constant columns, so not unique: Drop a column, or add a penalty (l2). "
            "If X has its own intercept column, pass fit_intercept=False."
        )
    if notes:
        failed = sum(counts.values()) + n_lacking + n_collinear
        warn(f"{failed:,} of {results.status.size:,} fits are not at a unique optimum (see .status). {' '.join(notes)}")
