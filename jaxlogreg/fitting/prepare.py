"""Preparing any fit or sweep whose inputs have been read: opening its checkpoint, and placing its rows."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

from jaxlogreg.checkpoints import earlier
from jaxlogreg.checkpoints.identity import DataIdentity, Fields, record_of_rows, record_of_stream
from jaxlogreg.checkpoints.store import Checkpoint
from jaxlogreg.data import buckets
from jaxlogreg.data.block import Data
from jaxlogreg.data.observations import ModelSpec, Observations, row_shards
from jaxlogreg.data.streamed import Streamed
from jaxlogreg.inputs.dataset import Dataset
from jaxlogreg.inputs.request import Request
from jaxlogreg.inputs.source import Source
from jaxlogreg.matrix.host import stored_width
from jaxlogreg.runtime.processes import ALONE, Processes

C = TypeVar("C", bound=Checkpoint)


@dataclass(frozen=True)
class Inputs:
    """The rows of a call, read and checked."""

    dataset: Dataset  # all of this process's rows, or a sample of a stream's
    n_rows: int  # in all the processes, or in the whole stream
    processes: Processes = ALONE
    source: Source | None = None  # of a stream
    validation: Observations | None = None  # without class weights

    @classmethod
    def in_memory(cls, dataset: Dataset, processes: Processes) -> "Inputs":
        return cls(dataset, sum(processes.gather(len(dataset.observations))), processes)

    @classmethod
    def from_a_stream(cls, source: Source) -> "Inputs":
        """Return the inputs after a first pass, which counts the stream's rows and classes and draws a sample."""
        dataset = source.take_census()
        return cls(dataset, source.n_rows, source=source)


class Arrangement(NamedTuple):
    """How a call wants rows in memory to be placed."""

    spread_over_the_mesh: bool  # rows that came sharded stay so in any case
    with_class_weights: bool  # a sweep leaves them out, since each split may have its own
    padded: bool  # rows of no weight may be added, so that data of like size share programs
    validation_padded: bool = False


class Prepared(NamedTuple, Generic[C]):
    data: Data
    validation: Data | None
    checkpoint: C | None


def prepare(
    stack: ExitStack,
    inputs: Inputs,
    request: Request,
    spec: ModelSpec,
    arrangement: Arrangement,
    kind_of_checkpoint: type[C],
    splits_in_earlier_formats: Callable[[], Fields] = dict,
) -> Prepared[C]:
    """Return the placed rows, and any checkpoint, which is written for the last time when `stack` is closed.

    `splits_in_earlier_formats` returns what an earlier format of checkpoint stored about the splits of a sweep.
    """
    dataset, validation, source = inputs.dataset, inputs.validation, inputs.source
    checkpoint = None
    if request.checkpoint is not None:
        checkpoint = open_checkpoint_for(stack, inputs, request, kind_of_checkpoint, splits_in_earlier_formats)

    rows = dataset.observations
    if source or arrangement.with_class_weights:
        rows = dataset.weighted()
        validation = None if validation is None else dataset.to_score(validation, request)
    with spec.placement.arithmetic():
        data: Data
        if source:
            data = Streamed(lambda: source.read(dataset.classes), inputs.n_rows, rows, rows.place(spec), spec)
        elif arrangement.spread_over_the_mesh or row_shards(rows.X):
            data = rows.shard(spec, request.mesh, inputs.processes)
        else:
            data = rows.place(spec, arrangement.padded)
        held = (
            None
            if validation is None
            else validation.place_beside(data, spec, inputs.processes, arrangement.validation_padded)
        )
    return Prepared(data, held, checkpoint)


def open_checkpoint_for(
    stack: ExitStack,
    inputs: Inputs,
    request: Request,
    kind: type[C],
    splits_in_earlier_formats: Callable[[], Fields] = dict,
) -> C:
    """Return the request's checkpoint of these rows. It is written for the last time when `stack` is closed."""
    identity = _identity(inputs, request, splits_in_earlier_formats)
    checkpoint = kind(request.checkpoint, identity, inputs.processes)
    stack.enter_context(checkpoint)
    return checkpoint


def shuffled_if_streamed(stack: ExitStack, data: Data, requests: Sequence[Request], seed: int) -> Data:
    """Return the data ready for minibatches. A stream is shuffled into buckets, whose file `stack` keeps open."""
    sizes = [request.batch_size or 0 for request in requests if request.first_order]
    if not (sizes and isinstance(data, Streamed)):
        return data
    check_batch_sizes_for_a_stream(requests)
    if max(sizes) >= data.n_rows:
        raise ValueError(f"batch_size must be under the stream's {data.n_rows:,} rows: for full batches, use fit")
    cells = data.n_rows * stored_width(data.reservoir.X)
    count = min(-(-cells // buckets.CELLS_IN_BUCKET), data.n_rows // max(sizes))
    with data.placement.arithmetic():
        return replace(
            data,
            buckets=stack.enter_context(
                buckets.shuffled_into_buckets(data.read(), data.n_rows, count, data.spec, seed)
            ),
        )


def check_batch_sizes_for_a_stream(requests: Sequence[Request]) -> None:
    """Raise `ValueError` for a training run in full batches."""
    if any(request.first_order and request.batch_size is None for request in requests):
        raise ValueError("from a stream a first-order solver needs a batch_size, or it would take too many passes")


def _identity(inputs: Inputs, request: Request, splits_in_earlier_formats: Callable[[], Fields]) -> DataIdentity:
    """Return what a checkpoint knows the rows by."""
    source, rows = inputs.source, (inputs.dataset, inputs.validation, request)

    def in_earlier_formats() -> Fields:
        of_rows = earlier.of_stream(source, *rows) if source else earlier.of_rows(*rows, inputs.processes)
        return of_rows | splits_in_earlier_formats()

    record = record_of_stream(source, *rows) if source else record_of_rows(*rows, inputs.processes)
    return DataIdentity(record, in_earlier_formats)
