"""From a file to the arguments of a fit or of a prediction."""

import re
import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxlogreg.cli.arrays import ARRAY_SUFFIXES, Arrays, read_arrays
from jaxlogreg.cli.cells import CellReader, as_truth_values, composed, refuse_look_alikes, trimmed
from jaxlogreg.cli.delimited import Delimited, folded
from jaxlogreg.cli.parquet import Parquet, is_parquet
from jaxlogreg.cli.stray_rows import refuse_repeated_header, refuse_second_header, refuse_totals
from jaxlogreg.inputs.counts import Counts
from jaxlogreg.inputs.encoding import Column, Encoding
from jaxlogreg.inputs.frames import Frame
from jaxlogreg.inputs.numbers import some_of
from jaxlogreg.inputs.terms import categories_named, columns_used, names_in, sides
from jaxlogreg.inputs.vectors import columns_of, incomplete_cells
from jaxlogreg.interface.text import printable, unknown
from jaxlogreg.model.model import Model
from jaxlogreg.runtime.threads import cpu_cores, map_in_threads

_TEXT = (pa.string(), pa.large_string())
_UNREADABLE = (".xlsx", ".xls", ".xlsm", ".ods", ".zip", ".gz", ".bz2", ".xz", ".zst")


@dataclass(frozen=True)
class Selection:
    """A file, the columns to take from it, and how to read them."""

    file: Path
    target: str | None = None
    features: Sequence[str] | None = None
    categorical: Mapping[str, Any] = field(default_factory=dict)  # column -> its reference level, or None
    weight: str | None = None
    offset: str | None = None
    clusters: str | None = None
    trials: str | None = None
    formula: str | None = None  # which names the features and the target
    missing: str = "error"
    na: Sequence[str] | None = None  # the cells of text that are missing
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: bool = True
    exact_levels: bool = False  # those that differ only in case or spacing are different
    known: Encoding | None = None  # of the model that is to predict
    keep: Sequence[str] = ()  # columns to carry along as they are
    levels: Mapping[str, Collection[str]] = field(default_factory=dict)  # of the training file's columns of text

    def __post_init__(self) -> None:
        object.__setattr__(self, "formula", self.formula and unicodedata.normalize("NFC", self.formula))

    @property
    def roles(self) -> dict[str, str]:
        """keyword of `fit` -> column"""
        columns = {"y": self.target, "sample_weight": self.weight, "offset": self.offset, "clusters": self.clusters}
        return {role: name for role, name in (columns | {"trials": self.trials}).items() if name is not None}

    @property
    def categories(self) -> dict[str, Any] | None:
        """`fit`'s keyword `categorical`, which names only features."""
        return {name: level for name, level in self.categorical.items() if name != self.target} or None

    @property
    def columns(self) -> list[str]:
        """Those that it names, outside a formula."""
        return [*self.roles.values(), *(self.features or ()), *self.categorical, *self.keep]

    @property
    def in_formula(self) -> list[str]:
        """The names that may be columns."""
        return names_in(self.formula or "")

    def respelled(self, names: Sequence[str]) -> list[str]:
        """A file's column `names`, in the case and Unicode form in which they are asked for, if that is clear."""
        counts, asked = Counter(map(folded, names)), [*self.in_formula, *self.columns]
        spellings = {folded(name): name for name in asked if counts[folded(name)] == 1}
        spellings.pop("np" if re.search(r"\bnp\.", self.formula or "") else "", None)
        respelled = [name if name in asked else spellings.get(folded(name), name) for name in names]
        if changed := [f"{old!r} for {new!r}" for old, new in zip(names, respelled, strict=True) if old != new]:
            note(f"In {self.file}, took the column {', '.join(changed)}.")
        return respelled


@dataclass(frozen=True)
class Loaded:
    arguments: dict[str, Any]  # X, and what the selection's roles name
    kept: np.ndarray  # whether each of the file's rows is among them
    where: Callable[[int], str]  # a row of the file, for a message
    names: list[str] | None = None  # for the columns of an X that cannot carry them
    carried: dict[str, np.ndarray] = field(default_factory=dict)  # the columns of `Selection.keep`
    text: dict[str, Any] = field(default_factory=dict)  # the columns of text that are used
    offset: str | None = None  # its column

    @property
    def dropped(self) -> int:
        return len(self.kept) - int(self.kept.sum())

    def encoding(self, learned: Encoding) -> Encoding:
        """Return a fit's encoding, with the names that only the file knows."""
        return replace(Encoding.of(list(map(Column, self.names))) if self.names else learned, offset=self.offset)

    def described(self, model: Model) -> Model:
        """Return a model of these rows, with what only the file knows."""
        statistics = replace(model.statistics, dropped=self.dropped)
        return replace(model, statistics=statistics, _encoding=self.encoding(model._encoding))

    @contextmanager
    def pointing_into_file(self) -> Iterator[None]:
        """Make the library's errors name the file's rows, and not those that it was given, and options for keywords."""

        def in_file(row: re.Match[str]) -> str:
            places = np.flatnonzero(self.kept)[int(row[1]) :]
            return f"at {self.where(places[0])}" if len(places) else row[0]

        try:
            yield
        except ValueError as error:
            if str(error).startswith("in validation"):  # whose rows are another file's
                raise
            with_options = re.sub(r"\b(unseen|missing)='(\w+)'", r"--\1 \2", str(error))
            raise ValueError(re.sub(r"\bat row (\d+)", in_file, with_options)) from error


