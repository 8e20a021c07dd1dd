"""Agreement among the processes of a `jax.distributed` job that share a mesh.

A program on such a mesh waits for every process to start it, so a process that had failed would leave the rest waiting
for ever. Instead they all exchange a short message before each program, and at the end of a call. A process that has
failed sends its error as its next message, and the others then raise it too.
"""

import builtins
import functools
import json
import math
import pickle
import re
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxlogreg.runtime.scopes import under_mesh

T = TypeVar("T")

_USUAL_MESSAGE_BYTES = 256  # a longer message takes a second exchange
# The other processes raise these kinds too, so that the same handler catches them. For any other kind, RuntimeError.
_SHARED_ERRORS = (FileNotFoundError, PermissionError, OSError, ValueError, TypeError, KeyboardInterrupt)


class _Failure(NamedTuple):
    """An error of which every process has been told."""

    error: BaseException
    depth: int  # of the block of `failing_together` that it ends, where the outermost has 1


class Processes:
    """The processes that take part in one call. All of them must call the same methods, in the same order."""

    def __init__(self, devices: tuple[Any, ...] = ()) -> None:
        """`devices` has one device of each process. It is empty for a process that works alone."""
        self._devices = devices
        self._index = [device.process_index for device in devices].index(jax.process_index()) if devices else 0
        self._failure: _Failure | None = None
        self._depth = 0

    @staticmethod
    def of(devices: Iterable[Any]) -> "Processes":
        """Return the processes that own some devices, of which this process must be one."""
        one_of_each = {device.process_index: device for device in sorted(devices, key=lambda device: -device.id)}
        if jax.process_index() not in one_of_each:
            raise ValueError(
                f"mesh has no device of process {jax.process_index()}: call only from the mesh's own processes"
            )
        return _shared(tuple(one_of_each[index] for index in sorted(one_of_each))) if len(one_of_each) > 1 else ALONE

    @property
    def are_many(self) -> bool:
        return bool(self._devices)

    @property
    def is_first(self) -> bool:
        """Whether this process is the first of them, which reads and writes their files."""
        return self._index == 0

    def gather(self, value: Any, occasion: str = "gather") -> list[Any]:
        """Return every process's value, which JSON must be able to hold. Raise the error of any that has failed.

        The `occasion` says what the process is about to do. It is the same in all, unless they have diverged.
        """
        if not self.are_many:
            return [value]
        messages = [] if self._failure else self._exchange({"occasion": occasion, "value": value})
        if self._failure:
            raise self._failure.error
        return [message["value"] for message in messages]

    def check_same(self, named: Mapping[str, Any]) -> None:
        """Raise `ValueError`, with their names, for any values that differ between the processes."""
        first, *others = self.gather(named)
        if differing := [name for name in first if any(other.get(name) != first[name] for other in others)]:
            raise ValueError(f"the processes disagree about {', '.join(differing)}: each must pass the same keywords")

    def from_the_first(self, read: Callable[[], T]) -> T:
        """Call `read` in the first process only, and return its result in all. The others may have other disks."""
        if not self.are_many:
            return read()
        content = pickle.dumps(read()) if self.is_first else b""
        with holding_back_ctrl_c():
            content = self._combined(content, size=max(self.gather(len(content))))
        return pickle.loads(content)  # safe, since a process of this job has just written it

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Return a block that raises in every process if it raises in any. One block may be inside another."""
        if not self.are_many:
            yield
            return
        self._depth += 1
        try:
            yield
        except BaseException as error:
            if not self._failure:
                kind = next((kind for kind in _SHARED_ERRORS if isinstance(error, kind)), RuntimeError)
                text = str(error) if isinstance(error, kind) else repr(error)
                self._exchange({"error": kind.__name__, "text": text, "depth": self._depth})
            raise
        else:
            self.gather(None, "the end of the call")
        finally:
            if self._failure and self._failure.depth >= self._depth:
                self._failure = None
            self._depth -= 1

    def _exchange(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        """Send a message to all the processes, and return the message of each. Remember any failure that they show."""
        text = json.dumps(message).encode()
        with holding_back_ctrl_c():
            starts = self._from_each(len(text).to_bytes(8) + text, _USUAL_MESSAGE_BYTES)
            lengths, texts = [int.from_bytes(start[:8]) for start in starts], [start[8:] for start in starts]
            if max(lengths) > len(texts[0]):
                texts = self._from_each(text, 1 << max(lengths).bit_length())  # a power of two: each size compiles
            messages = [json.loads(text[:length]) for text, length in zip(texts, lengths, strict=True)]
            self._failure = self._failure_in(messages)
        return messages

    def _failure_in(self, messages: list[dict[str, Any]]) -> _Failure | None:
        """Return the failure that some messages show, if any. Of several, it is the one that ends the most."""
        if failed := [index for index, message in enumerate(messages) if "error" in message]:
            index = min(failed, key=lambda index: messages[index]["depth"])
            message, process = messages[index], self._devices[index].process_index
            error = getattr(builtins, message["error"])(f"in process {process}: {message['text']}")
            return _Failure(error, message["depth"])
        if len(occasions := {message["occasion"] for message in messages}) > 1:
            error = RuntimeError(
                f"the processes have diverged, and are at {' and '.join(sorted(occasions))}: "
                "check that any function of yours computes the same in all of them"
            )
            return _Failure(error, depth=1)
        return None

    def _from_each(self, content: bytes, size: int) -> list[bytes]:
        """Return the first `size` bytes of each process's content."""
        joined = self._combined(bytes(self._index * size) + content[:size], len(self._devices) * size)
        return [joined[start : start + size] for start in range(0, len(joined), size)]

    def _combined(self, content: bytes, size: int) -> bytes:
        """Return the sum of the processes' contents, of which at most one is not zero at each of `size` bytes.

        JAX's `multihost_utils` would involve the whole job, and not only these processes.
        """
        mesh = Mesh(np.array(self._devices), ("processes",))
        words = np.frombuffer(content.ljust(4 * math.ceil(size / 4), b"\0"), np.uint32)
        with under_mesh(None):
            own = jax.device_put(words[None], self._devices[self._index])
            shape, sharding = (mesh.size, len(words)), NamedSharding(mesh, PartitionSpec("processes"))
            total = _sum_on(mesh)(jax.make_array_from_single_device_arrays(shape, sharding, [own]))
        return np.asarray(total).tobytes()[:size]


