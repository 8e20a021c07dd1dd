"""`vmap` for NumPy: code that is written for one fit runs on all the members of a batch, and compiles nothing.

A `Batched` array shows one member's shape, and hides an axis of members. Under `among`, only some members are
present, and every `Batched` array narrows to those as it is used. That is how finished members leave a batch.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn, TypeVar, cast

import jax
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

T = TypeVar("T")

_present: ContextVar[np.ndarray] = ContextVar("present")  # the members' numbers, rising


@contextmanager
def _setting(numbers: np.ndarray) -> Iterator[None]:
    token = _present.set(numbers)
    try:
        yield
    finally:
        _present.reset(token)


def batch_of(size: int) -> Any:
    """The scope of a batch."""
    return _setting(np.arange(size))


def among(places: np.ndarray) -> Any:
    """The scope in which, of the members now present, only those at `places` are."""
    return _setting(_present.get()[places])


def count_present() -> int:
    return len(_present.get())


def _method(name: str) -> Callable[..., "Batched"]:
    def reduce(self: "Batched", axis: int | None = None, **options: Any) -> "Batched":
        axes = tuple(range(1, self.ndim + 1)) if axis is None else axis + (axis >= 0)
        return Batched(getattr(self.values, name)(axes, **options))

    return reduce


class Batched(NDArrayOperatorsMixin):
    __slots__ = ("_all", "_narrowed", "_numbers", "dtype", "ndim", "shape")

    def __init__(self, values: Any) -> None:
        """`values` has a row for each member that is present."""
        self._all, self._numbers = values, _present.get()
        self._narrowed = self._numbers, values
        self.shape, self.ndim, self.dtype = values.shape[1:], values.ndim - 1, values.dtype

    @property
    def values(self) -> Any:
        present, (numbers, values) = _present.get(), self._narrowed
        if present is self._numbers:
            return self._all
        if present is not numbers:
            values = self._all[np.searchsorted(self._numbers, present)]
            self._narrowed = present, values
        return values

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> "Batched":
        return Batched(self.values.transpose(0, *range(self.ndim, 0, -1)))

    sum, mean, max, min, any, all = map(_method, ("sum", "mean", "max", "min", "any", "all"))

    def argmax(self, axis: int) -> "Batched":
        return Batched(self.values.argmax(axis + (axis >= 0)))

    def astype(self, dtype: Any, copy: bool = False) -> "Batched":
        return Batched(self.values.astype(dtype, copy=copy))

    def reshape(self, *shape: Any) -> "Batched":
        values = self.values
        return Batched(values.reshape(len(values), *(shape[0] if isinstance(shape[0], tuple) else shape)))

    def ravel(self) -> "Batched":
        return self.reshape(self.size)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, key: Any) -> "Batched":
        return Batched(self.values[(slice(None), *(key if isinstance(key, tuple) else (key,)))])

    def __bool__(self) -> NoReturn:
        raise TypeError("members may differ, so Python cannot branch on them: use jaxlogreg.control")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("NumPy would lose the axis of members: use jaxlogreg.arrays.xp")

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, out: Any = None) -> Any:
        """As in JAX, `a += b` makes a new array."""
        return _matmul(*inputs) if ufunc is np.matmul else Batched(ufunc(*_aligned(inputs)))


def is_batched(*trees: Any) -> bool:
    return Batched in map(type, jax.tree_util.tree_leaves(trees))


def by_member(array: Any) -> Any:
    """With the axis of members in view, whether or not they differ."""
    if type(array) is Batched:
        return array.values
    return np.broadcast_to(array, (count_present(), *np.shape(array)))


def narrowed(tree: T) -> T:
    """Holding only the members present, so that threads with other members share nothing with it."""
    return cast(T, jax.tree.map(lambda leaf: Batched(leaf.values) if type(leaf) is Batched else leaf, tree))


def stacked(trees: Sequence[T], places: np.ndarray) -> T:
    """For members that each have the tree at one of `places`."""
    if len(trees) == 1:
        return trees[0]
    return shared_if_equal(cast(T, jax.tree.map(lambda *leaves: Batched(np.stack(leaves)[places]), *trees)))


def shared_if_equal(tree: T) -> T:
    """A leaf on which all the members agree becomes a plain array, and what follows from it is worked out once."""

    def share(leaf: Any) -> Any:
        return leaf.values[0] if type(leaf) is Batched and (leaf.values == leaf.values[0]).all() else leaf

    return cast(T, jax.tree.map(share, tree))


def each_member(function: Callable[..., T], *args: Any, over: Callable[..., Any] = map) -> T:
    """`function(*args)`, one member at a time. `over` is a function like `map`."""
    leaves, structure = jax.tree.flatten(args)
    own = {place: leaf.values for place, leaf in enumerate(leaves) if type(leaf) is Batched}
    if not own:
        return function(*args)

    def of_member(member: int) -> T:
        mine = leaves.copy()
        for place, values in own.items():
            mine[place] = values[member]
        return function(*jax.tree.unflatten(structure, mine))

    results = over(of_member, range(count_present()))
    return cast(T, jax.tree.map(lambda *parts: Batched(np.array(parts)), *results))


def apply(name: str, *args: Any, **options: Any) -> Any:
    """NumPy's function of that name. One that has no rule here is called for each member."""
    function = getattr(np, name)
    if isinstance(function, np.ufunc) or name in ("where", "clip"):
        return Batched(function(*_aligned(args), **options))
    if name in ("asarray", "ones_like", "zeros_like"):
        return Batched(function(args[0].values, **options))
    if name in _RULES:
        return Batched(_RULES[name](*args, **options))
    return each_member(lambda *own: function(*own, **options), *args)