def note(message: str) -> None:
    print(printable(message), file=sys.stderr)


def load(selection: Selection) -> Loaded:
    path, suffix = selection.file, selection.file.suffix.lower()
    path.stat()  # for Python's own account of a file that is not there
    if suffix in ARRAY_SUFFIXES:
        found = read_arrays(path, selection.target, selection.known)
        if isinstance(found, Arrays):
            return _from_arrays(found, selection)
        found = found.rename_columns(selection.respelled(found.column_names))
        features = _choose(found.column_names, selection)
        loaded = _complete_rows(found, features, selection, _by_row(0))
    elif is_parquet(path):
        file, features, columns = _open_parquet(selection)
        loaded = _complete_rows(file.read(list(columns)).rename_columns(columns), features, selection, _by_row(0))
    elif suffix in _UNREADABLE:
        raise ValueError(f"{path} is a workbook or an archive: save or unpack it as CSV or Parquet")
    else:
        loaded = _read_text(selection)
    if not loaded.kept.any():
        cause = "complete rows: leave any empty column out of --features" if loaded.dropped else "rows"
        raise ValueError(f"{path} has no {cause}")
    _check_spellings(loaded, selection, defaultdict(dict))
    note_dropped(loaded.dropped, len(loaded.kept))
    return loaded


def load_validation(path: Any, selection: Selection, training: Loaded | None = None) -> tuple[Any, ...] | None:
    """`validation=`, from a file that is read as the selection's is."""
    if path is None:
        return None
    selection = replace(selection, file=Path(path), clusters=None)
    if training and training.names:  # a LIBSVM file shows only as many columns as it uses
        selection = replace(selection, known=Encoding.of(list(map(Column, training.names))))
    elif training:
        levels = {
            name: [level for level in pc.unique(column).to_pylist() if isinstance(level, str)]
            for name, column in training.text.items()
        }
        selection = replace(selection, features=getattr(training.arguments["X"], "column_names", None), levels=levels)
    try:
        arguments = load(selection).arguments
    except ValueError as error:
        raise ValueError(f"in the validation file, {error}") from error
    X, y, weight, offset = map(arguments.get, ("X", "y", "sample_weight", "offset"))
    return as_proportions(X, y, weight, offset, arguments.get("trials"), selection.formula)


def as_proportions(X: Any, y: Any, weight: Any, offset: Any, trials: Any, formula: str | None) -> tuple[Any, ...]:
    """(X, y, sample_weight, offset), for what takes no trials."""
    if formula:
        from jaxlogreg.inputs.formula import response

        y, of_formula = response(formula, Frame(X), {})
        y, trials = np.asarray(y), trials if of_formula is None else of_formula
    counts = None if trials is None else Counts.of(y, trials, weight)
    return (X, y, weight, offset) if counts is None else (X, counts.proportions, counts.weight, offset)


def parquet_batches(selection: Selection) -> Callable[[], Iterator[Loaded]]:
    selection.file.stat()
    if not is_parquet(selection.file):
        raise ValueError(f"--stream reads Parquet files, and {selection.file} is not one")
    file, features, columns = _open_parquet(selection)

    def batches() -> Iterator[Loaded]:
        first = 0
        spellings: dict[str, dict[str, str]] = defaultdict(dict)
        for batch in file.batches(list(columns)):
            loaded = _complete_rows(batch.rename_columns(columns), features, selection, _by_row(first))
            _check_spellings(loaded, selection, spellings)
            yield loaded
            first += len(batch)

    return batches


def note_dropped(dropped: int, total: int) -> None:
    if dropped:
        note(f"Dropped {dropped:,} of {total:,} rows, which have missing values.")


