"""A user's source of chunks: checked as it is read, and held to giving the same rows each time."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from jaxlogreg.data.observations import Observations
from jaxlogreg.data.variant import weigh_classes
from jaxlogreg.inputs.arrival import check_indexes, check_missing, complete_rows, rows_kept
from jaxlogreg.inputs.checksum import checksum
from jaxlogreg.inputs.counts import Counts
from jaxlogreg.inputs.dataset import Dataset, check_not_empty, labelled, read_labels
from jaxlogreg.inputs.encoding import Encoding
from jaxlogreg.inputs.features import as_frame, learn_features, read_features, refuse_non_finite, with_single_entries
from jaxlogreg.inputs.labels import Classes, Labels, sort_labels
from jaxlogreg.inputs.numbers import are_whole, is_frame
from jaxlogreg.inputs.request import Request
from jaxlogreg.inputs.reservoir import Reservoir
from jaxlogreg.interface.progress_bar import ProgressBar
from jaxlogreg.matrix.host import Codes, HostMatrix
from jaxlogreg.objective.problem import Totals
from jaxlogreg.runtime.scopes import Scope

_CELLS_IN_SLICE = 1 << 22


class _Chunk(NamedTuple):
    X: HostMatrix
    labels: Labels
    weight: np.ndarray | None
    first_row: int


class Source:
    def __init__(self, chunks: Any, y: Any, request: Request, progress: ProgressBar) -> None:
        check_missing(request.missing)
        sample_weight, self._counts = request.sample_weight, None
        if request.trials is not None:
            if y is None or request.missing == "drop" or request.event is not None:
                raise ValueError(
                    "in a stream, trials goes beside an array y, with no event or missing='drop': "
                    "otherwise give proportions, with the trials as their weights"
                )
            self._counts = Counts.of(y, request.trials, sample_weight)
            y, sample_weight = self._counts.proportions, self._counts.weight
        if hasattr(chunks, "shape") and y is not None:
            self._open = functools.partial(_slices, chunks, y, sample_weight)
        elif callable(chunks) and y is None and sample_weight is None:
            self._open = functools.partial(Scope.current().iterate, chunks)
        else:
            raise ValueError(
                "a stream is read several times, and an iterator can be read only once: pass a function that returns "
                "a fresh iterable of (X, y) or (X, y, sample_weight), or pass an array X with y"
            )
        self._request, self._progress, self._passes, self._dropped = request, progress, 0, 0
        self._encoding: Encoding | None = None
        self._dtype: Any = None
        self._proportions = False
        self.n_rows = 0
        self.fingerprint: list[int] | None = None

    def take_census(self) -> Dataset:
        """The first pass. The dataset's observations are a uniform sample, weighted to stand for all the rows."""
        totals: dict[Any, float] = {}
        shapes: set[tuple[int, ...]] = set()
        reservoir, n_weighted, squares, whole = Reservoir(), 0, 0.0, True
        for X, labels, weight, first_row in self._chunks():
            assert self._encoding is not None
            refuse_non_finite(X, self._encoding, first_row)
            for label, total in labels.totals(weight):
                totals[label] = totals.get(label, 0) + total
            if len(shapes := shapes | {labels.codes.shape[1:]}) > 1:
                raise ValueError(f"the chunk that starts at row {first_row:,} differs from the first in y's columns")
            self._proportions |= labels.are_proportions
            whole &= are_whole(weight)
            observations = Observations(
                X, labels.codes if labels.are_proportions else labels.values[labels.codes], weight
            )
            reservoir.add(observations)
            n_weighted, squares = (
                n_weighted + observations.count_weighted(),
                squares + (observations.weights() ** 2).sum(),
            )
        if not self.n_rows or self._encoding is None:
            raise ValueError("the stream is empty, or can be read only once: it gave no rows")
        classes = Classes.of(totals.items(), self._request.class_weight, self._request.event)
        sample = reservoir.sample()
        labels = Labels(sort_labels(totals), sample.y.astype(float)) if self._proportions else Labels.of(sample.y)
        sample = self._labelled(_Chunk(sample.X, labels, sample.weight, 0), classes)
        factors = np.ones(1) if classes.factors is None else classes.factors
        sums = Totals.without_offsets(classes.totals * factors, squares * factors.max() ** 2)
        return Dataset(
            sample,
            classes,
            self._encoding,
            n_weighted,
            sums,
            self._dropped,
            counts=self._counts,
            sampling_weights=not whole,
        )

    def read(self, classes: Classes) -> Iterator[Observations]:
        """One more pass, with the labels encoded and the class weights applied."""
        for chunk in self._chunks():
            observations = self._labelled(chunk, classes)
            y, weight = weigh_classes(observations.y, observations.weight, classes.factors)
            yield replace(observations, y=y, weight=weight)

    def _labelled(self, chunk: _Chunk, classes: Classes) -> Observations:
        observations = labelled(chunk.X, chunk.labels, chunk.weight, classes)
        return replace(observations, y=observations.y.astype(float)) if self._proportions else observations

    def _chunks(self) -> Iterator[_Chunk]:
        self._passes += 1
        n_rows = total = 0
        for X, y, weight in self._raw_chunks():
            try:
                chunk = self._read(X, y, weight, n_rows)
            except ValueError as error:
                raise ValueError(f"in the chunk that starts at row {n_rows:,}: {error}") from error
            n_rows += chunk.X.shape[0]
            total = (total + checksum(*chunk[:3])) % 2**64
            self._progress.advance(chunk.X.shape[0])
            yield chunk
        if self.fingerprint not in (None, [n_rows, total]):
            how = "gave no rows, so it can be read only once" if not n_rows else "changed"
            raise ValueError(
                f"the stream {how} between passes ({self.n_rows:,} rows at first, {n_rows:,} in pass {self._passes}): "
                "each call must return a fresh iterable over the same values"
            )
        self.n_rows, self.fingerprint = n_rows, [n_rows, total]

    def _raw_chunks(self) -> Iterator[tuple[Any, Any, Any]]:
        self._progress.restart(f"pass {self._passes}", self.n_rows or None)
        dropped = 0
        for chunk in self._open():
            if not isinstance(chunk, tuple | list) or len(chunk) not in (2, 3):
                raise ValueError(f"a chunk must be (X, y) or (X, y, sample_weight), but is {type(chunk).__name__}")
            X, y, weight = (*chunk, None)[:3]
            if self._request.missing == "drop":
                check_indexes(X=X, y=y, sample_weight=weight)
                kept = complete_rows(X=X, y=y, sample_weight=weight)
                (X, y, weight), dropped = (rows_kept(part, kept) for part in (X, y, weight)), dropped + (~kept).sum()
            if np.shape(y)[:1] != (0,) or np.shape(X)[0]:
                yield X, y, weight
        self._dropped = int(dropped)

    def _read(self, X: Any, y: Any, weight: Any, first_row: int) -> _Chunk:
        check_indexes(X=X, y=y, sample_weight=weight)
        if self._encoding is None:
            self._encoding = self._learn_encoding(X)
        matrix = read_features(X, self._encoding)[0]
        check_not_empty(matrix, self._encoding)
        matrix = with_single_entries(matrix) if self._request.standardize else matrix
        return _Chunk(self._in_one_dtype(matrix), *read_labels(matrix, y, weight), first_row)

    def _in_one_dtype(self, X: HostMatrix) -> HostMatrix:
        """The first chunk decides between float32 and float64."""
        self._dtype = self._dtype or np.dtype(
            np.float32 if X.dtype.kind in "fV" and X.dtype.itemsize <= 4 else np.float64
        )
        if isinstance(X, Codes):
            return replace(X, numbers=X.numbers.astype(self._dtype, copy=False))
        return X.astype(self._dtype, copy=False) if scipy.sparse.issparse(X) else np.asarray(X, self._dtype)

    def _learn_encoding(self, first: Any) -> Encoding:
        """Categories take a pass of their own, since a level may first appear in the last chunk. So do gaps."""
        categorical, modelled = self._request.categorical, self._request.missing == "indicator"
        if not is_frame(first) and (categorical is not None or not modelled):
            return learn_features(first, self._request, None)[1]
        from jaxlogreg.inputs.frames import Frame, choose_encoding, choose_fills

        tallies = (Frame(as_frame(X)).tally_gaps(weight) for X, _, weight in self._raw_chunks())
        fills = choose_fills(tallies) if modelled else {}
        if not (fills or is_frame(first)):
            return learn_features(first, self._request, None)[1]
        frames: Iterable[Frame] = [frame := Frame(as_frame(first), fills)]
        if any(frame.survey(categorical).values()):
            frames = (Frame(X, fills) for X, _, _ in self._raw_chunks())
        encoding = choose_encoding(((frame.survey(categorical), frame.n_rows) for frame in frames), categorical, fills)
        return replace(encoding, by_position=not is_frame(first))


def _slices(X: Any, y: Any, weight: Any) -> Iterator[tuple[Any, Any, Any]]:
    check_indexes(X=X, y=y, sample_weight=weight)
    for name, part in (("y", y), ("sample_weight", weight)):
        if part is not None and len(part) != X.shape[0]:
            raise ValueError(f"X has {X.shape[0]} rows, but {name} has {len(part)}")
    size = max(1024, _CELLS_IN_SLICE // max(X.shape[-1], 1))
    for start in range(0, X.shape[0], size):
        rows = slice(start, start + size)
        yield X[rows], y[rows], None if weight is None else weight[rows]
