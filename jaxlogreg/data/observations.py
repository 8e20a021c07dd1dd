"""Checked rows, and the ways to place them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxlogreg.arrays import Array, in_dtype, xp
from jaxlogreg.data.block import Data
from jaxlogreg.data.hosts import Gather
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.sharded import Sharded
from jaxlogreg.matrix.csr import Csr
from jaxlogreg.matrix.host import HostMatrix, as_matrix, concatenate, stored_width
from jaxlogreg.matrix.sending import is_narrowed, shared_size
from jaxlogreg.matrix.sparse import Sparse
from jaxlogreg.runtime.placement import Placement


@dataclass(frozen=True)
class ModelSpec:
    """The kind of model, and where it is computed."""

    placement: Placement
    n_classes: int
    intercept: bool = True

    @property
    def class_axis(self) -> tuple[int, ...]:
        return (self.n_classes,) if self.n_classes > 2 else ()


@dataclass(frozen=True)
class Observations:
    """Each part is in NumPy, or on the device on which it was given."""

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
        """In new memory."""
        weight = np.concatenate([observations.weights() for observations in parts])
        offset = None if parts[0].offset is None else concatenate([observations.offset for observations in parts])
        return cls(
            concatenate([observations.X for observations in parts]),
            np.concatenate([observations.y for observations in parts]),
            weight,
            offset,
        )

    @property
    def nbytes(self) -> int:
        """The size of X, roughly."""
        return len(self) * stored_width(self.X) * int(self.X.dtype.itemsize)

    def weights(self) -> np.ndarray:
        return np.ones(len(self)) if self.weight is None else np.asarray(self.weight)

    def count_weighted(self) -> int:
        return len(self) if self.weight is None else int(xp.count_nonzero(self.weight))

    def take(self, indices: np.ndarray, factor: np.ndarray) -> "Observations":
        """Return the rows at `indices`, with their weights multiplied by `factor`."""
        rows = self[indices]
        return replace(rows, weight=rows.weights() * factor)

    def window(self, start: int, size: int) -> "Observations":
        """`size` rows from `start`. Past the end they are real rows again, of weight 0, and so skew no median."""
        if start + size <= len(self):
            rows = self[start : start + size]
            return replace(rows, weight=rows.weights())
        places = np.arange(start, start + size)
        return self.take(places % len(self), places < len(self))

    def place(self, spec: ModelSpec, padded: bool = True) -> Rows:
        """With `padded`, rows of no weight may follow the real ones."""
        X, placement = self.X, spec.placement
        if shards := row_shards(X):
            X = xp.concatenate([jax.device_put(shard.data, placement.device) for shard in shards])
        elif isinstance(X, jax.Array) and len(X.devices()) > 1:
            X = np.asarray(X)
        rows = replace(self, X=X)._rows(spec)
        if placement.on_host:
            return rows
        placement.check_holds(self.X.nbytes if isinstance(self.X, np.ndarray) else 0)
        return rows.sent(placement, shared_size(rows.X, placement) if padded else len(self))

    def place_like_others(self, spec: ModelSpec) -> Rows:
        """With the structure that other parts of as many rows will have, so that one compiled pass serves them all."""
        rows = self._rows(spec)
        sizes = [1 << size.bit_length() for size in Sparse.sizes(rows.X)] if isinstance(rows.X, Csr) else None
        return rows if spec.placement.on_host else rows.sent(spec.placement, len(self), sizes=sizes)

    def shard(self, spec: ModelSpec, mesh: Any, gather: Gather) -> Sharded:
        """Equal shares of this process's rows on each of its devices in `mesh`, or wherever they are already."""
        if (shards := row_shards(self.X)) and (mesh is None or mesh.size == len(shards)):
            devices, size = [shard.device for shard in shards], len(self) // len(shards)
            bare = replace(self, X=None)
            shares = [replace(bare.window(i * size, size), X=shard.data) for i, shard in enumerate(shards)]
            local = devices
        else:
            devices = list(mesh.devices.flat)
            local = [device for device in devices if device.process_index == jax.process_index()]
            size = max(gather(-(-len(self) // len(local))))
            shares = [self.window(i * size, size) for i in range(len(local))]
        parts, origin, sizes = [share._rows(spec) for share in shares], None, None
        if is_narrowed(parts[0].X, spec.placement):
            origin = np.array(gather(parts[0].X.typical_row().astype(float).tolist())[0])
        if own := [Sparse.sizes(part.X) for part in parts if isinstance(part.X, Csr)]:
            sizes = np.max(gather(np.max(own, axis=0).tolist()), axis=0).tolist()
        placed = [
            part.sent(spec.placement.moved_to(device), size, origin, sizes=sizes, borrow=False)
            for part, device in zip(parts, local, strict=True)
        ]
        return Sharded.of(placed, devices, sum(gather(len(self))))

    def exactly_beside(self, rows: Rows) -> Rows:
        """Return `rows`, which are these placed, widened: the same X, and labels and weights with all their digits."""
        placement = rows.placement.widest()
        with placement.arithmetic():
            bare = replace(self, X=np.empty((len(self), 0)))._rows(ModelSpec(placement, 2))
            bare = bare if placement.on_host else bare.sent(placement, rows.shape[0])
        return replace(rows, y=bare.y, weight=bare.weight, offset=bare.offset, placement=placement, variant=None)

    def beside(self, data: Data, spec: ModelSpec, gather: Gather, padded: bool = False) -> Rows | Sharded:
        """Return these rows placed as `data` are: over the same mesh, or in one place."""
        return self.shard(spec, data.mesh, gather) if isinstance(data, Sharded) else self.place(spec, padded)

    def _rows(self, spec: ModelSpec) -> Rows:
        placement, X, beside = spec.placement, self.X, (self.y, self.weight, self.offset)
        if placement.on_host:
            X, beside = jax.tree.map(
                lambda part: np.asarray(part) if isinstance(part, jax.Array) else part, (X, beside)
            )
        elif isinstance(X, jax.Array) and X.dtype.itemsize > placement.dtype.itemsize:  # JAX would narrow it uncentred
            X = np.asarray(X)
        y, weight, offset = in_dtype(beside, placement.dtype)
        outputs = max(spec.class_axis, default=1)
        return Rows(as_matrix(X, placement.precision), y, weight, offset, placement, spec.intercept, outputs)


def row_shards(X: HostMatrix) -> list[Any]:
    """One copy of each shard, in order, of an array whose rows alone are split among this process's devices."""
    if not isinstance(X, jax.Array) or X.sharding.shard_shape(X.shape)[1] != X.shape[1] or jax.process_count() > 1:
        return []
    shards = sorted(
        (shard for shard in X.addressable_shards if shard.replica_id == 0), key=lambda shard: shard.index[0].start
    )
    return shards if len(shards) > 1 else []
