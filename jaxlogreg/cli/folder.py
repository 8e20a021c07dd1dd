"""The folder of `jaxlogreg run`. Results arrive in it together, and never replace a file that a run did not write."""

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from jaxlogreg.cli.config import Config
from jaxlogreg.cli.reading import note
from jaxlogreg.cli.writing import save_json, to_json
from jaxlogreg.inputs.numbers import some_of
from jaxlogreg.model.migrations import files_of_unlisted_run

Writers = dict[str, Callable[[Path], object]]  # a file's name -> what writes it
_HIDDEN = ".jaxlogreg-"  # which starts the name of each folder that a run makes for itself
_ENVIRONMENT, _CONFIG = _FIRST = ("environment.json", "config.json")  # which say what the other files are
_RESULTS = "results.json"  # which arrives last, and so says that they are all there


class _Earlier(NamedTuple):
    """The run whose results are in the folder."""

    config: Config | None = None
    files: frozenset[str] = frozenset()  # that it wrote, and that are still there
    listed: bool = True  # with their checksums, which show that nobody has changed them


@dataclass(frozen=True)
class Folder:
    path: Path
    config: Config
    overwrite: bool

    def check(self) -> None:
        """Refuse, before any work is done, a folder that this run's results may not go to."""
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise ValueError(f"cannot write to {self.path}: {nearest} is not a folder that may be written to")
        if not self.path.exists():
            return
        earlier = self._earlier()
        self._check_may_replace(earlier, _results_of(self.config))
        own = {*earlier.files, *checkpoints_of(self.config).values()}
        others = sorted(name for name in os.listdir(self.path) if name not in own and not name.startswith(_HIDDEN))
        if others and not self.overwrite:
            raise ValueError(
                f"{self.path} holds {some_of(others)}, which no run wrote: give another --out, "
                "or --overwrite to put the results beside them"
            )

    def for_a_sweep(self, stem: str) -> Path:
        """Return the folder of a sweep's checkpoint, from which an interrupted run resumes.

        If the config names none, it is a hidden folder that lasts until the results are in.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        if self.overwrite:
            shutil.rmtree(self.path / (_HIDDEN + stem), ignore_errors=True)
        return self.path / checkpoints_of(self.config).get(("sweeps", stem), _HIDDEN + stem)

    def publish(self, results: dict[str, Any], writers: Writers, environment: dict[str, Any]) -> None:
        """Write all the files in a hidden folder, and then move them in. If that fails, they stay where they are."""
        stage = self._new_folder("unpublished")
        try:
            save_json(self.config, stage / _CONFIG)
            save_json(results, stage / _RESULTS)
            for name in sorted(writers, key=lambda name: name.endswith(".png")):  # so a plot that fails costs no model
                writers[name](stage / name)
            files = [stage / name for name in (*writers, _RESULTS)]
            checkpoints = [self.path / name for name in checkpoints_of(self.config).values()]
            listed = {path.name: _checksum(path) for path in files + checkpoints if path.is_file()}
            save_json(environment | {"files": listed}, stage / _ENVIRONMENT)
            names = [*_FIRST, *writers, _RESULTS]
            self._check_may_replace(earlier := self._earlier(), names)
            self._remove(earlier)
            for name in names:
                (stage / name).replace(self.path / name)
        except BaseException:
            note(f"This run's results are kept in {stage}.")
            raise
        shutil.rmtree(stage)
        for stem in sweeps_of(self.config):
            shutil.rmtree(self.path / (_HIDDEN + stem), ignore_errors=True)

    def set_aside(self, writers: Writers) -> None:
        """Write what a failed run had finished in a hidden folder, and leave any earlier results as they are."""
        if writers:
            stage = self._new_folder("unpublished")
            for name, write in writers.items():
                write(stage / name)
            note(f"The fits that had finished are kept in {stage}.")

    def _check_may_replace(self, earlier: _Earlier, names: Collection[str]) -> None:
        """Refuse to put files of these `names` in the place of the earlier run's, if anything else would be lost."""
        for name in sorted(set(names) - earlier.files):
            if os.path.lexists(self.path / name):
                raise ValueError(
                    f"{self.path / name} is no run's result, or has been changed since, and would be overwritten: "
                    "move it, or give another --out"
                )
        replaced = {self.path.resolve() / name for name in earlier.files}
        for source in filter(None, map(self.config["data"].get, ("file", "validation"))):
            if Path(source).resolve() in replaced:
                raise ValueError(f"{source} is the input, and would be overwritten: give another --out")
        if not self.overwrite and earlier.config not in (None, json.loads(to_json(self.config))):
            raise ValueError(f"{self.path} holds the results of another config: give another --out, or --overwrite")

    def _remove(self, earlier: _Earlier) -> None:
        """Delete the earlier run's files. Any that it did not list may be the user's by now, so they are set aside."""
        names = earlier.files - set(checkpoints_of(self.config).values())
        paths = [self.path / name for name in sorted(names, key=lambda name: (name != _RESULTS, name in _FIRST))]
        if earlier.listed:
            for path in paths:
                path.unlink(missing_ok=True)
        else:
            aside = self._new_folder("replaced")
            for path in paths:
                path.replace(aside / path.name)
            note(f"The results of an earlier version were moved to {aside}.")

    def _earlier(self) -> _Earlier:
        present = {path.name for path in self.path.iterdir() if path.is_file()}
        try:
            environment, config = (json.loads((self.path / name).read_bytes()) for name in _FIRST)
            version, fits = environment["versions"]["jaxlogreg"], config["fits"]
            if listed := "files" in environment:
                checksums = environment["files"]
                files = {name for name in present & set(checksums) if _checksum(self.path / name) == checksums[name]}
            else:
                results = json.loads((self.path / _RESULTS).read_bytes()) if _RESULTS in present else {}
                files = files_of_unlisted_run(version, results, stems_of(fits).values(), model_files_of(fits).values())
                files.update(checkpoints_of(config).values())
        except (OSError, ValueError, LookupError, TypeError, AttributeError):  # they are absent, or are someone else's
            return _Earlier()
        return _Earlier(config, frozenset(present & {*_FIRST, *files}), listed)

    def _new_folder(self, purpose: str) -> Path:
        self.path.mkdir(parents=True, exist_ok=True)
        return self.path / Path(tempfile.mkdtemp(prefix=f"{_HIDDEN}{purpose}-", dir=self.path)).name


