"""Array code that is written once, and runs in NumPy or in JAX as its arguments do.

Compiling costs seconds where a small pass, or the algebra between passes, costs microseconds. So both are written
against `xp`, which is `jax.numpy` if any argument is JAX's, and otherwise `numpy`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import lapack

from jaxlogreg.runtime import costs

# Inside the package: a NumPy array, a JAX array, a tracer or a number. Public signatures use `interface.types`.
Array: TypeAlias = np.ndarray[Any, Any] | Any
T = TypeVar("T")
_NUMPY, _JAX, _TRACED = range(3)
_PLAIN = frozenset({np.ndarray, np.float64, np.float32, np.bool_, np.int32, np.int64, float, int, bool})
_WIDE_FLOATS = frozenset(map(np.dtype, "fd"))
_SUMS_ARE_QUICK = jax.__version_info__ >= (0, 11)  # before it, a sum of products is 100 times slower on a CPU


def static(**options: Any) -> Any:
    """Declare a field of a `pytree` to be part of its structure, so that a new value compiles again."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def pytree(cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass that JAX's transformations can see into."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))


@functools.cache
def _kind(cls: type) -> int:
    """Classify a type once, because `isinstance(x, jax.Array)` is slow."""
    return _TRACED if issubclass(cls, jax.core.Tracer) else _JAX if issubclass(cls, jax.Array) else _NUMPY


def _highest_kind(values: Sequence[Any]) -> int:
    return max(map(_kind, map(type, jax.tree_util.tree_leaves(values))), default=_NUMPY)


def in_jax(*values: Any) -> bool:
    """Return whether any array among them is JAX's."""
    return not _PLAIN.issuperset(map(type, values)) and _highest_kind(values) >= _JAX


def is_traced(*values: Any) -> bool:
    """Return whether any array among them is a tracer, on which Python cannot branch."""
    return not _PLAIN.issuperset(map(type, values)) and _highest_kind(values) == _TRACED


def is_sparse_in_jax(X: Any) -> bool:
    """Return whether X is one of JAX's sparse matrices, without loading their package, which is slow."""
    return type(X).__module__.startswith("jax.experimental.sparse")


class _Namespace:
    def __getattr__(self, name: str) -> Callable[..., Array]:
        of_numpy, of_jax = getattr(np, name), getattr(jnp, name)

        def call(*args: Any, **options: Any) -> Array:
            plain = _PLAIN.issuperset(map(type, args[0] if type(args[0]) is list else args))
            return (of_numpy if plain or _highest_kind(args) == _NUMPY else of_jax)(*args, **options)

        setattr(self, name, call)
        return call


xp = _Namespace()


def as_dtype(array: Array, dtype: Any) -> Array:
    """Return `array` in `dtype`, without the copy that NumPy makes of an array that has it already."""
    return array if array.dtype == dtype else array.astype(dtype)


def in_dtype(tree: T, dtype: Any) -> T:
    """Return `tree` with its float32 and float64 arrays in `dtype`. Narrower floats are a way to store X, and stay."""

    def convert(leaf: Array) -> Array:
        return leaf.astype(dtype) if (own := getattr(leaf, "dtype", None)) in _WIDE_FLOATS and own != dtype else leaf

    return cast(T, jax.tree.map(convert, tree))


def stop_gradient(tree: T) -> T:
    """Return `tree` as a constant to autodiff, and leave what is not traced as it is."""
    if type(tree) in _PLAIN:
        return tree
    return cast(T, jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if is_traced(leaf) else leaf, tree))


def nonzero(divisor: Array) -> Array:
    """Return `divisor` where it is positive, and 1 elsewhere."""
    return xp.where(divisor > 0, divisor, 1)