def _read_text(selection: Selection) -> Loaded:
    wanted = [*selection.roles.values(), *(selection.features or ()), *selection.in_formula]
    if not wanted:
        raise ValueError("--target is needed: the column to predict (a LIBSVM file needs none, if it is named *.svm)")
    text = Delimited.open(selection.file, wanted, selection.separator, selection.encoding, selection.header)
    if not selection.encoding and not text.is_utf8:
        note(f"Read {selection.file} as {text.encoding}, since it is not UTF-8. If that is wrong, give --encoding.")
    text = replace(text, names=selection.respelled(text.names))
    features = _choose(text.names, selection)
    table = _without_blank_rows(whole := text.read())
    needed = _needed(features, selection)
    refuse_repeated_header(table, text)
    if not selection.known:  # a prediction has no labels to go by, and refuses a level that it does not know
        refuse_second_header(table, text, needed)
    refuse_totals(table, text)
    if selection.known and (blank := len(whole) - len(table)):
        note(f"Skipped {blank:,} empty row{'s' * (blank > 1)}, for which there is no prediction.")
    cells = CellReader(text.separator, selection.decimal, text.where, selection.na)
    response = selection.target or sides(selection.formula or "")[0].strip("`")
    named = [*selection.categorical, selection.clusters or "", *categories_named(selection.formula or "")]
    levels: dict[str, Collection[str] | None] = {**dict.fromkeys(named, ()), **selection.levels}
    if selection.known:
        levels |= {column.name: column.levels for column in selection.known.columns or ()}

    def read(place: int) -> Any:
        name, column = text.names[place], table[place]
        if name in needed and (known := levels.get(name)) is not None:
            column = cells.read_levels(name, column, known)
        elif name == response and not selection.trials:
            column = cells.read_labels(name, column)
        elif name in features and not selection.known:
            column = cells.read_feature(name, column)
        elif name in needed:
            column = as_truth_values(cells.read(name, column)) if name in features else cells.read(name, column)
        if pa.types.is_string(column.type) and pc.any(pc.match_substring_regex(column, "[\r\n]")).as_py():
            text.refuse_broken_row()
        return column

    try:
        columns = dict(zip(text.names, map_in_threads(read, range(len(text.names)), cpu_cores()), strict=True))
    except ValueError:
        if any(pc.any(pc.match_substring(column, "\n")).as_py() for column in table.columns):
            text.refuse_broken_row()  # the likelier cause
        raise
    cells.check_decimal_mark()
    as_written = {name: table[text.names.index(name)] for name in selection.keep}
    return _complete_rows(
        pa.table({name: columns[name] for name in needed}), features, selection, text.where, as_written
    )


def _check_spellings(loaded: Loaded, selection: Selection, seen: dict[str, dict[str, str]]) -> None:
    """Refuse a slip such as WELL among well and ill. A prediction needs no check, since it knows the levels."""
    for name, column in loaded.text.items() if not (selection.exact_levels or selection.known) else ():
        refuse_look_alikes(name, column, seen[name])


def _without_blank_rows(table: pa.Table) -> pa.Table:
    blank = pc.equal(trimmed(table[0]), "")
    for column in table.columns[1:]:
        if not pc.any(blank).as_py():
            return table
        blank = pc.and_(blank, pc.equal(trimmed(column), ""))
    return table.filter(pc.invert(blank))


def _open_parquet(selection: Selection) -> tuple[Parquet, list[str], dict[str, str]]:
    """Return (the file, the columns with features, each needed column's name in the file -> in the selection)."""
    file = Parquet.open(selection.file)
    if selection.known and selection.features:  # a model's, which may be the elements of vectors
        selection = replace(selection, features=list(dict.fromkeys(columns_of(selection.features, file.names))))
    names = selection.respelled(file.names)
    features, in_file = _choose(names, selection, file.index), dict(zip(names, file.names, strict=True))
    return file, features, {in_file[name]: name for name in (*_needed(features, selection), *selection.keep)}


