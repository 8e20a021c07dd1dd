"""`fit_stream`: the same fit, on data larger than memory."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Unpack

from jaxlogreg.checkpoints import earlier
from jaxlogreg.checkpoints.identity import DataIdentity, record_of_stream
from jaxlogreg.checkpoints.store import Checkpoint
from jaxlogreg.data import buckets
from jaxlogreg.data.observations import ModelSpec
from jaxlogreg.data.streamed import Streamed
from jaxlogreg.fitting.finish import finish
from jaxlogreg.fitting.single import fit_placed
from jaxlogreg.fitting.uncertainty import Uncertainty
from jaxlogreg.inputs.dataset import Dataset
from jaxlogreg.inputs.request import Request, takes_a_request
from jaxlogreg.inputs.source import Source
from jaxlogreg.inputs.strengths import read_penalty
from jaxlogreg.inputs.validation import curve_scores, read_validation, with_curves
from jaxlogreg.interface.progress_bar import showing
from jaxlogreg.interface.types import Features, StreamKeywords, Targets
from jaxlogreg.matrix.host import stored_width
from jaxlogreg.model.model import Model
from jaxlogreg.runtime.timing import stopwatch
from jaxlogreg.scores.held_out import HeldOut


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
        checkpoint: A file that is kept up to date. If it exists, the fit resumes from it.

    The other keywords are those of `fit`. For minibatches, rows that do not fit in memory are first dealt into
    a temporary file, so that their order does not matter.

    >>> fit_stream(lambda: [([[0.0]], [0.25]), ([[1.0]], [0.75])]).coef.round(3)  # ln 9
    array([2.197])
    """
    request = Request.of("fit_stream", keywords, checkpoint=checkpoint)
    request.check()
    check_batches([request])
    with stopwatch() as timing, showing("reading") as progress, ExitStack() as stack:
        source = Source(chunks, y, request, progress)
        dataset = source.take_census()
        spec, penalty = dataset.spec(request), read_penalty(request, dataset.encoding)
        validation, request = read_validation(request, dataset)[0], with_curves(request).on(source.n_rows)
        uncertainty, kept = Uncertainty.of(request, dataset, penalty), None
        if checkpoint is not None:
            given = source, dataset, validation, request
            identity = DataIdentity(record_of_stream(*given), functools.partial(earlier.of_stream, *given))
            kept = stack.enter_context(Checkpoint(checkpoint, identity))
        with spec.placement.arithmetic():
            data = stack.enter_context(with_buckets(streamed(source, dataset, spec), [request], request.seed))
            held = None if validation is None else dataset.to_score(validation, request).place(spec, padded=False)
        outcome = fit_placed(
            data, HeldOut(held, curve_scores(request, dataset)) if held else None, penalty, request, dataset, kept
        )
        return replace(finish(outcome, dataset, uncertainty), timing=timing())


def check_batches(requests: Sequence[Request]) -> None:
    if any(request.first_order and request.batch_size is None for request in requests):
        raise ValueError("from a stream a first-order solver needs a batch_size, or it would take too many passes")


def streamed(source: Source, dataset: Dataset, spec: ModelSpec) -> Streamed:
    """Return the rows of a source whose census has been taken."""
    sample = dataset.weighted()
    return Streamed(lambda: source.read(dataset.classes), source.n_rows, sample, sample.place(spec), spec)


@contextmanager
def with_buckets(data: Streamed, requests: Sequence[Request], seed: int) -> Iterator[Streamed]:
    """Yield the stream, dealt into buckets if any of the requests is for minibatches."""
    check_batches(requests)
    if not (sizes := [request.batch_size or 0 for request in requests if request.first_order]):
        yield data
        return
    if max(sizes) >= data.n_rows:
        raise ValueError(f"batch_size must be under the stream's {data.n_rows:,} rows: for full batches, use fit")
    count = min(-(-data.n_rows * stored_width(data.reservoir.X) // buckets.CELLS_IN_BUCKET), data.n_rows // max(sizes))
    with buckets.dealt(data.read(), data.n_rows, count, data.spec, seed) as dealt:
        yield replace(data, buckets=dealt)