ALONE = Processes()
_shared = functools.cache(Processes)  # so that a call and its programs know of the same failure


@functools.cache
def _sum_on(mesh: Mesh) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda rows: rows.sum(0, dtype=rows.dtype), out_shardings=NamedSharding(mesh, PartitionSpec()))


@contextmanager
def holding_back_ctrl_c() -> Iterator[None]:
    """Return a block that Ctrl-C interrupts only at its end. A process that has said that it is ready must go on."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):  # it raises nothing here
        yield
        return
    received = []
    signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])


def without_addresses(text: str) -> str:
    """Return the `repr` of some values without the addresses of any functions, which differ between processes."""
    return re.sub(r" at 0x[0-9a-f]+", "", text)


def processes_of(mesh: Any) -> Processes:
    """Return the processes of a user's `mesh`, which may be None. Raise `ValueError` if it is not a mesh."""
    if mesh is None:
        return ALONE
    if not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, as from jax.make_mesh, but is {mesh!r}")
    return Processes.of(mesh.devices.flat)


def processes_holding(arrays: Iterable[Any]) -> Processes:
    """Return the processes over which some arrays are spread."""
    if jax.process_count() > 1:
        for array in arrays:
            if isinstance(array, jax.Array) and not array.is_fully_addressable:
                return Processes.of(array.sharding.device_set)
    return ALONE
