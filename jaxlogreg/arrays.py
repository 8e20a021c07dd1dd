"""Array code that is written once and runs in NumPy on concrete values and in JAX on traced ones.

Passes over X always run in JAX. Between passes a solver does a little algebra on parameter-sized
arrays, and compiling that costs seconds where running it costs microseconds. So it is written
against `xp`, which is `numpy` for NumPy arguments and `jax.numpy` for JAX ones.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeAlias, TypeVar, cast, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

Array: TypeAlias = Any  # a NumPy array, a JAX array or a tracer
T = TypeVar("T")
P = ParamSpec("P")


def static(**options: Any) -> Any:
    """A field of a `pytree` that is part of its structure: a new value compiles again."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """A frozen dataclass that JAX transformations can see into."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))


@functools.cache
def _kind(cls: type) -> int:
    """0 for the host's types, 1 for JAX's arrays and 2 for its tracers. `isinstance(x, jax.Array)` is slow."""
    return 2 if issubclass(cls, jax.core.Tracer) else int(issubclass(cls, jax.Array))


def in_jax(*values: Any) -> bool:
    return any(map(_kind, map(type, jax.tree_util.tree_leaves(values))))


def is_traced(*values: Any) -> bool:
    return 2 in map(_kind, map(type, jax.tree_util.tree_leaves(values)))


def on_host(array: Array) -> Array:
    """A NumPy view of an array that lies in host memory. Any other array is returned as it is."""
    if isinstance(array, jax.Array) and not is_traced(array):
        devices = array.devices()
        if len(devices) == 1 and devices.pop().platform == "cpu":
            return np.asarray(array)
    return array


class _Namespace:
    def __getattr__(self, name: str) -> Callable[..., Array]:
        def call(*args: Any, **options: Any) -> Array:
            return getattr(jnp if in_jax(args) else np, name)(*args, **options)

        setattr(self, name, call)
        return call


xp = _Namespace()


def compiled(function: Callable[P, T]) -> Callable[P, T]:
    """`jax.jit` for JAX arguments, and a plain call for NumPy ones."""
    jitted = jax.jit(function)

    @functools.wraps(function)
    def call(*args: P.args, **options: P.kwargs) -> T:
        if in_jax(args, options):
            return cast(T, jitted(*args, **options))
        with np.errstate(all="ignore"):  # as in JAX, a NaN is a value and becomes a status
            return function(*args, **options)

    return call


def matmul(a: Array, b: Array, precision: Any = None) -> Array:
    """Every product goes through here: left alone, a GPU multiplies float32 in TF32 and a TPU in bfloat16."""
    return jnp.matmul(a, b, precision=precision or "highest") if in_jax(a, b) else np.matmul(a, b)


def matmul_transposed(a: Array, b: Array, precision: Any = None) -> Array:
    """`a @ b.T`. Given that, XLA's CPU back end would write out the transpose."""
    return jax.lax.dot_general(a, b, (((a.ndim - 1,), (1,)), ((), ())), precision=precision or "highest")


def lone_vectors_are_slow() -> bool:
    """From JAX 0.12.2, XLA's CPU code multiplies a matrix by one vector four times slower than by two."""
    return jax.default_backend() == "cpu" and jax.__version_info__ >= (0, 12, 2)


def as_a_pair(product: Callable[[Array], Array], vector: Array) -> Array:
    """`product(vector)`, as the first of two, for where `lone_vectors_are_slow`."""
    return jax.vmap(product)(jnp.stack([vector, vector]))[0]


def inner(a: Array, b: Array) -> Array:
    return (a * b).sum()


def put(array: Array, index: Array, value: Array) -> Array:
    """A copy of `array` with `value` at `index`."""
    if in_jax(array, index, value):
        return jnp.asarray(array).at[index].set(jnp.asarray(value, array.dtype))
    array = array.copy()
    array[index] = value
    return array


def cholesky(matrix: Array) -> Array:
    """The lower factor, or NaN where the matrix is not positive definite."""
    if in_jax(matrix):
        return jnp.linalg.cholesky(matrix)
    factor, failed = scipy.linalg.lapack.dpotrf(matrix, lower=True)
    return factor + np.nan if failed else factor


def solve_triangular(matrix: Array, right: Array, *, lower: bool) -> Array:
    if in_jax(matrix, right):
        return jax.scipy.linalg.solve_triangular(matrix, right, lower=lower)
    return scipy.linalg.lapack.dtrtrs(matrix, right, lower=lower)[0]


def invert_lower(matrix: Array) -> Array:
    if in_jax(matrix):
        return solve_triangular(matrix, jnp.eye(len(matrix), dtype=matrix.dtype), lower=True)
    return scipy.linalg.lapack.dtrtri(matrix, lower=True)[0]


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Eigenvalues in rising order, and eigenvectors as columns. NumPy would raise on NaN."""
    linalg: Any = jnp.linalg if in_jax(matrix) else np.linalg
    values, vectors = linalg.eigh(xp.where(xp.isfinite(matrix), matrix, 0))
    return values, vectors
