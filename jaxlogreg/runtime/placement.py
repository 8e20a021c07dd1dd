"""Where a call's work runs, in what dtype, and in blocks of what size."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.runtime import costs, hardware
from jaxlogreg.runtime.costs import Work
from jaxlogreg.runtime.hardware import HOST, Hardware
from jaxlogreg.runtime.scopes import Scope, default_matmul_precision
from jaxlogreg.runtime.threads import cpu_cores, quiet_blas

_forked_from_jax = False  # whether this process was forked from one that had started JAX's back end
_scope = threading.local()  # `_scope.placement` is the placement whose `arithmetic` this thread has entered


@functools.cache
def _keep_freed_memory() -> None:
    """Make glibc keep freed memory, which it does once it has seen a large block freed (see `man mallopt`).

    Otherwise the same pages would be faulted in again for each temporary array, which takes a third of a first fit.
    The block that is allocated here is never touched.
    """
    np.empty(31 << 20, np.uint8)


def _note_a_fork() -> None:
    """Record, in a forked child, whether the parent had started JAX's back end."""
    from jax._src import xla_bridge  # JAX has no public way to ask whether a back end has started

    global _forked_from_jax
    _forked_from_jax = bool(xla_bridge._backends)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_a_fork)


class Blocking(NamedTuple):
    """How a pass is cut into blocks of rows and groups of members."""

    in_numpy: bool  # whether the blocks are computed by NumPy, and not by XLA
    rows: int  # the rows in a block
    members: int  # the members in a group
    threads: int