def _choose(names: list[str], selection: Selection, index: Sequence[Any] = ()) -> list[str]:
    """The features. A frame's `index` is one only if it is asked for."""
    if selection.formula and (selection.target or selection.categorical):
        raise ValueError("the formula names the target and the categories: leave out --target and --categorical")
    if selection.target is None and selection.known is None and not selection.formula:
        raise ValueError(f"--target is needed: the column to predict, among {some_of(names, 30)}")
    if selection.categorical.get(selection.target or "") is not None:
        raise ValueError("the target has no reference level in --categorical: name the class to model in --event")
    for name in selection.columns:
        if name not in names:
            hint = " If the columns ran together, give --separator." * (len(names) == 1)
            raise ValueError(f"in {selection.file}, {unknown('column', name, list(filter(None, names)))}{hint}")
    features = selection.features
    if features is None:
        unnamed = [
            name for name in names if not name or name in index or name.startswith(("Unnamed: ", "__index_level_"))
        ]
        if unnamed:
            note(f"Skipped {len(unnamed)} unnamed or index column{'s' * (len(unnamed) > 1)}.")
        features = [name for name in names if name not in (*unnamed, *selection.roles.values())]
    if selection.formula:
        named = [name for name in selection.roles.values() if name in selection.in_formula]
        features = columns_used(selection.formula, [*features, *named])
    if selection.target in features:
        raise ValueError(f"{selection.target!r} is both the target and a feature")
    if not features:
        raise ValueError(
            f"{selection.file} has no column to predict from; if its columns ran together, give --separator"
        )
    return list(dict.fromkeys(features))


def _needed(features: list[str], selection: Selection) -> list[str]:
    return list(dict.fromkeys([*features, *selection.roles.values()]))


def _by_row(first: int) -> Callable[[int], str]:
    return lambda row: f"row {first + row + 1}"


def _complete_rows(
    table: pa.Table, features: list[str], selection: Selection, where: Callable[[int], str], as_written: Any = None
) -> Loaded:
    carried = {name: (as_written or table)[name] for name in selection.keep}
    table, kept = table.select(_needed(features, selection)), np.ones(len(table), bool)
    gaps_allowed = set(columns_of(selection.known.fills if selection.known else (), features))
    gaps_allowed.update({"indicator": features, "nan": table.column_names}.get(selection.missing, []))
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_floating(column.type) and pc.all(pc.is_finite(column)).as_py() and not column.null_count:
            continue
        if pa.types.is_floating(column.type) and (row := pc.index(pc.is_inf(column), True).as_py()) >= 0:
            raise ValueError(f"{where(row)}, column {name!r}: the value is infinite")
        if name in gaps_allowed:
            continue
        kept &= ~incomplete_cells(column)
        if selection.missing != "drop" and not kept.all():
            raise ValueError(
                f"{where(int(kept.argmin()))}, column {name!r}: the value is missing; fill it in, "
                f"or give --missing drop or --missing {'nan' if selection.known else 'indicator'}. "
                "If a cell such as NA or - is a real value, list those that are not in --na"
            )
    table = table if kept.all() else table.filter(kept)
    left = sides(selection.formula or "")[0]
    for place, each in enumerate(table.schema):
        if each.name == selection.target and each.name in selection.categorical and pa.types.is_floating(each.type):
            table = table.set_column(place, each.name, table[place].cast(pa.string()))  # or they would be proportions
        if each.name in (selection.target, left, *names_in(left)) and each.type in _TEXT:
            table = table.set_column(place, each.name, composed(table[place]))
    roles = {role: np.asarray(table[name]) for role, name in selection.roles.items()}
    by_formula = {"y": None, "formula": selection.formula} if selection.formula else {}
    carried = {
        name: np.fromiter(map(_as_a_cell, cells.filter(kept).to_pylist()), object) for name, cells in carried.items()
    }
    text = {
        each.name: table[each.name] for each in table.schema if each.type in _TEXT or pa.types.is_dictionary(each.type)
    }
    return Loaded(
        {"X": table.select(features)} | roles | by_formula, kept, where, None, carried, text, selection.offset
    )


def _as_a_cell(cell: Any) -> Any:
    """A negative number is no text, which the output would guard against being taken for a formula."""
    return Decimal(cell) if isinstance(cell, str) and re.fullmatch(r"-(0|[1-9][0-9]*)(\.[0-9]+)?", cell) else cell


def _from_arrays(found: Arrays, selection: Selection) -> Loaded:
    if (
        selection.roles.keys() - {"y"}
        or (selection.features and not selection.known)
        or selection.categorical
        or selection.formula
        or selection.keep
        or selection.missing == "indicator"
    ):
        raise ValueError(
            f"the columns of {selection.file} have no names, so they cannot be chosen, or given roles or indicators"
        )
    arguments, kept = {"X": found.X} | ({} if found.y is None else {"y": found.y}), np.ones(found.X.shape[0], bool)
    if selection.missing == "drop":
        for part in arguments.values():
            if part.dtype.kind == "f" and part.shape[0] == len(kept):
                kept &= ~np.isnan(part if part.ndim == 1 else abs(part) @ np.ones(part.shape[1]))
        arguments = arguments if kept.all() else {role: part[kept] for role, part in arguments.items()}
    note_dropped(int((~kept).sum()), len(kept))
    return Loaded(arguments, kept, _by_row(0), found.names)
