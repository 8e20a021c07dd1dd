"""An optax optimiser or schedule as a pytree, whose leaves are its hyperparameters.

optax keeps hyperparameters in closures, and `optax.adam(0.1) != optax.adam(0.1)`. As a static argument
each one would compile afresh. Taken apart, a new rate is only new data, and a grid of rates is a `vmap`.
"""

import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxlogreg.arrays import Array, pytree, static


@pytree
class Portable:
    numbers: tuple[Array, ...]
    skeleton: Any = static()

    @classmethod
    def of(cls, value: Any, keep_numbers: bool = False) -> "Portable":
        """`keep_numbers` leaves them in the skeleton, for code that branches on their values."""
        numbers: list[Array] = []
        skeleton = _take_apart(value, None if keep_numbers else numbers, ())
        return cls(tuple(numbers), skeleton)

    def rebuild(self) -> Any:
        return _put_together(self.skeleton, iter(self.numbers))


@dataclass(frozen=True)
class _Function:
    code: types.CodeType
    parts: Any  # the closure's contents, and the default arguments
    namespace: dict[str, Any] = field(compare=False)


@dataclass(frozen=True)
class _Container:
    kind: type
    items: tuple[Any, ...]


@dataclass(frozen=True)
class _Constant:
    key: Any
    value: Any = field(compare=False)


def _take_apart(value: Any, numbers: list[Array] | None, within: tuple[Any, ...]) -> Any:
    is_number = isinstance(value, float | np.floating) or (
        isinstance(value, jax.Array | np.ndarray) and value.ndim == 0 and value.dtype.kind == "f"
    )
    if is_number and numbers is not None:
        numbers.append(value if isinstance(value, jax.Array) else float(value))
        return None
    # Only optax's own functions are opened. Another's is known by its identity, and must be pure, as under `jit`.
    if (
        isinstance(value, types.FunctionType)
        and value.__globals__["__name__"].startswith("optax.")
        and value not in within
    ):
        parts = [cell.cell_contents for cell in value.__closure__ or ()], value.__defaults__, value.__kwdefaults__
        return _Function(value.__code__, _take_apart(parts, numbers, (*within, value)), value.__globals__)
    if isinstance(value, tuple) or type(value) in (list, dict):
        items = value.items() if isinstance(value, dict) else value
        return _Container(type(value), tuple(_take_apart(item, numbers, within) for item in items))
    plain = isinstance(value, int | float | str | np.generic)
    return _Constant((type(value), value) if plain else id(value), value)


def _put_together(skeleton: Any, numbers: Iterator[Array]) -> Any:
    match skeleton:
        case _Function(code, parts, namespace):
            contents, defaults, keyword_defaults = _put_together(parts, numbers)
            function = types.FunctionType(code, namespace, None, defaults, tuple(map(types.CellType, contents)))
            function.__kwdefaults__ = keyword_defaults
            return function
        case _Container(kind, items):
            built = [_put_together(item, numbers) for item in items]
            return kind(*built) if hasattr(kind, "_fields") else kind(built)
        case _Constant(_, value):
            return value
    return next(numbers)