def matmul(a: Array, b: Array, precision: Any = None) -> Array:
    """Return a @ b. Where all members share b, that is one matrix product.

    Every product goes through here, and by default keeps every digit. Left alone, a GPU multiplies float32 in
    TF32, and a TPU in bfloat16.
    """
    b = b[0] if b.ndim == a.ndim == 3 and len(b) == 1 else b
    if not (type(a) is type(b) is np.ndarray) and in_jax(a, b):
        return jnp.matmul(a, b, precision=precision or "highest")
    if b.ndim == 2 < a.ndim and b.size >= costs.CELLS_WORTH_ARRANGING_A_PRODUCT:
        return _times_a_large_matrix(a, b)
    if b.ndim == 2 < a.ndim and len(a) > 1:
        return (a.reshape(math.prod(a.shape[:-1]), len(b)) @ b).reshape(*a.shape[:-1], b.shape[1])
    return a @ b


def matmul_transposed(a: Array, b: Array, precision: Any = None) -> Array:
    """Return a @ bᵀ, for one matrix b or one for each member. XLA's CPU back end would write out the transpose."""
    b = b[0] if b.ndim == 3 and len(b) == 1 else b
    if not (type(a) is type(b) is np.ndarray) and in_jax(a, b):
        members = (0,) * (b.ndim - 2)
        axes = ((a.ndim - 1,), (b.ndim - 1,)), (members, members)
        return jax.lax.dot_general(a, b, axes, precision=precision or "highest")
    if b.ndim == 3:
        return a @ b.mT
    if b.size >= costs.CELLS_WORTH_ARRANGING_A_PRODUCT:
        return _times_a_large_matrix(a, b.T)
    return (a.reshape(math.prod(a.shape[:-1]), b.shape[1]) @ b.T).reshape(*a.shape[:-1], len(b))


