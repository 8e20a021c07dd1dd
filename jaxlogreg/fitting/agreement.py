"""What the processes of one fit must agree on: its keywords, its optimiser, and when a callback stops it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxlogreg.checkpoints.digests import digest, digest_of_arrays, wiring_of
from jaxlogreg.inputs.request import Request
from jaxlogreg.runtime.processes import Processes, processes_of, without_addresses
from jaxlogreg.scores.curves import Entry, asks_to_stop
from jaxlogreg.training.rules.lifted import Lifted
from jaxlogreg.training.training_set import Run, TrainingSet

_FREE_TO_DIFFER = ("sample_weight", "mesh", "callback")
_GIVEN_BY_ALL_OR_NONE = ("offset", "validation", "trials", "clusters", "checkpoint")  # each has its own rows and disk


@contextmanager
def agreed_request(caller: str, keywords: Mapping[str, Any]) -> Iterator[Request]:
    """Yield the request of a call. Whatever ends the block in one process of its mesh ends it in all of them."""
    processes = processes_of(keywords.get("mesh"))
    with processes.failing_together():
        request = Request.of(caller, keywords)
        check_same_arguments(processes, vars(request))
        if processes.are_many and any(processes.gather(request.callback is not None)):
            request = replace(request, callback=_stopping_all(processes, request.callback))
        yield request


def check_same_arguments(processes: Processes, arguments: Mapping[str, Any]) -> None:
    """Raise `ValueError`, with their names, for any arguments that differ between the processes and must not."""
    if processes.are_many:
        processes.check_same({name: digest(_comparable_text(name, value)) for name, value in arguments.items()})


def check_same_steps(processes: Processes, training: TrainingSet, runs: Sequence[Run]) -> None:
    """Raise `ValueError` unless the runs have the same optimisers and losses in all the processes.

    An optimiser hides its rate and its other numbers in closures, so they can be compared only once it has been traced.
    """

    def of_part(part: Any) -> str | None:
        if isinstance(part, Lifted):
            return training.traces.once(part, "wiring", lambda: wiring_of([part]))
        return digest_of_arrays(part)

    def of_trees(trees: list[Any]) -> str:
        return digest(list(map(of_part, jax.tree.leaves(trees, is_leaf=lambda part: isinstance(part, Lifted)))))

    if processes.are_many:
        rules, losses = [run.config.rule for run in runs], [run.config.loss for run in runs]
        processes.check_same({"solver": of_trees(rules), "loss": of_trees(losses)})


def _stopping_all(processes: Processes, callback: Callable[[Entry], Any] | None) -> Callable[[Entry], bool]:
    """Return a callback that stops a fit in every process if any process's own does. Some may have none."""

    def shared(entry: Entry) -> bool:
        return any(processes.gather(callback is not None and asks_to_stop(callback(entry)), "the callback"))

    return shared


def _comparable_text(name: str, value: Any) -> str:
    """Return a text for the part of a keyword's value that must be the same in every process."""
    if name in _FREE_TO_DIFFER:
        return ""
    if name in _GIVEN_BY_ALL_OR_NONE:
        return str(value is None)
    if hasattr(value, "params"):  # a model
        value = value.params
    elif is_dataclass(value):
        value = vars(value)
    leaves, structure = jax.tree.flatten(value)  # the structure has a dict's keys, and says where None is
    return without_addresses(repr((structure, [np.asarray(leaf).tolist() for leaf in leaves])))
