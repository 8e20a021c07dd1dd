"""Data frames: pandas, Polars, Arrow and whatever else narwhals knows. Loaded only when one is given."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxlogreg.inputs.encoding import MISSING, Column, Encoding, Variable, indicator_of, level_name
from jaxlogreg.inputs.numbers import ABOUT_GAPS, ABOUT_LEVELS, finite_numbers, in_narwhals, is_frame, is_pandas, some_of
from jaxlogreg.inputs.vectors import columns_of, elements, holds_vectors, incomplete_cells
from jaxlogreg.matrix.host import Codes, HostMatrix

MOST_LEVELS = 1_000_000
_ID_LEVELS, _ID_SHARE = 50, 0.9  # a column with more levels than this, and nearly one for each row, is an ID

_MOST_NUMBERS_AS_LEVELS = 12  # whole ones, which may be codes, as of the months
_FIGURE = r"(?>[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?|inf))"
_NUMBER = rf"\s*{_FIGURE}\s*"
_AMOUNT = r"\s*[+-]?[$€£¥]?[0-9]+(?:[,.' ][0-9]{3})*(?:[.,][0-9]+)?\s*[%$€£¥]?\s*"  # as in $1,200.50
_ELEMENT = rf"(?:{_FIGURE}|np\.\w+\({_FIGURE}\)|nan|\.\.\.)"
_ELEMENTS = rf"\s*{_ELEMENT}(?:[,;|\s]+{_ELEMENT})++\s*"
_AS_TEXT = {
    "numbers": re.compile(rf"(?!\s*0[0-9])(?:{_NUMBER}|{_AMOUNT})"),  # a leading zero marks a code
    "vectors": re.compile(
        rf"(?:\w+\()?\[+{_ELEMENTS}\].*|[({{]{_ELEMENTS}[)}}]|{_ELEMENT}[,;| ]{_ELEMENTS}", re.DOTALL
    ),
}
Survey: TypeAlias = dict[str, list[Any] | None]  # column -> the levels seen, or None for numbers
Fills: TypeAlias = dict[str, float | None]


class Frame:
    """A frame's columns as Arrow arrays, converted when first asked for.

    Gaps in the columns of `fills` are modelled: see `Encoding`. `missing` and `unseen` say what becomes of any other
    gap, and of a new level. Under "nan" the row is flagged as `unusable`, and given a value that means nothing.
    """

    def __init__(self, native: Any, fills: Fills | None = None, unseen: str = "error", missing: str = "error") -> None:
        if not is_frame(native):
            raise ValueError(f"a formula needs a data frame, and was given {type(native).__name__}")
        self._frame = native if is_pandas(native) and native.columns.is_unique else in_narwhals(native)
        self._keys = {str(key): key for key in self._frame.columns}
        self._as_given: dict[str, Any] = {}  # the columns that have been read, and the elements of their vectors
        self._arrays: dict[tuple[str, bool], Any] = {}
        self.fills, self.unseen, self._missing = fills or {}, unseen, missing
        self._indicators = {indicator_of(name): name for name in self.fills}
        self.names, self.n_rows = list(self._keys), len(self._frame)
        self.unusable = np.zeros(self.n_rows, bool)

    def survey(self, categorical: Any) -> Survey:
        named = references(categorical)
        if unknown := [name for name in named if name not in self._keys]:
            raise ValueError(f"categorical names {some_of(unknown)}, and the columns are {some_of(self.names)}")
        categories = {name: self._levels(name) for name in named}
        survey = {
            name: categories[name] if name in named else None if self._is_numeric(name) else self._levels(name)
            for name in self._names_with_elements()
        }
        for name, levels in survey.items():
            if levels and name not in named and not pa.types.is_dictionary(self._array(name).type):
                _refuse_numbers(name, levels[:1000])
        return survey

    def tally_gaps(self, weight: Any) -> dict[str, list[float]]:
        """Return name -> (gaps, cells of text, Σ weight, Σ weight · x), with the sums over the values that it has."""
        weight = finite_numbers(weight, "sample_weight") if np.shape(weight) == (self.n_rows,) else np.ones(self.n_rows)
        tolerant, tallies = Frame(self.selected(self.names), missing="nan"), {}
        for name in tolerant._names_with_elements():
            array = tolerant._in_arrow(name)
            present = ~np.asarray(_gaps(array))
            x = tolerant._numbers(name) if _is_number(array.type) else None
            sums = [present.sum(), weight @ present, 0] if x is None else [0, weight @ present, weight @ x]
            tallies[name] = np.array([self.n_rows - present.sum(), *sums], float).tolist()
        return tallies

    def matrix(self, encoding: Encoding) -> HostMatrix:
        """X, with the columns matched by name. Categories stay codes."""
        columns = encoding.columns or [Column(name) for name in self._names_with_elements()]
        self._read_elements([column.name for column in columns])
        self.require([column.name for column in columns])
        numbers, number_columns, codes, place = [], [], [], 0
        for column in columns:
            if column.levels is None:
                numbers.append(self._numbers(column.name))
                number_columns.append(place)
                place += 1
            else:
                codes.append(self._codes(column, place, encoding.n_features))
                place += len(column.levels) - 1
        common = np.result_type(bool, *{part.dtype for part in numbers})
        narrow = common.kind == "f" and common.itemsize <= 4
        dtype = np.float32 if narrow else np.float64
        by_column = np.array(numbers, dtype).reshape(len(numbers), self.n_rows).T  # the quickest order to copy in
        return Codes(by_column, np.array(number_columns, np.int32), np.array(codes).T, place) if codes else by_column

    def require(self, names: list[str]) -> None:
        available = self._keys.keys() | self._as_given.keys()
        if missing := [name for name in names if self._indicators.get(name, name) not in available]:
            raise ValueError(f"X lacks the column {some_of(missing)}; it has {some_of(self.names)}")

    def selected(self, names: list[str]) -> Any:
        """Return a frame of the same library, with only those columns."""
        part = self._frame[[self._keys[name] for name in names]]
        return part if is_pandas(part) else part.to_native()

    def variable(self, name: str, ways: set[str]) -> Variable:
        """Return how a formula is to read a column that it uses in some `ways`. See `formula._ways_of_use`."""
        if _is_compound(kind := self._in_arrow(name).type) and "term" not in ways and ways != {"category"}:
            return Variable("as given")
        if ways != {"category"} and self._is_numeric(name):
            numbers = self._numbers(name)
            binary = ((numbers == 0) | (numbers == 1)).all()
            return Variable("number" if not binary else "truth" if "truth" in ways else "binary")
        if not (declared := pa.types.is_dictionary(kind)) and not ways & {"term", "category"}:
            return Variable("text")
        levels = self._levels(name)
        if "term" in ways and "category" not in ways and not declared:
            _refuse_numbers(name, levels[:1000])
            _refuse_ids(name, len(levels), self.n_rows)
        by_name = {level_name(level): level for level in (levels if declared else sorted(levels, key=_place_of_level))}
        levels = [text if isinstance(level, str) else level for text, level in by_name.items()]
        return Variable("category", levels, declared and kind.ordered)

    def values(self, name: str, kind: str) -> Any:
        """Return a column that is no category, as a `Variable` of that kind."""
        if kind == "as given":
            column = self._array(name).to_pandas()
            return column.astype(float) if column.dtype.kind in "iuf" else column
        if kind == "text":
            seen, indices = self._coded(name)
            return np.array(list(map(level_name, seen)), object)[indices]
        return self._numbers(name).astype(bool if kind == "truth" else float)

    def labels(self, name: str) -> np.ndarray:
        array = self._plain(name)
        array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
        return np.asarray(array.to_numpy(zero_copy_only=False))

    def with_gaps(self, name: str) -> np.ndarray:
        """Return a column as it is, with NaN or None for what is missing."""
        array = self._in_arrow(name)
        return np.asarray((array.dictionary_decode() if pa.types.is_dictionary(array.type) else array).to_pandas())

    def is_truth(self, name: str) -> bool:
        return bool(pa.types.is_boolean(self._array(name).type))

    def declared_order(self, name: str) -> list[Any]:
        """Return the levels in the order that a factor declares, or none. Arrow's own is only that of the rows."""
        kind = self._array(name).type
        return self._levels(name) if pa.types.is_dictionary(kind) and (kind.ordered or is_pandas(self._frame)) else []

    def places(self, name: str, levels: Sequence[Any], reference: int = 0) -> np.ndarray:
        """Return each row's place among the `levels`, which are matched as text."""
        places = {level_name(level): place for place, level in enumerate(levels)}
        places |= {level: place for place, level in enumerate(levels) if isinstance(level, str)}  # if as written
        seen, indices = self._coded(name)
        seen = [level if level in places else level_name(level) for level in seen]
        found = np.array([places.get(level, -1) for level in seen], np.int32).take(indices)
        if found.min(initial=0) >= 0:
            return found
        if (new := (found < 0) & ~self.unusable).any() and self.unseen == "error":
            raise ValueError(
                f"column {name!r} has the level {seen[indices[new.argmax()]]!r} at row {new.argmax()}, "
                f"which the fit never saw; its levels are {some_of(levels)}. {ABOUT_LEVELS}"
            )
        self.unusable |= new & (self.unseen == "nan")
        return np.where(found < 0, np.int32(reference), found)

    def _coded(self, name: str) -> tuple[list[Any], np.ndarray]:
        """Return (the distinct values and then a gap's level, each row's place among them)."""
        coded = self._array(name, coded=True)
        seen = coded.dictionary.to_pylist()
        return [*seen, MISSING], coded.indices.cast(pa.int32()).fill_null(len(seen)).to_numpy()

    def _array(self, name: str, coded: bool = False) -> Any:
        if (name, coded) not in self._arrays:
            self._arrays[name, coded] = self._encode(name) if coded else self._convert(name)
        return self._arrays[name, coded]

    def _plain(self, name: str) -> Any:
        """Return a column of numbers or text. Dates and the like are read only as a category that is asked for."""
        if _is_compound((array := self._array(name)).type):
            advice = "leave it out" if pa.types.is_nested(array.type) else "name it as categorical, or leave it out"
            raise ValueError(f"column {name!r} holds {array.type}: convert it to numbers or text, {advice}")
        return array

    def _encode(self, name: str) -> Any:
        array = self._plain(name) if pa.types.is_nested(self._array(name).type) else self._array(name)
        if not isinstance(array.type, pa.BaseExtensionType):
            return array.dictionary_encode()
        if array.type.extension_name.startswith("pandas."):  # periods and intervals, which only pandas can spell
            return _spelled(pa.array(array.to_pandas().astype("category")))
        return pa.array([None if cell is None else str(cell) for cell in array.to_pylist()]).dictionary_encode()

    def incomplete(self) -> np.ndarray:
        """Whether each row lacks a value."""
        gaps = np.zeros(self.n_rows, bool)
        for name in self.names:
            gaps |= incomplete_cells(self._in_arrow(name))
        return gaps

    def _names_with_elements(self) -> list[str]:
        """Return the columns' names, with each column of vectors replaced by its elements."""
        names = []
        for name in self.names:
            own = elements(name, array) if holds_vectors((array := self._in_arrow(name)).type) else {}
            if taken := [element for element in own if element in self._keys]:
                raise ValueError(f"an element of the vectors in {name!r} would be named {taken[0]!r}, as a column is")
            self._as_given |= own
            names += list(own) or [name]
        return names

    def _read_elements(self, features: list[str]) -> None:
        """Read those of a fit's features that this frame holds as the elements of vectors."""
        absent = [name for name in features if name not in self._keys and name not in self._as_given]
        for name, length in Counter(columns_of(absent, self._keys)).items():
            if name in self._keys:
                self._as_given |= elements(name, self._in_arrow(name), length)

    def _in_arrow(self, name: str) -> Any:
        if name not in self._as_given:
            self._as_given[name] = self._read(name)
        return self._as_given[name]

    def _read(self, name: str) -> Any:
        if name in self._indicators:
            return _gaps(self._in_arrow(self._indicators[name]))
        try:
            if is_pandas(self._frame):
                column = self._frame[self._keys[name]]
                array = pa.array(column.sparse.to_dense() if hasattr(column, "sparse") else column)
            else:
                array = self._frame.get_column(self._keys[name]).to_arrow()
        except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError) as error:
            raise ValueError(
                f"column {name!r} mixes kinds of value, or holds one that is no number: {error}"
            ) from error
        array = array.cast(pa.float32()) if pa.types.is_float16(array.type) else array
        array = array.cast(pa.large_string()) if pa.types.is_string_view(array.type) else array
        return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array

    def _convert(self, name: str) -> Any:
        array = self._in_arrow(name)
        if (gaps := _gaps(array)).true_count:
            if name not in self.fills and self._missing == "error":
                raise ValueError(f"column {name!r} has a missing value (NaN) at row {np.argmax(gaps)}. {ABOUT_GAPS}")
            self.unusable |= np.asarray(gaps) & (name not in self.fills)
            array = pc.if_else(gaps, None, array) if pa.types.is_floating(array.type) else array
            array = array if gaps.false_count else pa.nulls(len(array), pa.float64())  # of whatever type it came as
        if pa.types.is_dictionary(array.type) and isinstance(array.type.value_type, pa.BaseExtensionType):
            return _spelled(array)
        # By way of text, since Arrow's own cast can miss the nearest float, and 0.3 would be another level than 0.3.
        return array.cast(pa.string()).cast(pa.float64()) if pa.types.is_decimal(array.type) else array

    def _is_numeric(self, name: str) -> bool:
        kind = self._plain(name).type
        return self.fills[name] is not None if name in self.fills else _is_number(kind)

    def _numbers(self, name: str) -> np.ndarray:
        if (array := self._array(name)).null_count and _is_number(array.type):
            array = array if pa.types.is_floating(array.type) else array.cast(pa.float64(), safe=False)
            return np.asarray(array.fill_null(self.fills.get(name) or 0.0))
        if (numbers := self.labels(name)).dtype.kind not in "biuf" and self.n_rows:
            raise ValueError(f"column {name!r} must hold numbers, but holds {numbers[0]!r}")
        return numbers if self.n_rows else numbers.astype(float)

    def _levels(self, name: str) -> list[Any]:
        coded = self._array(name, coded=True)
        seen = coded.dictionary.take(pc.unique(coded.indices).drop_null().sort())
        _check_level_count(name, len(seen))
        levels = [level if isinstance(level, str | int | float) else str(level) for level in seen.to_pylist()]
        return levels + [MISSING] * (name in self.fills)

    def _codes(self, column: Column, first: int, reference: int) -> np.ndarray:
        assert column.levels is not None
        features = np.append(reference, first + np.arange(len(column.levels) - 1)).astype(np.int32)
        return features.take(self.places(column.name, column.levels))


