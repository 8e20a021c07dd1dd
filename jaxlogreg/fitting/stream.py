"""`fit_stream`: the same fit, on data larger than memory."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from jaxlogreg.data import piles
from jaxlogreg.data.observations import Observations
from jaxlogreg.data.streamed import Streamed
from jaxlogreg.fitting.checkpoint import Checkpoint, checksum_in_order
from jaxlogreg.fitting.finish import check_valid, finish
from jaxlogreg.fitting.fit import task_of
from jaxlogreg.fitting.uncertainty import Uncertainty
from jaxlogreg.inputs.numbers import read_init
from jaxlogreg.inputs.request import Request, takes_a_request
from jaxlogreg.inputs.source import Source
from jaxlogreg.inputs.strengths import read_penalty
from jaxlogreg.inputs.validation import read_validation, with_curves
from jaxlogreg.matrix.host import stored_width
from jaxlogreg.model.file import read_record, write_record
from jaxlogreg.model.model import Model
from jaxlogreg.objective.params import Params, from_theta, joined, shift_origin, split
from jaxlogreg.progress import showing
from jaxlogreg.solvers.dispatch import find_start, run
from jaxlogreg.solvers.state import State
from jaxlogreg.timing import stopwatch
from jaxlogreg.types import Features, Keywords, Targets


@takes_a_request
def fit_stream(
    chunks: Callable[[], Iterable[Sequence[Any]]] | Features,
    y: Targets | None = None,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    **keywords: Unpack[Keywords],
) -> Model:
    """Reach the optimum that `fit` would, in a few passes over rows that are never all in memory.

    Args:
        chunks: A function that returns a fresh iterable of (X, y) or (X, y, sample_weight): the same rows
            each time, in any order and in chunks of any size. Or an array, such as a memory-mapped one,
            with `y` and `sample_weight` beside it.
        checkpoint: A file that is kept up to date. If it exists, the fit resumes from it.

    The other keywords are those of `fit`. For minibatches, rows that do not fit in memory are first dealt into
    temporary files, so that their order does not matter.

    >>> fit_stream(lambda: [([[0.0]], [0.25]), ([[1.0]], [0.75])]).coef.round(3)  # ln 9
    array([2.197])
    """
    request = Request.of("fit_stream", keywords, checkpoint=checkpoint)
    request.check()
    if request.first_order and request.batch_size is None:
        raise ValueError("from a stream a first-order solver needs a batch_size, or it would take too many passes")
    with stopwatch() as timing, showing("reading") as progress, ExitStack() as stack:
        resumes = checkpoint is not None and Path(checkpoint).exists() and not request.first_order
        saved = read_record(request.checkpoint, "checkpoint")[1:] if resumes else None
        source = Source(chunks, y, request, progress, old_too=saved is not None and "fingerprint" in saved[1])
        dataset = source.take_census()
        spec, n_features = dataset.spec(request), dataset.encoding.n_features
        penalty, validation = read_penalty(request, dataset.encoding), read_validation(request, dataset)[0]
        request = with_curves(request.on(source.n_rows), source.n_rows)
        uncertainty = Uncertainty.of(request, dataset, penalty)
        init = _resume(checkpoint, *saved, source) if saved else request.init
        init = read_init(init, dataset.classes.labels, n_features)

        def read() -> Iterator[Observations]:
            return source.read(dataset.classes)

        def save(state: State) -> None:
            theta = joined(from_theta(shift_origin(state.point.theta[0], -np.asarray(task.centre, float))))
            write_record(request.checkpoint, "checkpoint", {"theta": theta}, {"checksum": source.fingerprint})

        stack.enter_context(spec.placement.arithmetic())
        sample = dataset.weighted()
        data = Streamed(read, source.n_rows, sample, sample.place(spec), spec)
        if request.first_order:
            count = _count_piles(source.n_rows, stored_width(sample.X), request)
            data = replace(
                data, piles=stack.enter_context(piles.dealt(read(), source.n_rows, count, spec, request.seed))
            )
        held = None if validation is None else dataset.to_score(validation, request).place(spec, padded=False)
        task = task_of(data, held, penalty, request, dataset)
        start, observe = find_start(task, init), None if checkpoint is None else save
        if checkpoint is not None and request.first_order:
            exact = Checkpoint(task, request, [source.fingerprint, checksum_in_order(sample, validation)])
            start, observe = exact.resumed(start), exact.save
        state = run(task, start, observe)
        check_valid(task, state)
        return replace(finish(task, state, dataset, uncertainty), timing=timing())


def _count_piles(n_rows: int, width: int, request: Request) -> int:
    if not (size := request.minibatch(n_rows)):
        raise ValueError(f"batch_size must be under the stream's {n_rows:,} rows: for full batches, use fit")
    return min(-(-n_rows * width // piles.CELLS_IN_PILE), n_rows // size)


def _resume(path: Any, arrays: dict[str, np.ndarray], fields: dict[str, Any], source: Source) -> Params:
    """Only the parameters are kept. They are a sound start whatever the settings, and the guards run afresh."""
    if fields not in ({"checksum": source.fingerprint}, {"fingerprint": source.old_fingerprint}):
        raise ValueError(f"the checkpoint {path} is of other data: delete it, or name another file")
    return split(arrays["theta"])
