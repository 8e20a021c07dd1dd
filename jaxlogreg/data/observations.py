"""Rows that have been checked, and the ways to place them for computing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxlogreg.arrays import Array, in_dtype, xp
from jaxlogreg.data.block import Data
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.sharded import Sharded
from jaxlogreg.matrix.csr import Csr
from jaxlogreg.matrix.host import HostMatrix, as_matrix, concatenate, stored_width
from jaxlogreg.matrix.sending import is_narrowed, shared_size
from jaxlogreg.matrix.sparse import Sparse
from jaxlogreg.runtime.placement import Placement
from jaxlogreg.runtime.processes import Processes


@dataclass(frozen=True)
class ModelSpec:
    """The kind of model, and where it is computed."""

    placement: Placement
    n_classes: int
    intercept: bool = True

    @property
    def class_axis(self) -> tuple[int, ...]:
        """The shape of the class axis of the coefficients, which is empty for two classes."""
        return (self.n_classes,) if self.n_classes > 2 else ()


@dataclass(frozen=True)
class Observations:
    """Checked rows, as the user gave them. Each array is in NumPy, or still on the device on which it was given."""

    X: HostMatrix
    y: Array
    weight: Array | None = None
    offset: Array | None = None

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Any) -> "Observations":
        X, weight, offset = (None if part is None else part[rows] for part in (self.X, self.weight, self.offset))
        return Observations(X, self.y[rows], weight, offset)

    @classmethod
    def joined(cls, parts: Sequence["Observations"]) -> "Observations":
        """Return the rows of all the parts, copied into new memory. The result always has weights."""
        X = concatenate([part.X for part in parts])
        y = np.concatenate([part.y for part in parts])
        weight = np.concatenate([part.weights() for part in parts])
        offset = None if parts[0].offset is None else concatenate([part.offset for part in parts])
        return cls(X, y, weight, offset)

    @property
    def nbytes(self) -> int:
        """The size of X, roughly."""
        return len(self) * stored_width(self.X) * int(self.X.dtype.itemsize)

    def weights(self) -> np.ndarray:
        """Return the (N,) weights in NumPy. They are all 1 if none were given."""
        return np.ones(len(self)) if self.weight is None else np.asarray(self.weight)

    def count_weighted(self) -> int:
        """Return the number of rows whose weight is not zero."""
        return len(self) if self.weight is None else int(xp.count_nonzero(self.weight))

    def take(self, indices: np.ndarray, factor: np.ndarray) -> "Observations":
        """Return the rows at `indices`, with their weights multiplied by `factor`."""
        rows = self[indices]
        return replace(rows, weight=rows.weights() * factor)

    def window(self, start: int, size: int) -> "Observations":
        """Return `size` rows, beginning at `start`.

        Past the end, the first rows are repeated with no weight. Unlike rows of zeros, they do not skew a median.
        """
        if start + size <= len(self):
            rows = self[start : start + size]
            return replace(rows, weight=rows.weights())
        indices = np.arange(start, start + size)
        return self.take(indices % len(self), indices < len(self))

    def place(self, spec: ModelSpec, padded: bool = True) -> Rows:
        """Return the rows on the device of `spec`. With `padded`, rows of no weight may follow the real ones."""
        X = self.X
        placement = spec.placement
        if shards := row_shards(X):
            X = xp.concatenate([jax.device_put(shard.data, placement.device) for shard in shards])
        elif isinstance(X, jax.Array) and len(X.devices()) > 1:
            X = np.asarray(X)
        rows = replace(self, X=X)._rows(spec)
        if placement.on_host:
            return rows
        placement.check_room_for(self.X.nbytes if isinstance(self.X, np.ndarray) else 0)
        return rows.sent(placement, shared_size(rows.X, placement) if padded else len(self))

    def place_like_others(self, spec: ModelSpec) -> Rows:
        """Return the rows placed in shapes that other chunks of the same length share, so that one program serves all.

        For a sparse X, the sizes of the arrays are rounded up to powers of two.
        """
        rows = self._rows(spec)
        if spec.placement.on_host:
            return rows
        sizes = [1 << size.bit_length() for size in Sparse.sizes(rows.X)] if isinstance(rows.X, Csr) else None
        return rows.sent(spec.placement, len(self), sizes=sizes)

    def shard(self, spec: ModelSpec, mesh: Any, processes: Processes) -> Sharded:
        """Return this process's rows in equal shares on its devices in `mesh`. An X that is sharded so is not moved."""
        shards = row_shards(self.X)
        if shards and (mesh is None or mesh.size == len(shards)):
            devices = [shard.device for shard in shards]
            local_devices = devices
            size = len(self) // len(shards)
            without_x = replace(self, X=None)
            shares = [replace(without_x.window(i * size, size), X=shard.data) for i, shard in enumerate(shards)]
        else:
            devices = list(mesh.devices.flat)
            local_devices = [device for device in devices if device.process_index == jax.process_index()]
            size = max(processes.gather(math.ceil(len(self) / len(local_devices))))
            shares = [self.window(i * size, size) for i in range(len(local_devices))]

        parts = [share._rows(spec) for share in shares]
        origin = _shared_origin(parts, spec.placement, processes)
        sizes = _shared_sparse_sizes(parts, processes)
        placed = [
            part.sent(spec.placement.moved_to(device), size, origin, sizes=sizes, borrow=False)
            for part, device in zip(parts, local_devices, strict=True)
        ]
        return Sharded.of(placed, devices, sum(processes.gather(len(self))))

    def exactly_beside(self, rows: Rows) -> Rows:
        """Return `rows`, which were placed from these observations, with passes in the device's widest float.

        X is kept. The labels, weights and offsets are placed again, so that they have all their original digits.
        """
        return self.on_the_x_of(rows.widened(), rows.outputs)

    def on_the_x_of(self, rows: Rows, outputs: int) -> Rows:
        """Return these labels, weights and offsets with the X of `rows`, which is the same X, placed already."""
        placement = rows.placement
        with placement.arithmetic():
            own = replace(self, X=np.empty((len(self), 0)))._rows(ModelSpec(placement, 2))
            if not placement.on_host:
                own = own.sent(placement, rows.shape[0])
        return replace(rows, y=own.y, weight=own.weight, offset=own.offset, outputs=outputs, variant=None)

    def place_beside(self, data: Data, spec: ModelSpec, processes: Processes, padded: bool = False) -> Rows | Sharded:
        """Return these rows placed as `data` are: over the same mesh, or on one device."""
        return self.shard(spec, data.mesh, processes) if isinstance(data, Sharded) else self.place(spec, padded)

    def _rows(self, spec: ModelSpec) -> Rows:
        """Return the observations as `Rows` in the dtype of `spec`, without sending them to a device."""
        placement = spec.placement
        X = self.X
        others = (self.y, self.weight, self.offset)
        if placement.on_host:
            X, others = jax.tree.map(_to_numpy, (X, others))
        elif isinstance(X, jax.Array) and X.dtype.itemsize > placement.dtype.itemsize:
            X = np.asarray(X)  # JAX would narrow X without centring it first
        y, weight, offset = in_dtype(others, placement.dtype)
        outputs = max(spec.class_axis, default=1)
        return Rows(as_matrix(X, placement.precision), y, weight, offset, placement, spec.intercept, outputs)