def _aligned(arrays: Sequence[Any]) -> list[Any]:
    """Such that NumPy's broadcasting keeps the members apart."""
    rank = max([getattr(array, "ndim", 0) for array in arrays])
    return [
        array if type(array) is not Batched else array.values[(slice(None), *(None,) * (rank - array.ndim))]
        for array in arrays
    ]


def as_rows(array: Any) -> Any:
    """With its leading axes as one. `reshape(-1, 0)` would raise, for a frame that has no numbers."""
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def _matmul(a: Any, b: Any) -> Batched:
    """Where one side is shared, all the members make one matrix product."""
    if type(b) is not Batched and b.ndim <= 2:
        values = a.values
        return Batched((as_rows(values) @ b).reshape(*values.shape[:-1], *b.shape[1:]))
    if type(a) is not Batched and a.ndim <= 2 and b.ndim == 1:
        return Batched(b.values @ a.T)
    product = np.matmul(*_aligned([a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b]))
    product = product[..., 0, :] if a.ndim == 1 else product
    return Batched(product[..., 0] if b.ndim == 1 else product)


def _take(array: Any, indices: Any, axis: int, **options: Any) -> Any:
    if type(indices) is not Batched:
        return np.take(array.values, indices, axis + (axis >= 0), **options)
    assert axis == 0
    return array.values[np.arange(count_present()), indices.values] if type(array) is Batched else array[indices.values]


_RULES: dict[str, Callable[..., Any]] = {
    "concatenate": lambda arrays, axis=0: np.concatenate(list(map(by_member, arrays)), axis + (axis >= 0)),
    "stack": lambda arrays: np.stack(list(map(by_member, arrays)), 1),
    "broadcast_to": lambda a, shape: np.broadcast_to(
        a.values[(slice(None), *(None,) * (len(shape) - a.ndim))], (count_present(), *shape)
    ),
    "diagonal": lambda a: np.diagonal(a.values, axis1=1, axis2=2),
    "diag": lambda a: a.values[:, None] * np.eye(len(a), dtype=a.dtype),
    "take": _take,
}
