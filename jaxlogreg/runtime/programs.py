"""Compiled programs, of which only the most recent are kept, and the one way back from a device."""

import functools
import threading
import time
import weakref
import zlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jaxlogreg.arrays import Array, in_jax, is_traced
from jaxlogreg.runtime import hardware
from jaxlogreg.runtime.hardware import USUAL_EFFORT, Effort
from jaxlogreg.runtime.processes import Processes, holding_back_ctrl_c, processes_holding, without_addresses
from jaxlogreg.runtime.scopes import inside_a_trace, under_mesh
from jaxlogreg.runtime.timing import count_as_compiling

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
MOST_PROGRAMS = 48  # each holds some megabytes and some dozens of memory maps, of which a process may have 65,530
_looking_up = threading.Lock()
_compiled_ahead: weakref.WeakSet[Any] = weakref.WeakSet()
_efforts: dict[Callable[..., Any], Effort] = {}


def compiled_with(effort: Effort) -> Callable[[F], F]:
    """Return a decorator that sets how hard the compiler works on a function's program."""

    def register(function: F) -> F:
        _efforts[function] = effort
        return function

    return register


def in_xla(function: Callable[..., T], fixed: tuple[Any, ...], *args: Any) -> T:
    """Start `function(*fixed, *args)`, compiled for the values in `fixed`, and return its result without waiting."""
    if inside_a_trace():  # even with no traced argument, as where X is closed over: a nested `jit` takes no options
        return cast(T, _part_of_a_trace(function, len(fixed))(*fixed, *args))
    leaves, structure = jax.tree.flatten(args)
    shapes = tuple((getattr(leaf, "shape", ()), getattr(leaf, "dtype", None)) for leaf in leaves)
    with _looking_up:  # or threads that came together would each make a program, and compile it
        program = _program(function, fixed, structure, shapes)
    with under_mesh(None):  # rows have devices, and a mesh, of their own
        processes = processes_holding(leaves)
        if not processes.are_many:
            return cast(T, program(*leaves))
        with holding_back_ctrl_c():
            _wait_until_all_can_start(processes, program, leaves, repr((fixed, shapes)))
            return cast(T, program(*leaves))


def _wait_until_all_can_start(processes: Processes, program: Any, leaves: list[Any], description: str) -> None:
    """Return once every process has compiled the same program and is about to start it. Raise if one is not."""
    occasion = f"{program.__name__} {zlib.crc32(without_addresses(description).encode()):x}"
    if any(processes.gather(program not in _compiled_ahead, occasion)):
        program.lower(*leaves).compile()
        _compiled_ahead.add(program)
        processes.gather(None, occasion)


def fetch(tree: T) -> T:
    """Return `tree` in NumPy, with its floats in float64, unless it is traced. Here the host waits for a device."""
    leaves, structure = jax.tree.flatten(tree)
    if in_jax(*leaves):
        if is_traced(*leaves):
            return tree
        leaves = jax.device_get(leaves)
    return cast(T, jax.tree.unflatten(structure, map(_widened, leaves)))


def _widened(value: Array) -> Array:
    value = np.asarray(value)
    return (value.astype(float, copy=False) if value.dtype.kind in "fV" else value)[()]  # V is bfloat16's


@functools.lru_cache(MOST_PROGRAMS)
def _program(function: Any, fixed: Any, structure: Any, _shapes: Any) -> Any:
    """JAX keeps a function's programs as long as the function lives, so each shape has a function of its own."""

    def program(*leaves: Array) -> Any:
        began, result = time.perf_counter(), function(*fixed, *structure.unflatten(leaves))
        count_as_compiling(time.perf_counter() - began)  # this body runs only when it is traced
        return result

    program.__name__ = function.__name__
    options = hardware.describe().compiler_options(_efforts.get(function, USUAL_EFFORT))
    return jax.jit(program, compiler_options=options)


@functools.cache
def _part_of_a_trace(function: Any, n_fixed: int) -> Any:
    return jax.jit(function, static_argnums=range(n_fixed))
