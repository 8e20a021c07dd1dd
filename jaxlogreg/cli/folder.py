"""The folder of `jaxlogreg run`. Results arrive in it together, and never replace a file that a run did not write."""

import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from jaxlogreg.cli.config import Config
from jaxlogreg.cli.writing import to_json
from jaxlogreg.inputs.numbers import some_of
from jaxlogreg.model.migrations import second_copies

Writers = dict[str, Callable[[Path], object]]  # a file's name -> what writes it
_STAGE = ".jaxlogreg-partial"
_SWEEP_IN_HAND = ".jaxlogreg-sweep"  # the checkpoint of a sweep whose config names none, until its results are in
_FIRST = ("environment.json", "config.json")  # which say what the other files are
_LAST = "results.json"  # which says that they are all there


@dataclass(frozen=True)
class Folder:
    path: Path
    config: Config
    overwrite: bool

    def check(self) -> set[str]:
        """Return the names of the files that an earlier run wrote, if this run may replace them."""
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise ValueError(f"cannot write to {self.path}: {nearest} is not a folder that may be written to")
        earlier, replaced = self._earlier()
        for name in sorted(_results_of(self.config) - replaced):
            if os.path.lexists(self.path / name):
                raise ValueError(f"{self.path / name} is no run's result, and would be overwritten: give another --out")
        inputs = filter(None, map(self.config["data"].get, ("file", "validation")))
        for source in {Path(each).resolve() for each in inputs} & {self.path.resolve() / name for name in replaced}:
            raise ValueError(f"{source} is the input, and would be overwritten: give another --out")
        if self.overwrite or not self.path.exists():
            return replaced
        if earlier not in (None, json.loads(to_json(self.config))):
            raise ValueError(f"{self.path} holds the results of another config: give another --out, or --overwrite")
        if others := sorted(
            set(os.listdir(self.path)) - replaced - {_STAGE, _SWEEP_IN_HAND, *checkpoints_of(self.config).values()}
        ):
            raise ValueError(
                f"{self.path} holds {some_of(others)}, which no run wrote: give another --out, "
                "or --overwrite to put the results beside them"
            )
        return replaced

    def for_the_sweep(self) -> Path:
        """Return the folder of the sweep's checkpoint, from which an interrupted run resumes."""
        self.path.mkdir(parents=True, exist_ok=True)
        if self.overwrite:
            shutil.rmtree(self.path / _SWEEP_IN_HAND, ignore_errors=True)
        return self.path / checkpoints_of(self.config).get(None, _SWEEP_IN_HAND)

    def publish(self, writers: Writers) -> None:
        """Write all the files out of sight, and only then move them in, in place of an earlier run's."""
        stage = self.path / _STAGE
        shutil.rmtree(stage, ignore_errors=True)  # which a killed run may have left
        stage.mkdir(parents=True)
        try:
            for name, write in writers.items():
                write(stage / name)
            replaced = self.check() - {*_FIRST, *checkpoints_of(self.config).values()}
            for name in sorted(replaced, key=lambda name: name != _LAST):
                if not (self.path / name).is_dir():  # an earlier sweep's checkpoint, which its config asked to keep
                    (self.path / name).unlink(missing_ok=True)
            for name in dict.fromkeys([*_FIRST, *sorted(writers, key=lambda name: name == _LAST)]):
                (stage / name).replace(self.path / name)
        finally:
            shutil.rmtree(stage)
        shutil.rmtree(self.path / _SWEEP_IN_HAND, ignore_errors=True)

    def _earlier(self) -> tuple[Config | None, set[str]]:
        """Return (the config of the run whose results are here, if any; the names that it may have written)."""
        try:
            environment, config = (json.loads((self.path / name).read_bytes()) for name in _FIRST)
            copies = second_copies(environment["versions"]["jaxlogreg"], stems_of(config["fits"]).values())
            return config, {*_results_of(config), *checkpoints_of(config).values(), *copies}
        except (OSError, ValueError, LookupError, TypeError):  # they are absent, or are someone else's
            return None, set()


def stems_of(fits: Mapping[str, object]) -> dict[str, str]:
    """Return each fit's name -> that of its files, which is never a path."""
    return {name: f"{index}-{re.sub(r'[^A-Za-z0-9]+', '-', name)[:40]}" for index, name in enumerate(fits, 1)}


def model_files_of(fits: Mapping[str, object]) -> dict[str, str]:
    """Return each fit's name -> its model's file: that name itself, if it suits any system and is no other result's."""
    taken = Counter(["sweep", "sweep-best", *map(str.lower, fits)])

    def is_plain(name: str) -> bool:
        return bool(re.fullmatch(r"[A-Za-z][\w-]{0,60}", name, re.ASCII)) and taken[name.lower()] == 1

    return {name: f"{name if is_plain(name) else stem}.safetensors" for name, stem in stems_of(fits).items()}


def checkpoints_of(config: Config) -> dict[str | None, str]:
    """Return a fit's name, or None for the sweep -> its checkpoint's. These alone are written as the run goes."""
    tables: list[tuple[str | None, object, Config]] = [
        (name, index, fit) for index, (name, fit) in enumerate(config["fits"].items(), 1)
    ]
    tables += [(None, "sweep", config["sweep"])] * bool(config["sweep"])
    return {name: f"{index}-{Path(own['checkpoint']).name}" for name, index, own in tables if own.get("checkpoint")}


def _results_of(config: Config) -> set[str]:
    """Return the name of every result that a config can have."""
    stems = [*stems_of(config["fits"]).values(), *["sweep"] * bool(config["sweep"])]
    return {
        *_FIRST,
        _LAST,
        *(f"{stem}.{suffix}" for stem in stems for suffix in ("csv", "png")),
        *model_files_of(config["fits"]).values(),
        *["learning_curves.png", "loss_curves.png"] * bool(config["fits"]),
        *["sweep.safetensors", "sweep-best.safetensors"] * bool(config["sweep"]),
    }