def stems_of(fits: Mapping[str, object]) -> dict[str, str]:
    """Return each fit's name -> that of its files, which is never a path."""
    return {name: f"{index}-{re.sub(r'[^A-Za-z0-9]+', '-', name)[:40]}" for index, name in enumerate(fits, 1)}


def sweeps_of(config: Config) -> dict[str, Config]:
    """Return the name of each sweep's files -> its table."""
    named = config.get("sweeps", {})
    stems = {f"sweep-{stem}": named[name] for name, stem in stems_of(named).items()}
    return stems | ({"sweep": config["sweep"]} if config["sweep"] else {})


def model_files_of(fits: Mapping[str, object]) -> dict[str, str]:
    """Return each fit's name -> its model's file: that name itself, if it suits any system and is no other result's."""
    taken = Counter(["sweep", "sweep-best", *map(str.lower, fits)])

    def is_plain(name: str) -> bool:
        return (
            bool(re.fullmatch(r"(?!(?i:sweep)-\d+-)[A-Za-z][\w-]{0,60}", name, re.ASCII)) and taken[name.lower()] == 1
        )

    return {name: f"{name if is_plain(name) else stem}.safetensors" for name, stem in stems_of(fits).items()}


def checkpoints_of(config: Config) -> dict[tuple[str, str], str]:
    """Return ("fits", a name) or ("sweeps", a stem) -> its checkpoint's name. These alone are written as a run goes."""
    tables = [(("fits", name), str(index), fit) for index, (name, fit) in enumerate(config["fits"].items(), 1)]
    tables += [(("sweeps", stem), stem, sweep) for stem, sweep in sweeps_of(config).items()]
    return {key: f"{prefix}-{Path(own['checkpoint']).name}" for key, prefix, own in tables if own.get("checkpoint")}


def _results_of(config: Config) -> set[str]:
    """Return the names of the results that a config is expected to have."""
    fits = config["fits"]
    names = {*_FIRST, _RESULTS, *model_files_of(fits).values()}
    names |= {stem + suffix for stem in stems_of(fits).values() for suffix in (".csv", ".png")}
    if any(own["history"] for own in (*fits.values(), *config["sweeps"].values())):
        names.add("loss_curves.png")
    if fits and config["data"].get("validation"):
        names.add("learning_curves.png")
    for stem, sweep in sweeps_of(config).items():
        names |= {stem + suffix for suffix in (".csv", ".png", ".safetensors")}
        if sweep["refit"]:
            names.add(f"{stem}-best.safetensors")
    return names


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
