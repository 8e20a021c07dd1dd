"""The file of a study. It holds each pair's sweep as a sweep's own file does, under a prefix."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np

from jaxlogreg.model.file import VERSIONS
from jaxlogreg.model.migrations import upgrade
from jaxlogreg.sweeps.file import read_sweep, sweep_as_record
from jaxlogreg.sweeps.result import SweepResult


def sweeps_as_record(found: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the arrays and the fields of a `Sweeps`' file."""
    arrays, pairs = dict[str, Any](), []
    for index, outcome in enumerate(outcome for row in found._outcomes for outcome in row):
        own_arrays, own_fields = ({}, outcome) if isinstance(outcome, str) else sweep_as_record(outcome)
        arrays |= {f"{index}/{name}": array for name, array in own_arrays.items()}
        pairs.append(own_fields)
    return arrays, {
        "features": list(map(_stored_name, found.features)),
        "targets": list(map(_stored_name, found.targets)),
        "have names": found._have_names,
        "drops missing": found._drops_missing,
        "version of the sweeps": VERSIONS["sweep"],
        "pairs": pairs,
    }


def read_sweeps(arrays: dict[str, np.ndarray], fields: dict[str, Any], trusted: bool) -> dict[str, Any]:
    """Return the keyword arguments of a `Sweeps`, from the arrays and the fields of its file."""
    by_pair: dict[int, dict[str, np.ndarray]] = defaultdict(dict)
    for name, array in arrays.items():
        index, _, own_name = name.partition("/")
        by_pair[int(index)][own_name] = array

    def outcome(index: int) -> SweepResult | str:
        if isinstance(own_fields := fields["pairs"][index], str):
            return own_fields
        upgrade("sweep", fields["version of the sweeps"], by_pair[index], own_fields)
        return SweepResult(**read_sweep(by_pair[index], own_fields, trusted))

    features, targets = (list(map(_read_name, fields[kind])) for kind in ("features", "targets"))
    return {
        "features": features,
        "targets": targets,
        "_outcomes": [
            [outcome(row * len(targets) + column) for column in range(len(targets))] for row in range(len(features))
        ],
        "_have_names": tuple(fields["have names"]),
        "_drops_missing": fields["drops missing"],
    }


def _stored_name(name: Hashable) -> Any:
    """Return a name for JSON. Anything but text, a number or a tuple of those is stored as its text."""
    if isinstance(name, tuple):
        return list(map(_stored_name, name))
    name = name.item() if isinstance(name, np.generic) else name
    return name if isinstance(name, str | int | float | None) else str(name)


def _read_name(stored: Any) -> Hashable:
    return tuple(map(_read_name, stored)) if isinstance(stored, list) else stored
