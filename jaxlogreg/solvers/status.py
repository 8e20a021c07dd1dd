"""How a fit ended."""

import enum

RUNNING = -1  # stands in for the status of a fit that has not ended


class Status(enum.IntEnum):
    """The reason why a fit ended."""

    CONVERGED = 0
    """The fit is at the optimum, to within the tolerance."""
    MAX_STEPS = 1
    """The fit used up `max_steps` before it converged."""
    STALLED = 2
    """Rounding error prevents further progress, or prevents confirming the optimum."""
    DIVERGED = 3
    """The objective rose: the learning rate is too large."""
    SEPARATED = 4
    """There is no optimum: some coefficients grow without end."""
    INVALID_INPUT = 5
    """The input has a NaN, an infinity, a negative weight or strength, or a label that is not a class."""
    STOPPED_EARLY = 6
    """A callback or a goal stopped the fit, or `patience` restored the parameters of an earlier, better step."""
    NOT_FITTED = 7
    """The parameters were given to `Model.from_params`."""


UNUSABLE = (Status.DIVERGED, Status.INVALID_INPUT)  # the parameters mean nothing
