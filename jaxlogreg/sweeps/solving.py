"""Solving a batch: each setting goes to its engine, and what went wrong is told in one warning."""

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
from jaxlogreg.sweeps.training_runs import train_all
from jaxlogreg.training.member import Member


def fit_settings(shared_data: SharedData, settings: Sequence[Setting]) -> tuple[Results, dict[int, Member]]:
    """Return every setting's fit to every split. With one split, also each training run, by its setting's `place`."""
    kinds, count = defaultdict(list), len(settings) * shared_data.splits.count
    for index in walking_order(settings):
        penalty, options = settings[index][:2]
        if not options.first_order:  # those that differ in more than numbers are solved apart
            kinds[
                jax.tree.structure(penalty), float(options.label_smoothing), options.max_steps, options.solver
            ].append(index)
    places, runs = list(kinds.values()), {}
    with shared_data.rows.placement.arithmetic(), showing(f"{count:,} fits", count) as progress:
        parts = [solve_exactly(shared_data, [settings[index] for index in indices], progress) for indices in places]
        if trained := [index for index, setting in enumerate(settings) if setting.options.first_order]:
            results, members = train_all(shared_data, [settings[index] for index in trained], progress)
            parts, places = [*parts, results], [*places, trained]
            if shared_data.splits.count == 1:
                runs = {settings[index].place: member for index, member in zip(trained, members, strict=True)}
    return Results.in_order(parts, places), runs


def warn_of_failures(results: Results, settings: Sequence[Setting]) -> None:
    """Give one warning for the whole batch."""
    every_step = np.array([setting.options.every_step for setting in settings])[:, None]
    as_asked, on_a_sum = every_step & (results.status == Status.MAX_STEPS), settings[0].options.reduction == "sum"
    lacking = results.lacking.any(-1) & ~np.isin(results.status, UNUSABLE)
    counts = {status: int(((results.status == status) & ~as_asked & ~lacking).sum()) for status in REMEDIES}
    notes = [f"{count:,} {status.name}: {remedy(status, on_a_sum)}" for status, count in counts.items() if count]
    if lacking.any():
        notes.append(
            f"{lacking.sum():,} on rows that lack a class, which no penalty mends: Merge or drop rare classes."
        )
    if collinear := int((results.collinear & (results.status == Status.CONVERGED)).sum()):
        notes.append(
            f"{collinear:,} with collinear or constant columns, so not unique: Drop a column, or add a penalty (l2). "
            "If X has its own intercept column, pass fit_intercept=False."
        )
    if notes:
        failed = sum(counts.values()) + int(lacking.sum()) + collinear
        warn(f"{failed:,} of {results.status.size:,} fits are not at a unique optimum (see .status). {' '.join(notes)}")
