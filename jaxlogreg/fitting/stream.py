"""`fit_stream`: the same fit, on data larger than memory."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Unpack

from jaxlogreg.fitting.fit import prepare_fit
from jaxlogreg.fitting.prepare import Inputs, check_batch_sizes_for_a_stream
from jaxlogreg.inputs.request import Request, takes_a_request
from jaxlogreg.inputs.source import Source
from jaxlogreg.interface.progress_bar import showing
from jaxlogreg.interface.types import Features, StreamKeywords, Targets
from jaxlogreg.model.model import Model
from jaxlogreg.runtime.timing import stopwatch


@takes_a_request
def fit_stream(
    chunks: Callable[[], Iterable[Sequence[Any]]] | Features,
    y: Targets | None = None,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    **keywords: Unpack[StreamKeywords],
) -> Model:
    """Reach the optimum that `fit` would, in a few passes over rows that are never all in memory.

    Args:
        chunks: A function that returns a fresh iterable of (X, y) or (X, y, sample_weight): the same rows
            each time, in any order and in chunks of any size. Or an array, such as a memory-mapped one,
            with `y` and `sample_weight` beside it.

    For minibatches, rows that do not fit in memory are first shuffled into a temporary file, so that their order does
    not matter.

    >>> fit_stream(lambda: [([[0.0]], [0.25]), ([[1.0]], [0.75])]).coef.round(3)  # ln 9
    array([2.197])
    """
    request = Request.of("fit_stream", keywords, checkpoint=checkpoint)
    request.check()
    check_batch_sizes_for_a_stream([request])
    with stopwatch() as timing, showing("reading") as bar:
        inputs = Inputs.from_a_stream(Source(chunks, y, request, bar))
        with ExitStack() as stack:
            prepared = prepare_fit(stack, inputs, request)
            model = prepared.model_of(prepared.fit.run())
        return replace(model, timing=timing())
