"""How a fit ended."""

import enum

RUNNING = -1  # in place of a status, until there is one


class Status(enum.IntEnum):
    CONVERGED = 0
    """At the optimum, to the tolerance."""
    MAX_STEPS = 1
    """Out of steps before that."""
    STALLED = 2
    """Rounding error hides the rest of the way."""
    DIVERGED = 3
    """The objective rose: the learning rate is too large."""
    SEPARATED = 4
    """There is no optimum: some coefficients grow without end."""
    INVALID_INPUT = 5
    """A NaN, an infinity, a negative weight or strength, or a label that is no class."""
    STOPPED_EARLY = 6
    """A callback or a goal stopped it; or under `patience` its parameters are those of an earlier, better step."""
    NOT_FITTED = 7
    """The parameters were given to `Model.from_params`."""


UNUSABLE = (Status.DIVERGED, Status.INVALID_INPUT)  # the parameters mean nothing
