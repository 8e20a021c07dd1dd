"""Array code that is written once, and runs in NumPy or in JAX as its arguments do.

Compiling costs seconds where a small pass, or the algebra between passes, costs microseconds. So both are
written against `xp`, which is `jax.numpy` for JAX arguments, and `numpy` for NumPy and `Batched` ones.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from jaxlogreg import batched
from jaxlogreg.batched import Batched, as_rows, by_member, each_member

# Checked as a NumPy array, which a `Batched` one, a JAX array, a tracer or a number may stand in for.
Array: TypeAlias = np.ndarray[Any, Any] | Any
T = TypeVar("T")
_NUMPY, _BATCHED, _JAX, _TRACED = range(4)
_PLAIN = frozenset({np.ndarray, np.float64, np.float32, np.bool_, np.int32, np.int64, float, int, bool})
_WIDE_FLOATS = frozenset(map(np.dtype, "fd"))


def static(**options: Any) -> Any:
    """A field of a `pytree` that is part of its structure: a new value compiles again."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """A frozen dataclass that JAX transformations can see into."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))


@functools.cache
def _kind(cls: type) -> int:
    """`isinstance(x, jax.Array)` is slow."""
    if issubclass(cls, jax.core.Tracer):
        return _TRACED
    return _JAX if issubclass(cls, jax.Array) else _BATCHED if cls is Batched else _NUMPY


def _highest_kind(values: Sequence[Any]) -> int:
    if _PLAIN.issuperset(map(type, values)):
        return _NUMPY
    return max(map(_kind, map(type, jax.tree_util.tree_leaves(values))), default=_NUMPY)


def in_numpy(*values: Any) -> bool:
    """Whether they are plain values, on which Python can branch."""
    return _highest_kind(values) == _NUMPY


def in_jax(*values: Any) -> bool:
    return _highest_kind(values) >= _JAX


def is_traced(*values: Any) -> bool:
    return _highest_kind(values) == _TRACED


class _Namespace:
    def __getattr__(self, name: str) -> Callable[..., Array]:
        functions = getattr(np, name), functools.partial(batched.apply, name), getattr(jnp, name), getattr(jnp, name)

        def call(*args: Any, **options: Any) -> Array:
            if _PLAIN.issuperset(map(type, args)):
                return functions[_NUMPY](*args, **options)
            return functions[_highest_kind(args[0] if type(args[0]) is list else args)](*args, **options)

        setattr(self, name, call)
        return call


xp = _Namespace()


def as_dtype(array: Array, dtype: Any) -> Array:
    """Without the copy that NumPy's `astype` makes of an array that has it already."""
    return array if array.dtype == dtype else array.astype(dtype)


def in_dtype(tree: T, dtype: Any) -> T:
    """With its float32 and float64 arrays in `dtype`. Narrower floats are a way of storing X, and stay."""

    def convert(leaf: Array) -> Array:
        return leaf.astype(dtype) if (own := getattr(leaf, "dtype", None)) in _WIDE_FLOATS and own != dtype else leaf

    return cast(T, jax.tree.map(convert, tree))


def constant(tree: T) -> T:
    """To autodiff."""
    return cast(T, jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if is_traced(leaf) else leaf, tree))


def matmul(a: Array, b: Array, precision: Any = None) -> Array:
    """Every product goes through here: left alone, a GPU multiplies float32 in TF32 and a TPU in bfloat16."""
    if type(a) is type(b) is np.ndarray or not in_jax(a, b):
        return a @ b
    return jnp.matmul(a, b, precision=precision or "highest")


def matmul_transposed(a: Array, b: Array, precision: Any = None) -> Array:
    """`a @ b.T`. Given that, XLA's CPU back end would write out the transpose."""
    if in_jax(a, b):
        return jax.lax.dot_general(a, b, (((a.ndim - 1,), (1,)), ((), ())), precision=precision or "highest")
    return a @ b.T if a.ndim <= 2 else (as_rows(a) @ b.T).reshape(*a.shape[:-1], len(b))


def weighted_gram(x: Array, h: Array, precision: Any = None) -> Array:
    """Σ h x xᵀ over the rows of x, for h ≥ 0."""
    n_rows, width = x.shape
    if in_numpy(x, h):
        scaled = x * np.sqrt(h)[:, None]
        return scaled.T @ scaled  # BLAS sees the symmetry, and does half the work
    if width <= 12:  # a batch of fits then shares the outer products, and is one matrix product
        return matmul(h, (x[:, :, None] * x[:, None, :]).reshape(n_rows, -1), precision).reshape(width, width)
    return matmul(x.T * h, x, precision) if in_jax(x, h) else each_member(weighted_gram, x, h)


def inner(a: Array, b: Array) -> Array:
    """In NumPy a dot product is the faster form, and in a batch under XLA it is far the slower."""
    return (a * b).sum() if in_jax(a, b) or a.shape != b.shape else a.ravel() @ b.ravel()


def log1p(x: Array) -> Array:
    """For x > -1/2. On most CPUs NumPy's own takes several times as long as its `log`."""
    if in_jax(x):
        return jnp.log1p(x)
    rounded = 1 + x
    return xp.log(rounded) + (x - (rounded - 1)) / rounded


def running_max(values: Array) -> Array:
    return jax.lax.cummax(jnp.asarray(values)) if in_jax(values) else np.maximum.accumulate(values)


def put(array: Array, index: Array, value: Array, consume: bool = False) -> Array:
    """`array` with `value` at `index`. With `consume` the caller is done with `array`, which may be written over."""
    if in_jax(array, index, value):
        return jnp.asarray(array).at[index].set(jnp.asarray(value, array.dtype))
    if in_numpy(array, index, value):
        array = array if consume and array.flags.writeable else array.copy()
        array[index] = value
        return array
    values = by_member(array)
    place = (np.arange(len(values)), index.values) if type(index) is Batched else (slice(None), index)
    return Batched(put(values, place, by_member(value), consume))


def cholesky(matrix: Array) -> Array:
    """The lower factor, or NaN where the matrix is not positive definite."""
    if in_jax(matrix):
        return jnp.linalg.cholesky(matrix)
    if type(matrix) is Batched:
        return each_member(cholesky, matrix)
    factor, failed = scipy.linalg.lapack.dpotrf(matrix, lower=True)
    return factor + np.nan if failed else factor


def invert_lower(matrix: Array) -> Array:
    if in_jax(matrix):
        return jax.scipy.linalg.solve_triangular(matrix, jnp.eye(len(matrix), dtype=matrix.dtype), lower=True)
    if type(matrix) is Batched:
        return each_member(invert_lower, matrix)
    return scipy.linalg.lapack.dtrtri(matrix, lower=True)[0]


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Eigenvalues in rising order, and eigenvectors as columns. NumPy would raise on NaN."""
    finite = xp.where(xp.isfinite(matrix), matrix, 0)
    values, vectors = jnp.linalg.eigh(finite) if in_jax(matrix) else each_member(np.linalg.eigh, finite)
    return values, vectors
