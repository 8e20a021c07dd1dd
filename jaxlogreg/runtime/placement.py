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
from jaxlogreg.runtime.scopes import Scope
from jaxlogreg.runtime.threads import cpu_cores, quiet_blas

_forked_from_jax = False  # this process is a fork of one in which anyone had started JAX's back end
_scope = threading.local()  # its `placement` is the one whose `arithmetic` a thread is in


@functools.cache
def _keep_freed_memory() -> None:
    """Make glibc keep freed memory, which it does once it has seen a large block freed (see `man mallopt`).

    Faulting the same pages in for each temporary array would be a third of a first fit. This block is never touched.
    """
    np.empty(31 << 20, np.uint8)


def _note_a_fork() -> None:
    from jax._src import xla_bridge  # JAX has no public way to ask whether a back end has started

    global _forked_from_jax
    _forked_from_jax = bool(xla_bridge._backends)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_a_fork)


class Blocking(NamedTuple):
    """How a pass is cut up."""

    in_numpy: bool
    rows: int  # in a block
    members: int  # at once
    threads: int


@dataclass(frozen=True)
class Placement:
    """Decided once for a call, and handed down with the rows."""

    dtype: np.dtype  # of the arithmetic, whatever X is stored in
    precision: Any = None  # of the products with X
    device: Any = None  # None is NumPy alone
    hardware: Hardware = HOST
    on_host: bool = True  # X stays a NumPy array, and a pass that would not repay compiling runs in NumPy
    traced: bool = False

    @classmethod
    def choose(cls, X: Any, work: Work, precision: Any = None, device: Any = None, xla: bool = False) -> "Placement":
        """On `device`, or where X is, or on JAX's default device; or in NumPy, if the work is small and `xla` is false.

        Small work does not even start JAX's back end, which on an accelerator takes seconds.
        """
        _keep_freed_memory()
        if _forked_from_jax:  # XLA's threads did not survive the fork, and it would hang
            if device or xla or isinstance(X, jax.Array) or jax.config.jax_default_device:  # type: ignore[attr-defined]
                raise RuntimeError("JAX cannot run in a forked process: start workers with the method 'spawn'")
            return cls(_arithmetic_dtype(X.dtype, True), precision)
        device = device or (_device_of(X) if isinstance(X, jax.Array) else _default_device())
        free = device is None
        small = costs.SECONDS_WORTH_COMPILING * (
            2 if work.seconds_lost_in_numpy() < costs.SECONDS_WORTH_COMPILING else 1
        )  # seconds for a pass
        if free and not xla and work.seconds() < small:
            return cls(_arithmetic_dtype(X.dtype, True), precision)
        device = device or jax.local_devices()[0]
        found = hardware.describe(device)
        dtype = _arithmetic_dtype(X.dtype, found.float64)
        return cls(dtype, precision, device, found, on_host=free and found.platform == "cpu")

    @classmethod
    def of_pure_call(cls, X: Any, precision: Any = None) -> "Placement":
        """JAX has placed X already, and its own setting decides the dtype."""
        traced = isinstance(X, jax.core.Tracer)
        device = (_default_device() or jax.local_devices()[0]) if traced else _device_of(X)
        return cls(arithmetic_dtype(X.dtype), precision, device, hardware.describe(device), on_host=False, traced=True)

    def moved_to(self, device: Any) -> "Placement":
        return replace(self, device=device, on_host=False)

    def widest(self) -> "Placement":
        return replace(self, dtype=np.dtype(np.float64 if self.hardware.float64 else np.float32))

    @property
    def can_widen(self) -> bool:
        """Whether a fit could go on in a wider dtype. That of a pure call is for JAX's own setting to decide."""
        return not self.traced and self.dtype != self.widest().dtype

    @property
    def accelerated(self) -> bool:
        return self.hardware.platform != "cpu"

    @property
    def budget(self) -> int:
        """The bytes that a call may hold beside X."""
        return self.hardware.memory // 4 if self.accelerated and self.hardware.memory else costs.HOST_BUDGET_BYTES

    @property
    def device_kind(self) -> str:
        return "cpu" if self.device is None else str(self.device.device_kind)

    def arithmetic(self) -> AbstractContextManager[None]:
        """Return the scope of a call, which leaves JAX's configuration alone. In it a NaN is no warning."""
        return nullcontext() if getattr(_scope, "placement", None) is self else self._entered()

    @contextmanager
    def _entered(self) -> Iterator[None]:
        outer, _scope.placement = getattr(_scope, "placement", None), self
        device = Scope.current().default_device if self.on_host else self.device
        scope = Scope(
            self.dtype == np.float64, device, mesh=None, rank_promotion="allow", float_errors={"all": "ignore"}
        )
        try:
            with scope.applied(), quiet_blas():
                yield
        finally:
            _scope.placement = outer

    def holds(self, n_bytes: int) -> bool:
        """Return whether the device has room for an X of this size."""
        return not (self.accelerated and self.hardware.memory and n_bytes > 0.9 * self.hardware.memory)

    def check_holds(self, n_bytes: int) -> None:
        if not self.holds(n_bytes):
            raise ValueError(
                f"X takes {n_bytes / 1e9:.1f} GB and {self.device} holds {(self.hardware.memory or 0) / 1e9:.1f}: "
                "use fit_stream(X, y), or mesh="
            )

    def blocking(self, work: Work, together: bool = False) -> Blocking:
        """Return how to cut up a pass. With `together`, as inside a compiled step, all the members go at once."""
        if self.accelerated:
            cells = min(self.budget // 8, 8 * costs.ACCELERATOR_BLOCK_BYTES) // self.dtype.itemsize
            members = work.members if together else _group_size(work, cells)
            return Blocking(False, self._accelerator_rows(work._replace(members=members)), members, 1)
        threads = min(cpu_cores(), 1 + int(work.seconds() / costs.SECONDS_WORTH_A_THREAD))
        worth_compiling = costs.SECONDS_WORTH_COMPILING * (costs.PASSES_IN_A_FIT if work.once else 1)
        in_numpy = self.on_host and (self.device is None or work.seconds_lost_in_numpy() < worth_compiling)
        row_bytes = self.dtype.itemsize * max(work.width, 1)
        if in_numpy:
            members = min(work.members, max(1, 128 // work.outputs), max(1, (1 << 22) // (work.gram**2 + 1)))
            rows = max(
                256, min(costs.NUMPY_BLOCK_BYTES // row_bytes, costs.NUMPY_BLOCK_LOGITS // (members * work.outputs))
            )
        else:
            members = work.members if together else _group_size(work, 1 << 22)
            outputs = members * work.outputs
            rows = min(max(costs.CPU_BLOCK_BYTES // row_bytes, 16), 2048) // 16 * 16
            if outputs > 1:  # a matrix product, which wants more rows than fit in cache
                rows = 1024 if outputs < 256 or work.width > 32 else 256
        rows = max(rows, min(2 * work.gram, 4096), 1024) if work.gram else rows  # enough to be worth adding in
        most = (1 << 23) // (members * (work.outputs + work.gram))
        return Blocking(in_numpy, max(16, min(rows, most)), members, threads)

    def _accelerator_rows(self, work: Work) -> int:
        products = 0 if work.layout == "dense" else work.width * work.outputs  # one for each entry
        own, cells = 4 * work.outputs + 2 * work.gram + products, costs.ACCELERATOR_BLOCK_BYTES // self.dtype.itemsize
        rows = cells // (work.width + work.members * own)
        if self.traced:  # a `vmap` around the call, which cannot be seen from here, would multiply what a member holds
            rows = min(rows, max(8192, cells // (work.width + 16 * own)))
        return max(16, rows)


def arithmetic_dtype(stored: Any) -> np.dtype:
    """float32 for float32 and 16-bit floats; otherwise the widest float that JAX allows at present."""
    return _arithmetic_dtype(stored, jax.dtypes.canonicalize_dtype(np.float64) == np.float64)


def rounded_up(n_rows: int) -> int:
    """One of a few sizes, so that data of like size share programs: at most a sixteenth more, where that matters."""
    step = 1 << max(9, (n_rows - 1).bit_length() - (0 if n_rows <= 4096 else 5))
    return -(-n_rows // step) * step


def _arithmetic_dtype(stored: Any, has_float64: bool) -> np.dtype:
    narrow = np.dtype(stored).itemsize <= 4 and jnp.issubdtype(stored, jnp.floating)
    return np.dtype(np.float64 if has_float64 and not narrow else np.float32)


def _group_size(work: Work, cells: int) -> int:
    """The largest that wastes little, and whose sums and shortest block fit in `cells`."""
    filled_out = min(3 * work.members, 1.25 * work.members + 32 / work.outputs)  # a small group is bound by memory
    most = min(filled_out, 1024 / work.outputs, cells / (work.gram**2 + 1024 * work.gram + 1))
    return next(
        (size for size in costs.MEMBERS_IN_A_PROGRAM if size <= most), 4 if min(most, work.members + 1) > 2 else 1
    )


def _default_device() -> Any:
    """The one named by `jax.default_device`, if any."""
    named = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=named)[0] if isinstance(named, str) else named


def _device_of(X: Any) -> Any:
    return min(X.sharding.addressable_devices, key=lambda device: device.id)
