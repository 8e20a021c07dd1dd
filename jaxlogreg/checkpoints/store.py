"""The files of a checkpoint: the state of each run, written atomically, beside the records that identify it.

A single fit has a file. A sweep has a folder, in which a finished fit is written once and only running ones again.
"""

import os
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from jaxlogreg.checkpoints.digests import digest
from jaxlogreg.checkpoints.identity import KIND, RECORD, DataIdentity, Fields, differences, setting_key_of
from jaxlogreg.model.file import read_record, write_record
from jaxlogreg.runtime.processes import ALONE, Processes

_LEAST_WAIT = 1.0  # seconds between writes,
_WAIT_OVER_WRITE = 30  # and as many times as the last one took
_BYTES_A_SECOND = 1e8  # that a write is taken to manage, until one has been timed


class Saved(NamedTuple):
    """The state of one training run, or of exact fits that were solved together.

    Its field "progress" is a list: whether it has finished, and for a training run its steps. Where two states hold one
    run, that with the greater list counts.
    """

    runs: list[str]  # their keys
    arrays: dict[str, np.ndarray]
    fields: Fields


class StoredFile(NamedTuple):
    path: Path
    fields: Fields
    states: dict[str, tuple[dict[str, np.ndarray], Fields]]


class Checkpoint:
    """As a context, it writes on the way out, however that is left. Of many processes the first reads and writes."""

    def __init__(self, path: str | os.PathLike[str], data: DataIdentity, processes: Processes = ALONE) -> None:
        self.path, self.data, self.processes = Path(path), data, processes
        self._lock, self._opened = threading.Lock(), time.perf_counter()
        self._due = self._opened + _LEAST_WAIT
        self._settings: dict[str, Fields] = {}
        self._saved: dict[str, tuple[Saved, int]] = {}
        self._running: dict[str, Saved] = {}
        self._finished: dict[str, Saved] = {}  # and not yet written
        self._changed = False
        self._stored = processes.from_the_first(lambda: list(map(_read, self._files())))

    def open_for(self, settings: dict[str, Fields]) -> list[StoredFile]:
        """Load the stored runs, or refuse by name unless each is on these data and has one of these settings.

        Return the files of earlier formats, which are left to `earlier.py`.
        """
        self._settings, stored, self._stored = settings, self._stored, []
        earlier = [file for file in stored if "identity" in file.fields]
        if earlier and any(RECORD in record for record in settings.values()):  # their entries have no records
            self.refuse_for([RECORD])
        for file in stored:
            if "identity" not in file.fields:
                self._check(file.fields["data"], file.fields["settings"])
                for arrays, fields in file.states.values():
                    self.add_stored(Saved(fields.pop("runs"), arrays, fields), file.fields["finished"])
        return earlier

    def add_stored(self, state: Saved, finished: bool) -> None:
        """Add a state that has been read from a file."""
        for row, run in enumerate(state.runs):
            if run not in self._saved or state.fields["progress"] > self._saved[run][0].fields["progress"]:
                self._saved[run] = state, row
        if not finished:  # it must stay in the file of running fits until it is put again
            self._running[digest(state.runs)] = state

    def refuse(self, why: str) -> NoReturn:
        raise ValueError(f"the checkpoint {self.path} {why}: delete it, or name another")

    def refuse_for(self, differing: Iterable[str]) -> NoReturn:
        """Refuse it for some fields. Those of another kind of solver all differ, and are not worth naming."""
        names = list(dict.fromkeys(differing))
        self.refuse(f"differs in its {KIND if KIND in names else ', '.join(names)}")

    def saved(self, run: str) -> tuple[Saved, int] | None:
        """Return any stored state that holds a run, and the run's index in it."""
        return self._saved.get(run)

    def put(self, state: Saved, finished: bool = False) -> None:
        """Hold a state for the next write."""
        with self._lock:
            self._running[digest(state.runs)], self._changed = state, True

    def expect(self, n_bytes: int) -> None:
        """Put off the first write, if it will be so large that it would take much of the time until then."""
        self._due = max(self._due, self._opened + _WAIT_OVER_WRITE * n_bytes / _BYTES_A_SECOND)

    def is_due(self) -> bool:
        return time.perf_counter() >= self._due

    def write(self) -> None:
        with self._lock:
            began = time.perf_counter()
            if self._changed and self.processes.is_first:
                self._write()
            ended, self._changed = time.perf_counter(), False
            self._due = ended + max(_LEAST_WAIT, _WAIT_OVER_WRITE * (ended - began))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.write()

    def _check(self, data: Fields, settings: dict[str, Fields]) -> None:
        differing = differences(data, self.data.record)
        for key, stored in settings.items():
            candidates = [self._settings[key]] if key in self._settings else self._settings.values()
            nearest = min((differences(stored, own) for own in candidates), key=len)
            if nearest or key not in self._settings:
                self.refuse_for(differing + (nearest or ["number of settings"]))
        if differing:
            self.refuse_for(differing)

    def _files(self) -> list[Path]:
        if not self.path.parent.is_dir():
            raise FileNotFoundError(f"cannot write {self.path}: there is no folder {self.path.parent}")
        if self.path.is_dir():
            self.refuse("is a folder, and a single fit keeps a file")
        return [self.path] if self.path.exists() else []

    def _write(self) -> None:
        self._write_file(self.path, self._running, finished=False)

    def _write_file(self, path: Path, states: dict[str, Saved], finished: bool) -> None:
        arrays = {f"{key}.{name}": array for key, state in states.items() for name, array in state.arrays.items()}
        used = {setting_key_of(run) for state in states.values() for run in state.runs}
        fields = {
            "data": self.data.record,
            "settings": {key: self._settings[key] for key in sorted(used)},
            "finished": finished,
            "fits": {key: {"runs": state.runs, **state.fields} for key, state in states.items()},
        }
        write_record(path, "checkpoint", arrays, fields)


class SweepCheckpoint(Checkpoint):
    """A folder, with one file for the fits that are running and one for each write of finished ones."""

    def put(self, state: Saved, finished: bool = False) -> None:
        with self._lock:
            self._running.pop(key := digest(state.runs), None)
            (self._finished if finished else self._running)[key], self._changed = state, True

    @property
    def file_of_running_fits(self) -> Path:
        return self.path / "fits-running.safetensors"

    def file_of_refit(self, setting_key: str, steps: int) -> Path:
        return self.path / f"refit-{digest(setting_key)}-{steps}.safetensors"

    def _files(self) -> list[Path]:
        if self.path.is_file():
            self.refuse("is a file, and a sweep keeps a folder")
        self.path.mkdir(exist_ok=True)
        return sorted(self.path.glob("fits-*.safetensors"))

    def _write(self) -> None:
        if self._finished:  # first, so that a kill between the two files loses nothing
            name = digest([(key, state.fields["progress"]) for key, state in self._finished.items()])
            self._write_file(self.path / f"fits-{name}.safetensors", self._finished, finished=True)
            self._finished = {}
        self._write_file(self.file_of_running_fits, self._running, finished=False)


def _read(path: Path) -> StoredFile:
    _, arrays, fields = read_record(path, "checkpoint")
    states: dict[str, tuple[dict[str, Any], Fields]] = {key: ({}, own) for key, own in fields.pop("fits").items()}
    for name, array in arrays.items():
        key, _, own_name = name.partition(".")
        states[key][0][own_name] = array
    return StoredFile(path, fields, states)
