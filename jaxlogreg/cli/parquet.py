"""Parquet: one file, or a folder of parts whose columns and types may differ."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from jaxlogreg.inputs.vectors import holds_vectors

_SUFFIXES = (".parquet", ".pq")
_CELLS_IN_BATCH = 1 << 22
_LEAST_BATCH = 1024  # rows
_TRAINING, _HELD_OUT = "train|training", "test|testing|val|valid|validation|dev|eval|holdout"


def is_parquet(path: Path) -> bool:
    """Return whether a path is a folder, is named as Parquet, or under any other name is a file that Arrow opens."""
    import pyarrow.parquet

    if path.suffix.lower() in _SUFFIXES or path.is_dir():
        return True
    try:
        pyarrow.parquet.read_metadata(path)
    except (pa.ArrowInvalid, OSError):
        return False
    return True


@dataclass(frozen=True)
class Parquet:
    dataset: Any  # whose own schema is the first part's, with the columns that subfolders give
    schemas: dict[str, pa.Schema]  # a part's path -> its schema

    @classmethod
    def open(cls, path: Path) -> "Parquet":
        """Return the file, or the parts in a folder. A subfolder such as site=north gives its parts that column."""
        import pyarrow.dataset

        try:
            dataset = pyarrow.dataset.dataset(path, format="parquet", partitioning="hive" if path.is_dir() else None)
            schemas = {part.path: part.physical_schema for part in dataset.get_fragments()}
        except pa.ArrowInvalid as error:
            raise ValueError(f"{path} is not Parquet, or was cut short: {error}") from error
        except pa.ArrowTypeError as error:
            raise ValueError(f"the subfolders of {path} and their parts disagree about a column: {error}") from error
        if not dataset.files:
            raise ValueError(f"{path} is a folder with no Parquet files")
        _refuse_splits(path, dataset.files)
        return cls(dataset, schemas)

    @property
    def names(self) -> list[str]:
        """The columns that any part has."""
        in_order = (*self.schemas.values(), self.dataset.schema)
        return list(dict.fromkeys(name for schema in in_order for name in schema.names))

    @property
    def index(self) -> list[Any]:
        """The columns that were a pandas frame's index."""
        records = (schema.pandas_metadata or {} for schema in self.schemas.values())
        return [name for record in records for name in record.get("index_columns", [])]

    def read(self, columns: list[str]) -> pa.Table:
        import pyarrow.dataset

        parts = list(self.dataset.get_fragments())
        return pyarrow.dataset.FileSystemDataset(parts, self._schema(columns), self.dataset.format).to_table()

    def batches(self, columns: list[str]) -> Iterator[pa.Table]:
        """Yield the rows a few at a time. A dataset's own scanner would read far ahead, and fill the memory."""
        import pyarrow.dataset
        import pyarrow.parquet

        schema = self._schema(columns)
        vectors = any(map(holds_vectors, schema.types))  # whose length only the rows tell
        size = _LEAST_BATCH if vectors else max(_LEAST_BATCH, _CELLS_IN_BATCH // len(columns))
        for part in self.dataset.get_fragments():
            of_folder = pyarrow.dataset.get_partition_keys(part.partition_expression)
            file = pyarrow.parquet.ParquetFile(part.path, pre_buffer=False, buffer_size=1 << 16)
            for batch in file.iter_batches(size, columns=[name for name in columns if name not in of_folder]):
                own = dict(zip(batch.column_names, batch.columns, strict=True))
                absent = {name: pa.repeat(of_folder.get(name), len(batch)) for name in columns if name not in own}
                yield pa.table(own | absent).select(columns).cast(schema)

    def _schema(self, columns: list[str]) -> pa.Schema:
        """Return types that hold every part's values. The parts may disagree about columns that are not read."""
        types: dict[str, dict[Any, str]] = {name: {} for name in columns}  # each type -> the first part that has it
        for path, schema in self.schemas.items():
            for name, kind in zip(schema.names, schema.types, strict=True):
                if name in types:
                    types[name].setdefault(kind, path)
        return pa.schema(_unified(name, own) if own else self.dataset.schema.field(name) for name, own in types.items())


def _unified(name: str, parts: dict[Any, str]) -> pa.Field:
    """Return a column's field, from each of its types -> a part that has that type."""
    types = list(parts)
    if not all(pa.types.is_dictionary(kind) or pa.types.is_null(kind) for kind in types):
        types = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in types]
    try:
        return pa.unify_schemas([pa.schema({name: kind}) for kind in types], promote_options="permissive").field(0)
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        found = " and ".join(f"{kind} in {path}" for kind, path in parts.items())
        raise ValueError(f"column {name!r} holds {found}: save it as one type, or leave it out") from error


def _refuse_splits(folder: Path, files: list[str]) -> None:
    """Refuse a folder such as a dataset hub's, with train-0.parquet beside test-0.parquet, or train/ beside test/."""
    names = [Path(file).relative_to(folder).as_posix() for file in files]
    training, held_out = (
        {name for name in names if re.search(rf"(?<![a-z=])({words})(?![a-z=])", name, re.IGNORECASE)}
        for words in (_TRAINING, _HELD_OUT)
    )
    if training - held_out and held_out - training:
        raise ValueError(
            f"{folder} holds both training and held-out parts, such as {min(training - held_out)!r} and "
            f"{min(held_out - training)!r}: give one file, or a folder that holds the parts of one split"
        )