def references(categorical: Any) -> dict[str, Any]:
    """column -> its reference level, or None"""
    if isinstance(categorical, Mapping):
        return {str(name): level for name, level in categorical.items()}
    names = [] if categorical is None else [categorical] if isinstance(categorical, str) else categorical
    return dict.fromkeys(map(str, names))


def choose_fills(tallies: Iterable[dict[str, list[float]]]) -> Fills:
    """Return the `fills` of all the parts of the data, from each one's `tally_gaps`."""
    totals: dict[str, Any] = {}
    for name, tally in (pair for part in tallies for pair in part.items()):
        totals[name] = np.add(totals.get(name, 0), tally)
    for name, (gaps, _, weight, _) in totals.items():
        if gaps and not weight:
            raise ValueError(f"column {name!r} has nothing but missing values: leave it out")
        if gaps and indicator_of(name) in totals:
            raise ValueError(f"the gaps of column {name!r} would be named {indicator_of(name)!r}, as a column is")
    return {name: None if text else float(x / weight) for name, (gaps, text, weight, x) in totals.items() if gaps}


def choose_encoding(surveys: Iterable[tuple[Survey, int]], categorical: Any, fills: Fills) -> Encoding:
    """One encoding for all the parts of the data, from each one's survey and number of rows."""
    seen: dict[str, set[Any] | None] = {}
    n_rows, named = 0, references(categorical)
    for survey, size in surveys:
        seen = seen or {name: None if levels is None else set() for name, levels in survey.items()}
        kinds, first_kinds = ({(name, levels is None) for name, levels in part.items()} for part in (survey, seen))
        if differing := sorted({name for name, _ in kinds ^ first_kinds}):
            raise ValueError(f"the parts of the data disagree about the column {some_of(differing)}")
        n_rows += size
        for name, levels in seen.items():
            if levels is not None:
                levels.update(survey[name] or ())
                _check_level_count(name, len(levels))
    columns = []
    for name, levels in seen.items():
        numbers = [Column(name), *[Column(indicator_of(name))] * (name in fills)]
        columns += numbers if levels is None else [_category(name, levels, named, n_rows)]
    return Encoding.of(columns, fills=fills)


