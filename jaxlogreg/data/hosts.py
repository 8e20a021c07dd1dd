"""Agreement among the processes of a `jax.distributed` job, each of which has read its own rows."""

import json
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
Gather: TypeAlias = Callable[[Any], list[Any]]  # this process's value -> every process's; values are JSON's


class _RefusedElsewhereError(ValueError):
    pass


def alone(value: Any) -> list[Any]:
    return [value]


def check_mesh(mesh: Any) -> None:
    if not (mesh is None or isinstance(mesh, jax.sharding.Mesh)):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, as from jax.make_mesh, but is {mesh!r}")


@contextmanager
def among_processes(mesh: Any) -> Iterator[Gather]:
    """A `Gather` for `mesh`. Bad input in one process raises in all, where the rest would wait for ever."""
    check_mesh(mesh)
    if mesh is None or not mesh.is_multi_process:
        yield alone
        return
    try:
        yield _gather
        _gather(None)
    except _RefusedElsewhereError:
        raise
    except ValueError as error:
        _exchange({"error": str(error)})
        raise


def from_the_first_process(gather: Gather, read: Callable[[], T]) -> T:
    """Return what `read` returns in the first process, which alone calls it. The others may have other disks."""
    if gather is alone:
        return read()
    from jax.experimental.multihost_utils import broadcast_one_to_all

    content = b"" if jax.process_index() else pickle.dumps(read())
    padded = np.frombuffer(content.ljust(-(-max(gather(len(content))) // 4) * 4), np.uint32)
    return pickle.loads(broadcast_one_to_all(padded).tobytes())  # which a process of this job has just written


def _gather(value: Any) -> list[Any]:
    messages = _exchange({"value": value})
    for process, message in enumerate(messages):
        if "error" in message:
            raise _RefusedElsewhereError(f"in process {process}: {message['error']}")
    return [message["value"] for message in messages]


def _exchange(message: dict[str, Any]) -> list[dict[str, Any]]:
    from jax.experimental.multihost_utils import process_allgather

    text = json.dumps(message).encode()
    longest = int(process_allgather(np.int32(len(text))).max())
    size = max(1024, 1 << longest.bit_length())  # each size compiles
    return [json.loads(row.tobytes()) for row in process_allgather(np.frombuffer(text.ljust(size), np.uint8))]


def check_agreement(keywords: dict[str, Any], gather: Gather) -> None:
    """Processes that took different steps would wait for each other for ever. An optimiser's own numbers are unseen."""

    def described(name: str, value: Any) -> str:
        if name in ("sample_weight", "mesh"):
            return ""
        if name in ("offset", "validation", "trials", "clusters", "checkpoint"):  # each has its own rows, and disk
            return str(value is None)
        leaves = jax.tree.leaves(getattr(value, "params", vars(value) if is_dataclass(value) else value))
        return re.sub(r" at 0x[0-9a-f]+", "", repr([np.asarray(leaf).tolist() for leaf in leaves]))

    own = {name: zlib.crc32(described(name, value).encode()) for name, value in keywords.items()}
    everyone = gather(own)
    if differing := [name for name in own if any(other[name] != own[name] for other in everyone)]:
        raise ValueError(f"the processes disagree about {', '.join(differing)}: each must pass the same keywords")
