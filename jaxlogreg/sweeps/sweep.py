"""`sweep`: a grid of settings, fitted together, scored on held-out rows, and compared."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Literal, Unpack

from jaxlogreg.fitting.agreement import agreed_request
from jaxlogreg.inputs.request import takes_a_request
from jaxlogreg.interface.types import Features, Keywords, Score, Splitter, Targets
from jaxlogreg.runtime.timing import stopwatch
from jaxlogreg.sweeps.conclusion import conclude, fit_study, warn_of_an_edge
from jaxlogreg.sweeps.grid import read_grids
from jaxlogreg.sweeps.preparer import Question
from jaxlogreg.sweeps.result import SweepResult
from jaxlogreg.sweeps.study import Study


@takes_a_request
def sweep(
    X: Features | Callable[[], Iterable[Sequence[Any]]],
    y: Targets | None,
    grid: Mapping[str, Iterable[Any]] | Sequence[Mapping[str, Any]],
    *,
    cv: int | Literal["loo"] | Iterable[Any] | Splitter | None = None,
    select: Score | None = None,
    rule: Literal["best", "one_se"] = "best",
    refit: bool = True,
    **keywords: Unpack[Keywords],
) -> SweepResult:
    """Fit every setting of a grid on every fold, score the fits on held-out rows, and choose the best setting.

    With neither `cv` nor `validation`, the scores are of the training rows. Those cannot choose a penalty, so `best` is
    then None if the grid varies one.

    Args:
        X, y: As for `fit`. Or X is a stream, as for `fit_stream`, and y is None.
        grid: A dict of lists, such as {"l2": [0.1, 1.0]}. Each combination of their values is a setting. Or a list of
            such dicts and of single settings, each with its own keys.
            The keys may be l2, l1, prior_std, alpha, l1_ratio, label_smoothing, batch_size, epochs, max_steps, seed,
            solver, and the `strength` of `penalty`. If `solver` is a function that makes an optimiser, such as
            `optax.adam`, its arguments may be keys too.
            In place of a list, "auto" gives 50 values of l2, l1, alpha or strength.
            Seeds are replicates: a setting is chosen by its mean over them.

    Returns:
        A `SweepResult`, whose arrays have the leading axes (settings, folds).

    >>> X, y = [[0.0], [1.0], [2.0], [3.0], [4.0], [5.0]], [0, 0, 0, 1, 1, 1]
    >>> sweep(X, y, {"l2": [1.0, 100.0]}, cv=3).best_setting
    {'l2': 1.0}
    """
    with stopwatch() as timing, agreed_request("sweep", keywords) as request, ExitStack() as stack:
        if len(shape := tuple(getattr(X, "shape", ()))) == 3:
            raise ValueError(f"X must have two dimensions, but has shape {shape}: for many layers, use sweep_many")
        study = Study.of(X, y, Question(read_grids(grid, keywords), request, cv, select, rule), stack)
        result = replace(conclude(study, fit_study(study), rule, refit), timing=timing())
    warn_of_an_edge(study, result)
    return result
