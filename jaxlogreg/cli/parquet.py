"""Parquet: one file or a folder of parts, whose columns may hold vectors."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_SUFFIXES = (".parquet", ".pq")
_CELLS_IN_BATCH = 1 << 22
_LEAST_BATCH = 1024  # rows


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES or path.is_dir()


@dataclass(frozen=True)
class Parquet:
    dataset: Any

    @classmethod
    def open(cls, path: Path) -> "Parquet":
        """Return the file, or the parts in a folder. A subfolder such as site=north gives its parts that column."""
        import pyarrow.dataset

        try:
            dataset = pyarrow.dataset.dataset(path, format="parquet", partitioning="hive" if path.is_dir() else None)
        except pa.ArrowInvalid as error:
            raise ValueError(f"{path} is not Parquet, or was cut short: {error}") from error
        if not dataset.files:
            raise ValueError(f"{path} is a folder with no Parquet files")
        return cls(dataset)

    @property
    def names(self) -> list[str]:
        return list(self.dataset.schema.names)

    @property
    def index(self) -> list[Any]:
        """The columns that were a pandas frame's index."""
        return list((self.dataset.schema.pandas_metadata or {}).get("index_columns", []))

    def read(self, columns: list[str]) -> pa.Table:
        return self.dataset.to_table(columns=columns)

    def batches(self, columns: list[str]) -> Iterator[pa.Table]:
        """Yield the rows a few at a time. A dataset's own scanner would read far ahead, and fill the memory."""
        import pyarrow.dataset
        import pyarrow.parquet

        schema = pa.schema(map(self.dataset.schema.field, columns))
        vectors = any(map(_holds_vectors, schema.types))  # whose length only the rows tell
        size = _LEAST_BATCH if vectors else max(_LEAST_BATCH, _CELLS_IN_BATCH // len(columns))
        for part in self.dataset.get_fragments():
            of_folder = pyarrow.dataset.get_partition_keys(part.partition_expression)
            file = pyarrow.parquet.ParquetFile(part.path, pre_buffer=False, buffer_size=1 << 16)
            for batch in file.iter_batches(size, columns=[name for name in columns if name not in of_folder]):
                own = dict(zip(batch.column_names, batch.columns, strict=True))
                absent = {name: pa.repeat(of_folder.get(name), len(batch)) for name in columns if name not in own}
                yield pa.table(own | absent).select(columns).cast(schema)


def as_columns(features: Sequence[str], names: Sequence[str]) -> list[str]:
    """Return the columns, among `names`, that hold some features. "v[3]" is an element of the vectors in "v"."""
    known, stems = set(names), {name: re.sub(r"\[[0-9]+\]$", "", name) for name in features}
    return list(dict.fromkeys(stem if stem in known and name not in known else name for name, stem in stems.items()))


def with_elements(table: pa.Table, features: list[str]) -> tuple[pa.Table, list[str]]:
    """Return (the table, its features), with a column for each element of a feature that holds vectors of numbers."""
    columns, parts = dict(zip(table.column_names, table.columns, strict=True)), {}
    for name in filter(lambda name: _holds_vectors(columns[name].type), features):
        parts[name] = _elements(name, columns.pop(name).combine_chunks())
        columns |= parts[name]
    return pa.table(columns), [part for name in features for part in parts.get(name, [name])]


def _holds_vectors(kind: Any) -> bool:
    kind = getattr(kind, "storage_type", kind)  # of a tensor
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return bool(is_list and (pa.types.is_floating(kind.value_type) or pa.types.is_integer(kind.value_type)))


def _elements(name: str, vectors: Any) -> dict[str, Any]:
    vectors = getattr(vectors, "storage", vectors)
    lengths = sorted(pc.unique(pc.list_value_length(vectors)).drop_null().to_pylist())
    if len(lengths) != 1 or not lengths[0]:
        raise ValueError(f"column {name!r} must hold vectors of one length, and their lengths are {lengths[:8]}")
    values = vectors.flatten().to_numpy(zero_copy_only=False).reshape(-1, lengths[0])
    by_element = np.full((lengths[0], len(vectors)), np.nan, np.result_type(values, np.float32))
    by_element[:, np.asarray(vectors.is_valid())] = values.T
    return {f"{name}[{place}]": pa.array(element) for place, element in enumerate(by_element)}
