"""Whether a sweep's fits should share the principal components of X as their preconditioner."""

from collections.abc import Sequence

import numpy as np

from jaxlogreg.data.block import Data
from jaxlogreg.objective.components import PrincipalComponents
from jaxlogreg.runtime import costs
from jaxlogreg.solvers.preconditioners.hessian import USEFUL_HESSIAN
from jaxlogreg.solvers.wide import suits_the_span
from jaxlogreg.sweeps.settings import Setting
from jaxlogreg.sweeps.shared_data import SharedData


def find_components(
    shared_data: SharedData, settings: Sequence[Setting], n_targets: int = 1
) -> PrincipalComponents | None:
    """Return the components of the rows, or None if no setting would gain from them.

    They are to serve the sweeps of `n_targets` targets.
    """
    rows = shared_data.rows
    rank = _rank(rows, n_targets * shared_data.outputs)
    served = [setting for setting in settings if rank and setting.can_use_components]
    if not served:
        return None
    ridges = np.array([shared_data.on_theta(setting.penalty).l2[0, 0, :-1] for setting in served])
    if not np.allclose(ridges / ridges[:, :1], ridges[0] / ridges[0, 0]):  # each would need components of its own
        return None
    if shared_data.splits.are_folds and served[0].depends_on_its_start:  # they would show the held-out rows to a fold
        return None
    with rows.placement.arithmetic():
        task = shared_data.task(served[0], in_sweep=True)
        folds_have_their_own_units = shared_data.spread is not None and shared_data.splits.make is not None
        if suits_the_span(task) and not folds_have_their_own_units:
            return None
        ridge = task.problem.penalty.l2[0, 0, :-1]
        return PrincipalComponents.of(rows, np.sqrt(ridge / np.median(ridge)), rank)


def _rank(data: Data, n_logits: int) -> int:
    """Return how many components to find for so many logits, over targets and classes. 0 means that a Hessian wins."""
    n_rows, n_features = data.shape
    if not (data.in_memory and data.is_dense) or n_features < costs.COLUMNS_WORTH_COMPONENTS:
        return 0
    if data.placement.accelerated:  # there a Hessian is cheap, and the components take more programs and more steps
        return 0
    is_tall = n_rows >= costs.ROWS_PER_COLUMN_FOR_ONE_HESSIAN * n_features and n_features < USEFUL_HESSIAN
    if n_logits == 1 and (is_tall or n_features <= costs.COLUMNS_FOR_ONE_HESSIAN):
        return 0
    rows_of_a_hessian = min(n_rows, costs.SWEEP_SAMPLE_ROWS_PER_FEATURE * n_features)
    if n_features * rows_of_a_hessian < costs.HESSIAN_WORTH_COMPONENTS * n_rows:
        return 0
    rank = min(max(costs.LEAST_COMPONENTS, n_rows // costs.ROWS_FOR_EACH_COMPONENT), costs.MOST_COMPONENTS)
    return n_features if 2 * rank >= n_features else rank
