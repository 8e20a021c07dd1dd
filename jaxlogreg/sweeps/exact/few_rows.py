"""A split that trains on few of the rows, as a few-shot draw does, is solved alone on a copy of its training rows."""

from dataclasses import replace

import numpy as np

from jaxlogreg.data.block import Choice, Data, rows_last
from jaxlogreg.data.rows import Rows
from jaxlogreg.objective.problem import Problem
from jaxlogreg.runtime import costs
from jaxlogreg.sweeps.splitting.splits import Splits


def trains_on_few_rows(splits: Splits, problem: Problem) -> bool:
    """Return whether the splits are better solved one at a time, each on a copy. Only the first split is examined."""
    rows = problem.data
    if splits.make is None or not isinstance(rows, Rows) or not _copy_may_help(rows):
        return False
    first_split = rows.with_variant(splits.make(np.arange(1)))
    return _indices_if_few(first_split) is not None


def only_the_rows_in_use(rows: Data) -> Rows | None:
    """Return a copy of the rows that a single split trains on, or None if a copy would not save work."""
    if not isinstance(rows, Rows):
        return None
    indices = _indices_if_few(rows)
    if indices is None:
        return None
    choice = Choice(rows_last(indices), rows_last(np.ones(len(indices))))
    return replace(rows.take(choice).gathered(), origin=rows.origin)


def _copy_may_help(rows: Rows) -> bool:
    """Return whether a pass is expensive and runs on the host. A device would compile each new number of rows."""
    return rows.placement.on_host and rows.work.seconds() > costs.SECONDS_WORTH_A_SEPARATE_FIT


def _indices_if_few(rows: Rows) -> np.ndarray | None:
    """Return the indices of the rows that a single split trains on, if they are few enough to be worth copying."""
    variant = rows.variant
    if variant is None or variant.counts is None or len(variant.index) > 1 or not _copy_may_help(rows):
        return None
    indices = np.flatnonzero(variant.counts[variant.index.item()])
    are_few = 0 < len(indices) <= costs.SHARE_OF_ROWS_WORTH_COPYING * rows.shape[0]
    return indices if are_few else None