def _category(name: str, seen: set[Any], named: dict[str, Any], n_rows: int) -> Column:
    if name not in named:
        _refuse_ids(name, len(seen), n_rows)
    levels = [level_name(level) for level in sorted(seen, key=_place_of_level)]
    if named.get(name) is not None:
        if (reference := level_name(named[name])) not in levels:
            raise ValueError(
                f"the reference level {reference!r} is not in column {name!r}, whose levels are {some_of(levels)}"
            )
        levels = [reference, *levels]
    return Column(name, tuple(dict.fromkeys(levels)))


def _spelled(coded: Any) -> Any:
    """Return a category of periods, or of intervals as from `cut`, with its levels as text."""
    return pa.DictionaryArray.from_arrays(coded.indices, list(map(str, coded.dictionary.to_pandas())))


def _gaps(array: Any) -> Any:
    return pc.is_null(array, nan_is_null=True)


def _is_number(kind: Any) -> bool:
    return any(
        test(kind) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    )


def _is_compound(kind: Any) -> bool:
    return pa.types.is_temporal(kind) or pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType)


def _refuse_ids(name: str, n_levels: int, n_rows: int) -> None:
    if n_levels > max(_ID_LEVELS, _ID_SHARE * n_rows):
        raise ValueError(
            f"column {name!r} has {n_levels:,} levels in {n_rows:,} rows, so it looks like an ID: leave it out, "
            "or if each level really needs a coefficient name it as categorical, or in a formula as C(name)"
        )


