"""A split that trains on few of the rows, as a few-shot draw does, is solved alone on a copy of those."""

from dataclasses import replace

import numpy as np

from jaxlogreg.data.block import Choice, Data, rows_last
from jaxlogreg.data.rows import Rows
from jaxlogreg.objective.problem import Problem
from jaxlogreg.runtime import costs
from jaxlogreg.sweeps.splitting.splits import Splits


def trains_on_few_rows(splits: Splits, problem: Problem) -> bool:
    """Return whether the splits are better solved one at a time, to judge by the first."""
    rows = problem.data
    if splits.make is None or not _is_dear_on_the_host(rows):
        return False
    return _few_in_use(rows.with_variant(splits.make(np.arange(1)))) is not None


def only_the_rows_in_use(rows: Data) -> Rows | None:
    """Return a copy of the rows that a lone split trains on, or None if they are not few."""
    if not isinstance(rows, Rows) or (used := _few_in_use(rows)) is None:
        return None
    few = rows.take(Choice(rows_last(used), rows_last(np.ones(len(used))))).gathered()
    return replace(few, origin=rows.origin)


def _is_dear_on_the_host(rows: Data) -> bool:
    """On a device each new number of rows would be compiled."""
    return (
        isinstance(rows, Rows) and rows.placement.on_host and rows.work.seconds() > costs.SECONDS_WORTH_A_SEPARATE_FIT
    )


def _few_in_use(rows: Data) -> np.ndarray | None:
    variant = rows.variant
    if variant is None or variant.counts is None or len(variant.index) > 1 or not _is_dear_on_the_host(rows):
        return None
    used = np.flatnonzero(variant.counts[variant.index.item()])
    return used if 0 < len(used) <= costs.SHARE_OF_ROWS_WORTH_COPYING * rows.shape[0] else None
