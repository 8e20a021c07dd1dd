"""What a group of runs has found, once they have all stopped."""

import numpy as np

from jaxlogreg.members import for_each_member
from jaxlogreg.scores.curves import tables_of
from jaxlogreg.solvers.results import Results
from jaxlogreg.solvers.status import Status
from jaxlogreg.training.group import Group
from jaxlogreg.training.observe import as_reported
from jaxlogreg.training.progress import final


def results_of(group: Group) -> Results:
    """Return the results, with the leading axes (runs, 1). The log evidence is left to the caller."""
    training, n_runs, observed = group.training, len(group.runs), group.observed
    dtype = training.data.placement.dtype
    returned, status, steps = final(observed.progress, dtype)
    class_weights = for_each_member(training.totals.class_weights, len(training.weights))[group.variant_indices, :, 0]
    needs_every_class = training.data.intercept and not group.options.label_smoothing  # to have an optimum
    by_run = Results(
        theta=as_reported(returned.theta, group.runs[0].config.penalty, dtype),
        history=tables_of(group.history, n_runs, len(training.score_names)),
        lacking=(class_weights == 0) & needs_every_class,
        status=status.astype(np.int32),
        steps=steps.astype(np.int32),
        best_step=returned.step.astype(np.int32),
        objective=returned.objective,
        weight=class_weights.sum(1) / group.divisors,
        collinear=np.array([check.collinear for check in observed.checks]),
        blown_up=observed.progress.status == Status.DIVERGED,
        log_evidence=np.full(n_runs, np.nan),
        seconds=group.stepping_seconds + group.evaluating_seconds,
    )
    return Results(*(field[:, None] for field in by_run))