def _refuse_numbers(name: str, levels: list[Any]) -> None:
    """Refuse text that is mostly numbers or vectors, unless they are few and whole."""
    for what, pattern in _AS_TEXT.items():
        found = [level for level in levels if isinstance(level, str) and pattern.fullmatch(level)]
        fractions = any(re.search(r"\.[0-9]*[1-9]|[0-9],[0-9]+\s*$", level) for level in found)
        if len(found) > len(levels) / 2 and (fractions or len(found) > _MOST_NUMBERS_AS_LEVELS):
            raise ValueError(
                f"column {name!r} holds {what} as text, such as {found[0][:40]!r}: convert them to numbers, "
                "or if each is really a level name the column as categorical, or in a formula as C(name)"
            )


def _place_of_level(level: Any) -> tuple[Any, ...]:
    """Numbers, then bands such as (20, 100] by their ends, then other text, and last a gap."""
    if not isinstance(level, str):
        return 0, level
    level = level_name(level)
    band = re.fullmatch(rf"[(\[]({_NUMBER}),({_NUMBER})[)\]]", level)
    return (1, float(band[1]), float(band[2]), level) if band else (2, level == MISSING, level)


def _check_level_count(name: str, count: int) -> None:
    if count > MOST_LEVELS:
        raise ValueError(f"column {name!r} has over {MOST_LEVELS:,} levels, which is the limit: is it an ID?")