def row_shards(X: HostMatrix) -> list[Any]:
    """Return one copy of each shard of X, in the order of the rows.

    The list is empty unless X is a JAX array that is split by rows, and only by rows, within a single process.
    """
    if not isinstance(X, jax.Array) or X.sharding.shard_shape(X.shape)[1] != X.shape[1] or jax.process_count() > 1:
        return []
    shards = [shard for shard in X.addressable_shards if shard.replica_id == 0]
    shards.sort(key=lambda shard: shard.index[0].start)
    return shards if len(shards) > 1 else []


def _shared_origin(parts: list[Rows], placement: Placement, processes: Processes) -> np.ndarray | None:
    """Return the row that every process subtracts before it narrows X, or None if X keeps its dtype."""
    if not is_narrowed(parts[0].X, placement):
        return None
    candidates = processes.gather(parts[0].X.typical_row().astype(float).tolist())
    return np.array(candidates[0])


def _shared_sparse_sizes(parts: list[Rows], processes: Processes) -> list[int] | None:
    """Return sizes of arrays that can hold any device's part of a sparse X, or None if X is not sparse."""
    local_sizes = [Sparse.sizes(part.X) for part in parts if isinstance(part.X, Csr)]
    if not local_sizes:
        return None
    largest_of_each_process = processes.gather(np.max(local_sizes, axis=0).tolist())
    return np.max(largest_of_each_process, axis=0).tolist()


def _to_numpy(leaf: Any) -> Any:
    return np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf
