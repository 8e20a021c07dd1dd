"""A checkpoint: a record for each fit, written atomically, beside what identifies the call.

A single fit has a file. A batch has a folder, in which a finished fit is written once and only running ones again.
"""

import hashlib
import importlib.metadata
import os
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxlogreg.data.hosts import Gather, alone, from_the_first_process
from jaxlogreg.model.file import read_record, write_record

_LEAST_WAIT = 1.0  # seconds between writes,
_WAIT_OVER_WRITE = 30  # and as many times as the last one took
_BYTES_A_SECOND = 1e8  # that a write is taken to manage, until one has been timed
_TRACED = ("solver", "loss function")  # which another version of optax or JAX may trace to other code


class Record(NamedTuple):
    arrays: dict[str, np.ndarray]
    fields: dict[str, Any]  # JSON's values. Of two records of one fit, that with the greater "progress" counts


class Checkpoint:
    """As a context, it writes on the way out, however that is left. Of many processes the first reads and writes."""

    def __init__(self, path: str | os.PathLike[str], identity: dict[str, Any], gather: Gather = alone) -> None:
        """`identity` is that of the rows. A file that differs in any of it is refused."""
        self.path, self.identity_of_rows, self._identity = Path(path), identity, dict[str, Any]()
        self._versions = [importlib.metadata.version(name) for name in ("jax", "optax")]
        self._lock, self._opened = threading.Lock(), time.perf_counter()
        self._due = self._opened + _LEAST_WAIT
        self._running: dict[int, Record] = {}
        self._finished: dict[int, Record] = {}  # and not yet written
        self._saved: dict[int, Record] = {}
        self._changed = False
        files = from_the_first_process(gather, lambda: [read_record(file, "checkpoint")[1:] for file in self._files()])
        self._stored = [fields for _, fields in files]
        for arrays, fields in files:
            for key, record in _records_in(arrays, fields).items():
                if key not in self._saved or record.fields["progress"] > self._saved[key].fields["progress"]:
                    self._saved[key] = record
                if not fields["finished"]:  # it must stay in the file of running fits until it is taken up again
                    self._running[key] = record
        self.check(identity)

    def check(self, identity: dict[str, Any]) -> None:
        """Add to the identity, and refuse by name what the stored one differs in."""
        self._identity |= identity
        for fields in self._stored:
            comparable = identity.keys() & fields["identity"].keys() - set(
                _TRACED * (fields["versions"] != self._versions)
            )
            if differing := [
                name for name in identity if name in comparable and fields["identity"][name] != identity[name]
            ]:
                self.refuse(f"differs in its {', '.join(differing)}")

    def refuse(self, why: str) -> None:
        raise ValueError(f"the checkpoint {self.path} {why}: delete it, or name another")

    def saved(self, key: int) -> Record | None:
        return self._saved.get(key)

    def put(self, key: int, record: Record, finished: bool = False) -> None:
        """Hold a record for the next write."""
        with self._lock:
            self._running[key], self._changed = record, True

    def expect(self, n_bytes: int) -> None:
        """Put off the first write, if it will be so large that it would take much of the time until then."""
        self._due = max(self._due, self._opened + _WAIT_OVER_WRITE * n_bytes / _BYTES_A_SECOND)

    def is_due(self) -> bool:
        return time.perf_counter() >= self._due

    def write(self) -> None:
        with self._lock:
            began = time.perf_counter()
            if self._changed and not jax.process_index():
                self._write()
            ended, self._changed = time.perf_counter(), False
            self._due = ended + max(_LEAST_WAIT, _WAIT_OVER_WRITE * (ended - began))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.write()

    def _files(self) -> list[Path]:
        if not self.path.parent.is_dir():
            raise FileNotFoundError(f"cannot write {self.path}: there is no folder {self.path.parent}")
        return [self.path] if self.path.exists() else []

    def _write(self) -> None:
        self._write_file(self.path, self._running, finished=False)

    def _write_file(self, path: Path, records: dict[int, Record], finished: bool) -> None:
        arrays = {f"{key}.{name}": array for key, record in records.items() for name, array in record.arrays.items()}
        fits = {key: {"progress": [], **record.fields} for key, record in records.items()}
        fields = {"identity": self._identity, "versions": self._versions, "finished": finished, "fits": fits}
        write_record(path, "checkpoint", arrays, fields)


class BatchCheckpoint(Checkpoint):
    def put(self, key: int, record: Record, finished: bool = False) -> None:
        with self._lock:
            self._running.pop(key, None)
            (self._finished if finished else self._running)[key], self._changed = record, True

    def _files(self) -> list[Path]:
        if self.path.is_file():
            self.refuse("is a file, and a batch keeps a folder")
        self.path.mkdir(exist_ok=True)
        return sorted(self.path.glob("fits-*.safetensors"))

    def _write(self) -> None:
        if self._finished:  # first, so that a kill between the two files loses nothing
            names = repr([(key, record.fields["progress"]) for key, record in self._finished.items()])
            name = hashlib.sha256(names.encode()).hexdigest()[:16]
            self._write_file(self.path / f"fits-{name}.safetensors", self._finished, finished=True)
            self._finished = {}
        self._write_file(self.path / "fits-running.safetensors", self._running, finished=False)


def _records_in(arrays: dict[str, np.ndarray], fields: dict[str, Any]) -> dict[int, Record]:
    records = {int(key): Record({}, own) for key, own in fields["fits"].items()}
    for name, array in arrays.items():
        key, _, own_name = name.partition(".")
        records[int(key)].arrays[own_name] = array
    return records