@dataclass(frozen=True)
class Placement:
    """The device and the dtype of a call. They are decided once, and travel with the rows."""

    dtype: np.dtype  # the dtype of the arithmetic, whatever X is stored in
    precision: Any = None  # the precision of the products with X
    device: Any = None  # None means that only NumPy is used
    hardware: Hardware = HOST
    on_host: bool = True  # X stays a NumPy array, and a pass that would not repay compiling runs in NumPy
    traced: bool = False  # whether the call is one of the pure functions, which JAX may be tracing

    @classmethod
    def choose(cls, X: Any, work: Work, precision: Any = None, device: Any = None, xla: bool = False) -> "Placement":
        """Return the placement for passes of the size `work` over X.

        The device is `device`, or else the one that holds X, or else JAX's default. If nothing names a device, small
        work runs in NumPy unless `xla` is true. JAX's back end, which can take seconds to start, is then not started.
        """
        _keep_freed_memory()
        if _forked_from_jax:  # XLA's threads did not survive the fork, so XLA would hang
            if device or xla or isinstance(X, jax.Array) or _named_default_device():
                raise RuntimeError("JAX cannot run in a forked process: start workers with the method 'spawn'")
            return cls(_arithmetic_dtype(X.dtype, has_float64=True), precision)
        device = device or (_device_of(X) if isinstance(X, jax.Array) else _default_device())
        free_to_choose = device is None
        if free_to_choose and not xla and _is_small(work):
            return cls(_arithmetic_dtype(X.dtype, has_float64=True), precision)
        device = device or jax.local_devices()[0]
        abilities = hardware.describe(device)
        dtype = _arithmetic_dtype(X.dtype, abilities.float64)
        return cls(dtype, precision, device, abilities, on_host=free_to_choose and abilities.platform == "cpu")

    @classmethod
    def of_pure_call(cls, X: Any, precision: Any = None) -> "Placement":
        """Return the placement of a pure function. JAX has placed X already, and its x64 setting decides the dtype."""
        traced = isinstance(X, jax.core.Tracer)
        device = (_default_device() or jax.local_devices()[0]) if traced else _device_of(X)
        return cls(arithmetic_dtype(X.dtype), precision, device, hardware.describe(device), on_host=False, traced=True)

    def moved_to(self, device: Any) -> "Placement":
        """Return the placement for rows that have been sent to `device`."""
        return replace(self, device=device, on_host=False)

    def widest(self) -> "Placement":
        """Return the placement with the widest float that its device has."""
        return replace(self, dtype=np.dtype(np.float64 if self.hardware.float64 else np.float32))

    @property
    def can_widen(self) -> bool:
        """Whether a fit could go on in a wider dtype. A pure function cannot, since JAX's setting decides its dtype."""
        return not self.traced and self.dtype != self.widest().dtype

    @property
    def accelerated(self) -> bool:
        return self.hardware.platform != "cpu"

    def free_memory(self) -> int | None:
        """Return the bytes that are free on an accelerator at this moment, or None if it does not say."""
        if not (self.accelerated and self.hardware.memory):
            return None
        return max(self.hardware.memory - hardware.bytes_in_use(self.device), 0)

    def budget(self) -> int:
        """Return the bytes that a call may hold, beside X and whatever else is on the device already."""
        free = self.free_memory()
        return costs.HOST_BUDGET_BYTES if free is None else int(costs.SHARE_OF_FREE_MEMORY * free)

    @property
    def device_kind(self) -> str:
        return "cpu" if self.device is None else str(self.device.device_kind)

    def arithmetic(self) -> AbstractContextManager[None]:
        """Return a context in which JAX uses this dtype and device, and NumPy does not warn of NaN or overflow.

        JAX's global configuration is left alone. Entering the context again from inside it costs nothing.
        """
        already_entered = getattr(_scope, "placement", None) is self
        return nullcontext() if already_entered else self._entered()

    @contextmanager
    def _entered(self) -> Iterator[None]:
        device = _named_default_device() if self.on_host else self.device
        float64 = self.dtype == np.float64
        scope = Scope(
            float64,
            device,
            mesh=None,
            rank_promotion="allow",
            matmul_precision=default_matmul_precision(),
            float_errors={"all": "ignore"},
        )
        outer = getattr(_scope, "placement", None)
        _scope.placement = self
        try:
            with scope.applied(), quiet_blas():
                yield
        finally:
            _scope.placement = outer

    def has_room_for(self, n_bytes: int) -> bool:
        """Return whether an X of this size could be sent to the device now."""
        free = self.free_memory()
        return free is None or n_bytes <= 0.9 * free

    def check_room_for(self, n_bytes: int) -> None:
        """Raise ValueError if the device has no room for an X of this size."""
        if not self.has_room_for(n_bytes):
            raise ValueError(
                f"X takes {n_bytes / 1e9:.1f} GB and {self.device} has {(self.free_memory() or 0) / 1e9:.1f} GB free: "
                "use fit_stream(X, y), or mesh="
            )

    def blocking(self, work: Work, together: bool = False) -> Blocking:
        """Return how to cut up a pass. With `together`, as inside a compiled step, XLA takes all members at once."""
        if self.accelerated:
            return self._accelerator_blocking(work, together)
        return self._cpu_blocking(work, together)

    def _cpu_blocking(self, work: Work, together: bool) -> Blocking:
        """Choose between NumPy and XLA, and return blocks that suit the cache and are worth their fixed cost."""
        threads = min(cpu_cores(), 1 + int(work.seconds() / costs.SECONDS_WORTH_A_THREAD))
        worth_compiling = costs.SECONDS_WORTH_COMPILING * (costs.PASSES_IN_A_FIT if work.once else 1)
        in_numpy = self.on_host and (self.device is None or work.seconds_lost_in_numpy() < worth_compiling)
        row_bytes = self.dtype.itemsize * max(work.width, 1)
        if in_numpy:
            members = _numpy_group_size(work)
            rows = _numpy_block_rows(row_bytes, members * work.outputs)
        else:
            members = work.members if together else _xla_group_size(work, costs.MOST_CPU_GROUP_CELLS)
            rows = _xla_block_rows(row_bytes, members * work.outputs, work.width)
        if work.gram:
            rows = max(rows, min(2 * work.gram, costs.MOST_GRAM_BLOCK_ROWS), costs.LEAST_GRAM_BLOCK_ROWS)
        rows = min(rows, costs.MOST_CPU_BLOCK_CELLS // (members * (work.outputs + work.gram)))
        return Blocking(in_numpy, max(costs.LEAST_BLOCK_ROWS, rows), members, threads)

    def _accelerator_blocking(self, work: Work, together: bool) -> Blocking:
        """Return blocks that fill an accelerator, counting X and the temporary arrays of each member."""
        memory = self.hardware.memory or 4 * costs.HOST_BUDGET_BYTES  # not the free part: each size would compile
        group_bytes = min(memory // costs.ACCELERATOR_GROUPS_IN_THE_MEMORY, costs.MOST_ACCELERATOR_GROUP_BYTES)
        members = work.members if together else _xla_group_size(work, group_bytes // self.dtype.itemsize)

        products = 0 if work.layout == "dense" else work.width * work.outputs  # one for each stored entry of a row
        cells_of_a_member = 4 * work.outputs + 2 * work.gram + products
        block_cells = costs.ACCELERATOR_BLOCK_BYTES // self.dtype.itemsize
        rows = block_cells // (work.width + members * cells_of_a_member)
        if self.traced:  # there may be a `vmap` around the call, which cannot be seen from here
            rows_under_vmap = block_cells // (work.width + costs.ASSUMED_VMAP_MEMBERS * cells_of_a_member)
            rows = min(rows, max(costs.LEAST_TRACED_BLOCK_ROWS, rows_under_vmap))
        return Blocking(in_numpy=False, rows=max(costs.LEAST_BLOCK_ROWS, rows), members=members, threads=1)


def arithmetic_dtype(stored: Any) -> np.dtype:
    """Return float32 for an X of float32 or a 16-bit float, and otherwise the widest float that JAX now allows."""
    return _arithmetic_dtype(stored, jax.dtypes.canonicalize_dtype(np.float64) == np.float64)


def rounded_up(n_rows: int) -> int:
    """Round a number of rows up to one of a few sizes, so that data of similar size share compiled programs.

    Up to 4,096 rows the result is a power of two, and at least 512. From 8,192 rows on, it adds at most a sixteenth.
    """
    step = 1 << max(9, (n_rows - 1).bit_length() - (0 if n_rows <= 4096 else 5))
    return -(-n_rows // step) * step


def _arithmetic_dtype(stored: Any, has_float64: bool) -> np.dtype:
    narrow = np.dtype(stored).itemsize <= 4 and jnp.issubdtype(stored, jnp.floating)
    return np.dtype(np.float64 if has_float64 and not narrow else np.float32)


def _is_small(work: Work) -> bool:
    """Return whether a pass is too quick to repay compiling. The limit doubles if XLA would save little time."""
    limit = costs.SECONDS_WORTH_COMPILING
    if work.seconds_lost_in_numpy() < costs.SECONDS_WORTH_COMPILING:
        limit *= 2
    return work.seconds() < limit


def _numpy_group_size(work: Work) -> int:
    """Return how many members NumPy takes at once, within the limits on their logits and their Gram matrices."""
    by_logits = costs.MOST_NUMPY_GROUP_LOGITS // work.outputs
    by_grams = costs.MOST_CPU_GROUP_CELLS // (work.gram**2 + 1)
    return min(work.members, max(1, by_logits), max(1, by_grams))


def _xla_group_size(work: Work, most_cells: int) -> int:
    """Return the largest compiled group size that needs little padding, and that fits in `most_cells`.

    Each member needs room for its Gram matrix and for the shortest block.
    """
    by_padding = min(
        costs.MOST_PADDING_FACTOR * work.members,
        costs.PADDING_FACTOR * work.members + costs.FREE_PADDING_LOGITS / work.outputs,
    )
    by_logits = costs.MOST_XLA_GROUP_LOGITS / work.outputs
    by_grams = most_cells / (work.gram**2 + costs.LEAST_GRAM_BLOCK_ROWS * work.gram + 1)
    most = min(by_padding, by_logits, by_grams)
    for size in costs.MEMBERS_IN_A_PROGRAM:
        if size <= most:
            return size
    # The smallest group may exceed the limits a little, if the alternative is a pass for each of several members.
    return costs.MEMBERS_IN_A_PROGRAM[-1] if most > 2 and work.members > 1 else 1


def _numpy_block_rows(row_bytes: int, logits: int) -> int:
    """Return the rows in one of NumPy's blocks, given the bytes and the logits of a row."""
    rows = min(costs.NUMPY_BLOCK_BYTES // row_bytes, costs.NUMPY_BLOCK_LOGITS // logits)
    return max(costs.LEAST_NUMPY_BLOCK_ROWS, rows)


def _xla_block_rows(row_bytes: int, logits: int, width: int) -> int:
    """Return the rows in one of XLA's blocks on a CPU, given the bytes, the logits and the width of a row."""
    if logits >= costs.MANY_LOGITS and width <= costs.FEW_COLUMNS_BESIDE_MANY_LOGITS:
        return costs.MANY_LOGITS_BLOCK_ROWS
    if logits > 1:
        return costs.MATRIX_BLOCK_ROWS
    rows = min(max(costs.CPU_BLOCK_BYTES // row_bytes, costs.LEAST_BLOCK_ROWS), costs.MOST_VECTOR_BLOCK_ROWS)
    return rows - rows % costs.LEAST_BLOCK_ROWS


def _named_default_device() -> Any:
    """Return the argument of any enclosing `jax.default_device`: a device, the name of a platform, or None."""
    return jax.config.jax_default_device  # type: ignore[attr-defined]


def _default_device() -> Any:
    """Return the device that `jax.default_device` names, or None."""
    named = _named_default_device()
    return jax.local_devices(backend=named)[0] if isinstance(named, str) else named


def _device_of(X: Any) -> Any:
    """Return the first of this process's devices that holds a part of X."""
    return min(X.sharding.addressable_devices, key=lambda device: device.id)