def _times_a_large_matrix(vectors: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return (..., k) vectors times one (k, n) matrix, in the way that BLAS takes a few of them soonest."""
    count, shape = math.prod(vectors.shape[:-1]), (*vectors.shape[:-1], matrix.shape[1])
    vectors = vectors.reshape(count, len(matrix))
    if not 1 < count <= costs.FEW_VECTORS:
        return (vectors @ matrix).reshape(shape)
    if count < costs.VECTORS_IN_A_TILE and matrix.nbytes <= costs.BYTES_IN_THE_LAST_CACHE:
        return (vectors[:, None] @ matrix).reshape(shape)
    if lacking := -count % costs.VECTORS_IN_A_TILE:
        vectors = np.concatenate([vectors, np.zeros((lacking, len(matrix)), vectors.dtype)])
    is_quicker_transposed = matrix.strides[0] < matrix.strides[1] and len(matrix) >= costs.COLUMNS_WORTH_TRANSPOSING
    product = (matrix.T @ vectors.T).T if is_quicker_transposed else vectors @ matrix
    return np.ascontiguousarray(product[:count]).reshape(shape)


def in_full_precision(product: Callable[..., Array], a: Array, b: Array) -> Array:
    """Return JAX's `product(a, b, precision)` with all its digits, in the quickest way for the platform.

    A CPU's default precision is the full one. From JAX 0.12.2, "highest" is five times slower there for one vector.
    """
    on_a_cpu, elsewhere = (functools.partial(product, precision=name) for name in ("default", "highest"))
    return jax.lax.platform_dependent(a, b, cpu=on_a_cpu, default=elsewhere)


def small_product(a: Array, b: Array, axis: int) -> Array:
    """Return a @ b if b's `axis` is -2, and a @ bᵀ if it is -1. It is for a matrix b that fits in cache.

    XLA surrounds the product of one vector with copies, each of which is compiled. A sum of products needs none. But
    under `vmap` that sum cannot become one matrix product, so it is used only where b is narrow.
    """
    product = matmul if axis == -2 else matmul_transposed
    if not in_jax(a, b) or a.size > a.shape[-1]:
        return product(a, b)
    if min(b.shape[-2:]) > costs.NARROW_PRODUCT_COLUMNS or not _SUMS_ARE_QUICK:
        return in_full_precision(product, a, b)
    return ((a.mT if axis == -2 else a) * b).sum(axis)[:, None]


def weighted_gram(x: Array, h: Array, precision: Any = None) -> Array:
    """Return Σ h x xᵀ over rows, (M, d, d). x is (n, d) or (M, n, d), and h ≥ 0 is (M, 1, n)."""
    n_rows, width = x.shape[-2:]
    in_numpy = type(x) is type(h) is np.ndarray
    if x.ndim == 2 and width <= costs.NARROW_GRAM_COLUMNS and (len(h) > 1 or not in_numpy):
        outer = (x[:, :, None] * x[:, None, :]).reshape(n_rows, width * width)
        return matmul(h, outer, precision).reshape(len(h), width, width)
    if not in_numpy:
        return matmul(x.mT * h, x, precision)
    x = x if x.ndim == 3 else x[None]
    grams = np.empty((max(len(x), len(h)), width, width), np.result_type(x, h))
    for member, gram in enumerate(grams):
        scaled = x[member % len(x)] * np.sqrt(h[member % len(h)]).T
        np.matmul(scaled.T, scaled, out=gram)  # BLAS sees the symmetry, and does half the work
    return grams


def diagonal_of(matrices: Array) -> Array:
    """Return the diagonals of (M, Q, Q) matrices, as (M, 1, Q)."""
    if in_jax(matrices):  # a slice fuses with what reads it, where `diagonal` is a gather with kernels of its own
        return matrices.reshape(len(matrices), 1, -1)[..., :: matrices.shape[-1] + 1]
    return matrices.diagonal(0, 1, 2)[:, None]


def as_diagonal(vectors: Array) -> Array:
    """Return the (M, Q, Q) matrices whose diagonals are the (M, 1, Q) `vectors`."""
    size = vectors.shape[-1]
    if type(vectors) is not np.ndarray:
        return xp.where(np.eye(size, dtype=bool), vectors, 0)
    entries = np.zeros((len(vectors), size * size), vectors.dtype)
    entries[:, :: size + 1] = vectors[:, 0]
    return entries.reshape(len(vectors), size, size)


def running_max(values: Array) -> Array:
    return jax.lax.cummax(jnp.asarray(values)) if in_jax(values) else np.maximum.accumulate(values)


def put(array: Array, index: Array, value: Array) -> Array:
    """Return a copy of `array` with `value` at `index`."""
    if in_jax(array, index, value):
        return jnp.asarray(array).at[index].set(jnp.asarray(value, array.dtype))
    array = array.copy()
    array[index] = value
    return array


def inverse_root(matrices: Array) -> Array:
    """Return L⁻ᵀ for each of (M, Q, Q) matrices L Lᵀ, or NaN for one that is not positive definite."""
    if in_jax(matrices):
        # A copy into or out of LAPACK's layout is slow to compile, unless XLA can merge it with other work. So the
        # identity is not written as a constant, and the result passes through `where`.
        diagonal = diagonal_of(matrices)
        identity = as_diagonal(1 + 0 * diagonal)
        lower = jax.lax.linalg.cholesky_p.bind(matrices)  # `cholesky` would also clear the half that is never read
        root = jax.lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True, transpose_a=True)
        return jnp.where(diagonal.mT > 0, root, np.nan)
    inverses = np.empty_like(matrices)
    for matrix, inverse in zip(matrices, inverses, strict=True):
        lower, failed = lapack.dpotrf(matrix.T, lower=True)
        inverse[:] = np.nan if failed else lapack.dtrtri(lower, lower=True, overwrite_c=True)[0]
    return inverses.mT


def orthonormal_rows(matrix: Array) -> Array:
    """Return orthonormal rows, of which the first k span the first k rows of a wide matrix, by QR."""
    return (jnp.linalg.qr(matrix.T) if in_jax(matrix) else np.linalg.qr(matrix.T))[0].T


def eigh(matrices: Array) -> tuple[Array, Array]:
    """Return the eigenvalues in rising order, (..., 1, Q), and the eigenvectors as columns. NaN does not raise."""
    finite = xp.where(xp.isfinite(matrices), matrices, 0)
    values, vectors = jnp.linalg.eigh(finite, symmetrize_input=False) if in_jax(matrices) else np.linalg.eigh(finite)
    return values[..., None, :], vectors
