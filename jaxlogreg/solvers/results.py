"""What the fits of a sweep have found, as arrays. Exact solvers and training runs both fill them in."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.scores.curves import filled_out


class Results(NamedTuple):
    """Each field has the leading axes (settings, splits)."""

    theta: Array  # (K, D + 1)
    history: Array  # (entries, columns), as a `History` has them
    lacking: Array  # (classes,): whether the rows lack each class, where that leaves no optimum
    status: Array
    steps: Array
    best_step: Array  # the step whose parameters are returned
    objective: Array
    weight: Array  # the total weight of the rows, on the scale of the objective
    collinear: Array  # whether the optimum is not unique
    blown_up: Array  # whether the objective left the range of floats, or nearly did
    log_evidence: Array
    seconds: Array

    @classmethod
    def joined(cls, parts: Sequence["Results"], axis: int) -> "Results":
        """Return the parts as one. Histories are filled out with NaN to the longest."""
        if len(parts) == 1:
            return parts[0]
        longest = max(part.history.shape[2] for part in parts)
        parts = [part._replace(history=filled_out(part.history, longest)) for part in parts]
        return cls(*(np.concatenate(field, axis) for field in zip(*parts, strict=True)))

    @classmethod
    def in_order(cls, parts: Sequence["Results"], indices: Sequence[Any]) -> "Results":
        """Return the parts as one. `indices` says, for each part, where its settings belong in the whole."""
        order = np.argsort(np.concatenate(indices))
        results = cls.joined(parts, axis=0)
        return results if (np.diff(order) > 0).all() else cls(*(field[order] for field in results))

    def at(self, index: Any) -> "Results":
        """Return the results at an index of the leading axes."""
        return Results(*(field[index] for field in self))
