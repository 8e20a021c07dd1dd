"""The settings of JAX and NumPy that a fit changes for its own arithmetic, and puts back for the user's code."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

T = TypeVar("T")
R = TypeVar("R")
_END: Any = object()

with jax.core.eval_context():
    _NO_TRACE = get_opaque_trace_state()


class Scope(NamedTuple):
    """JAX and NumPy keep each of these for each thread."""

    float64: bool
    default_device: Any
    mesh: Any  # of `jax.set_mesh`, or None
    rank_promotion: str
    matmul_precision: str | None
    float_errors: dict[str, Any]  # the arguments of `np.errstate`

    @classmethod
    def current(cls) -> "Scope":
        config: Any = jax.config
        return cls(
            config.jax_enable_x64,
            config.jax_default_device,
            _mesh(),
            config.jax_numpy_rank_promotion,
            default_matmul_precision(),
            dict(np.geterr()),
        )

    @contextmanager
    def applied(self) -> Iterator[None]:
        with (
            jax.enable_x64(self.float64),
            jax.default_device(self.default_device),
            under_mesh(self.mesh),
            jax.numpy_rank_promotion(self.rank_promotion),
            jax.default_matmul_precision(self.matmul_precision),
            np.errstate(**self.float_errors),
        ):
            yield

    def bind(self, function: Callable[[T], R]) -> Callable[[T], R]:
        """Return a function that calls `function` under these settings, wherever it is called from."""

        def call(argument: T) -> R:
            with self.applied():
                return function(argument)

        return call

    def iterate(self, make_iterable: Callable[[], Iterable[T]]) -> Iterator[T]:
        """Yield the items of `make_iterable()`, each of which is computed under these settings."""
        with self.applied():
            items, settings = iter(make_iterable()), Scope.current()
        try:
            while True:
                with settings.applied():
                    item = next(items, _END)
                    settings = Scope.current()  # a generator may yield from inside a `with` block of its own
                if item is _END:
                    return
                yield item
        finally:
            if isinstance(items, Generator):  # and it leaves that block when it is closed
                with settings.applied():
                    items.close()


def default_matmul_precision() -> str | None:
    """Return the argument of any enclosing `jax.default_matmul_precision`, or else JAX's global setting."""
    return jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]


def under_mesh(mesh: Any) -> AbstractContextManager[Any]:
    """Return the scope of `jax.set_mesh(mesh)`. With None it sets the caller's mesh aside."""
    return nullcontext() if mesh == _mesh() else jax.set_mesh(mesh)


def inside_a_trace() -> bool:
    """Return whether the caller is under `jit`, `vmap`, `grad` or any other of JAX's transformations."""
    return bool(get_opaque_trace_state() != _NO_TRACE)


def _mesh() -> Any:
    """Return the mesh that has been set. Inside a trace it can be neither read nor changed, and so counts as None."""
    if jax.sharding.get_abstract_mesh().empty or inside_a_trace():
        return None
    return jax.sharding.get_mesh()
