"""Checked rows in host memory, and the ways to put them on devices."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxlogreg.data.hosts import Gather
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.sampling import Choice
from jaxlogreg.data.sharded import Sharded
from jaxlogreg.matrix.base import Matrix
from jaxlogreg.matrix.dense import SENT_WITH_EACH_CALL
from jaxlogreg.matrix.host import HostMatrix, concatenate, place, place_alike
from jaxlogreg.threads import quiet_blas


@dataclass(frozen=True)
class Form:
    """How rows are to be computed with."""

    dtype: np.dtype
    n_classes: int
    intercept: bool = True
    precision: Any = None

    @property
    def class_axis(self) -> tuple[int, ...]:
        return (self.n_classes,) if self.n_classes > 2 else ()

    @contextmanager
    def arithmetic(self) -> Iterator[None]:
        """The scope of a fit, in which JAX computes in `dtype`. Its global configuration is left alone."""
        with jax.enable_x64(self.dtype == np.float64), quiet_blas():
            yield


@dataclass(frozen=True)
class Table:
    X: HostMatrix
    y: np.ndarray
    weight: np.ndarray | None = None
    offset: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Any) -> "Table":
        X, weight, offset = (None if part is None else part[rows] for part in (self.X, self.weight, self.offset))
        return Table(X, self.y[rows], weight, offset)

    @classmethod
    def joined(cls, tables: Sequence["Table"]) -> "Table":
        """In new memory."""
        weight = np.concatenate([table.weights() for table in tables])
        offset = None if tables[0].offset is None else concatenate([table.offset for table in tables])
        return cls(
            concatenate([table.X for table in tables]), np.concatenate([table.y for table in tables]), weight, offset
        )

    def weights(self) -> np.ndarray:
        return np.ones(len(self)) if self.weight is None else self.weight

    def count_weighted(self) -> int:
        return len(self) if self.weight is None else int(np.count_nonzero(self.weight))

    def take(self, choice: Choice) -> "Table":
        rows = self[np.asarray(choice.indices)]
        return replace(rows, weight=rows.weights() * np.asarray(choice.factor))

    def window(self, start: int, size: int) -> "Table":
        """`size` rows from `start`. Past the end they are real rows again, of weight 0, and so skew no median."""
        if start + size <= len(self):
            rows = self[start : start + size]
            return replace(rows, weight=rows.weights())
        places = np.arange(start, start + size)
        return self.take(Choice(places % len(self), places < len(self)))

    def padded(self) -> "Table":
        """A few dense rows, made up to a power of two: then folds and subsets of like size compile only once."""
        if not isinstance(self.X, np.ndarray) or len(self) > 4096 or self.X.size > 1 << 18:
            return self
        return self.window(0, max(512 if self.X.shape[1] <= 64 else 1, 1 << (len(self) - 1).bit_length()))

    def place(self, form: Form, device: Any = None) -> Rows:
        _check_fits(self.X, device or jax.local_devices()[0])
        return self._beside(place(self.X, device, form.precision), form, device)

    def place_like_others(self, form: Form, bound: Callable[[int], int]) -> Rows:
        """See `place_alike`."""
        return self._beside(place_alike([self.X], [None], form.precision, bound)[0], form, None)

    def shard(self, form: Form, mesh: Any, gather: Gather) -> Sharded:
        """Equal shares of this process's rows on each of its devices in `mesh`, or wherever they are already."""
        if shards := row_shards(self.X):
            devices, size = [shard.device for shard in shards], len(self) // len(shards)
            bare = replace(self, X=None)
            parts = [replace(bare.window(i * size, size), X=shard.data) for i, shard in enumerate(shards)]
            local = devices
        else:
            devices = list(mesh.devices.flat)
            local = [device for device in devices if device.process_index == jax.process_index()]
            size = max(gather(-(-len(self) // len(local))))
            parts = [self.window(i * size, size) for i in range(len(local))]
        matrices = place_alike([part.X for part in parts], local, form.precision, lambda size: max(gather(size)))
        placed = [part._beside(X, form, device) for part, X, device in zip(parts, matrices, local, strict=True)]
        return Sharded.of(placed, devices, sum(gather(len(self))))

    def _beside(self, X: Matrix, form: Form, device: Any) -> Rows:
        y = self.y.astype(form.dtype) if self.y.dtype.kind == "f" else self.y
        weight, offset = (None if part is None else part.astype(form.dtype) for part in (self.weight, self.offset))
        if device or 8 * len(self) > SENT_WITH_EACH_CALL:
            y, weight, offset = jax.device_put((y, weight, offset), device)
        return Rows(X, y, weight, offset, None, form.dtype, form.intercept, max(form.class_axis, default=1))


def row_shards(X: HostMatrix) -> list[Any]:
    """One copy of each shard, in order, of an array whose rows alone are split among this process's devices."""
    if not isinstance(X, jax.Array) or X.sharding.shard_shape(X.shape)[1] != X.shape[1] or jax.process_count() > 1:
        return []
    shards = sorted(
        (shard for shard in X.addressable_shards if shard.replica_id == 0), key=lambda shard: shard.index[0].start
    )
    return shards if len(shards) > 1 else []


def device_memory(device: Any) -> int | None:
    """In bytes, where the device says."""
    return (device.memory_stats() or {}).get("bytes_limit")


def _check_fits(X: HostMatrix, device: Any) -> None:
    limit = device_memory(device)
    if isinstance(X, np.ndarray) and limit and X.nbytes > 0.9 * limit:
        raise ValueError(
            f"X takes {X.nbytes / 1e9:.1f} GB and {device} holds {limit / 1e9:.1f}: use fit_stream(X, y), or mesh="
        )
