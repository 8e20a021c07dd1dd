"""Agreement among the processes of a `jax.distributed` job, each of which has read its own rows."""

import json
import math
import pickle
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np

T = TypeVar("T")

# A function from this process's value to the list of every process's value. JSON must be able to hold the values.
Gather: TypeAlias = Callable[[Any], list[Any]]


class _RefusedElsewhereError(ValueError):
    """Another process has refused its input, and has already told all the others."""


def alone(value: Any) -> list[Any]:
    """The `Gather` of a job that has only one process."""
    return [value]


def check_mesh(mesh: Any) -> None:
    """Raise ValueError unless `mesh` is None or one of JAX's meshes."""
    if not (mesh is None or isinstance(mesh, jax.sharding.Mesh)):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, as from jax.make_mesh, but is {mesh!r}")


@contextmanager
def among_processes(mesh: Any) -> Iterator[Gather]:
    """Yield a `Gather` for the processes of `mesh`.

    If bad input raises ValueError in one process, it is raised in all of them. Otherwise the rest would wait for ever.
    """
    check_mesh(mesh)
    if mesh is None or not mesh.is_multi_process:
        yield alone
        return
    try:
        yield _gather
        _gather(None)  # to receive any error that another process has raised since the last exchange
    except _RefusedElsewhereError:
        raise
    except ValueError as error:
        _exchange({"error": str(error)})
        raise


def from_the_first_process(gather: Gather, read: Callable[[], T]) -> T:
    """Call `read` in the first process only, and return its result in all of them. The others may have other disks."""
    if gather is alone:
        return read()
    from jax.experimental.multihost_utils import broadcast_one_to_all

    content = b"" if jax.process_index() else pickle.dumps(read())
    n_words = math.ceil(max(gather(len(content))) / 4)
    words = np.frombuffer(content.ljust(4 * n_words), np.uint32)
    return pickle.loads(broadcast_one_to_all(words).tobytes())  # safe, since a process of this job has just written it


def _gather(value: Any) -> list[Any]:
    """Return every process's value, or raise if one of them has sent an error instead."""
    messages = _exchange({"value": value})
    for process, message in enumerate(messages):
        if "error" in message:
            raise _RefusedElsewhereError(f"in process {process}: {message['error']}")
    return [message["value"] for message in messages]


def _exchange(message: dict[str, Any]) -> list[dict[str, Any]]:
    """Send a message as JSON to all the processes, and return the message of each."""
    from jax.experimental.multihost_utils import process_allgather

    text = json.dumps(message).encode()
    longest = int(process_allgather(np.int32(len(text))).max())
    size = max(1024, 1 << longest.bit_length())  # a power of two, since each new size compiles
    padded = np.frombuffer(text.ljust(size), np.uint8)
    return [json.loads(row.tobytes()) for row in process_allgather(padded)]


def check_agreement(keywords: dict[str, Any], gather: Gather) -> None:
    """Raise ValueError unless all the processes were given the same keywords.

    Processes that took different steps would wait for each other for ever. Numbers that are hidden inside an optimiser
    cannot be compared.
    """
    own = {name: zlib.crc32(_comparable_text(name, value).encode()) for name, value in keywords.items()}
    everyone = gather(own)
    differing = [name for name in own if any(other[name] != own[name] for other in everyone)]
    if differing:
        raise ValueError(f"the processes disagree about {', '.join(differing)}: each must pass the same keywords")


def _comparable_text(name: str, value: Any) -> str:
    """Return a text for the part of a keyword's value that must be the same in every process."""
    if name in ("sample_weight", "mesh"):
        return ""
    if name in ("offset", "validation", "trials", "clusters", "checkpoint"):  # each process has its own rows and disk
        return str(value is None)
    if hasattr(value, "params"):  # a model
        value = value.params
    elif is_dataclass(value):
        value = vars(value)
    text = repr([np.asarray(leaf).tolist() for leaf in jax.tree.leaves(value)])
    return re.sub(r" at 0x[0-9a-f]+", "", text)  # the addresses of functions differ between processes
