"""Short digests of arrays and of traced functions, by which a checkpoint knows them again."""

import collections
import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jaxlogreg.training.rules.lifted import Lifted

# Each version of JAX casts, slices and selects in its own way, and with zeros, ones and infinities of its own.
# What stays the same is the arithmetic, and the other numbers.
_ARITHMETIC = (
    "abs", "add", "cos", "div", "dot_general", "exp", "floor", "integer_pow", "log", "log1p", "logistic", "max", "min",
    "mul", "neg", "pow", "reduce_max", "reduce_min", "reduce_sum", "rsqrt", "sign", "sin", "sqrt", "square",
    "sub", "tanh",
)  # fmt: skip
_COPIES = ("convert_element_type", "broadcast_in_dim")  # of a constant, which are that constant
_JAXS_OWN_NUMBERS = (0, 1, -1, np.inf, -np.inf)


class _Operation(NamedTuple):
    name: str
    operands: list[np.ndarray | int]  # a constant's value, or a variable's serial number
    parameters: list[float]  # such as an axis or an exponent
    dtypes: list[Any]  # of its results


def digest(value: Any) -> str:
    """Return a digest of a value that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def digest_of_arrays(tree: Any) -> str | None:
    """Return a digest of the dtypes, the shapes and the bytes of a tree of arrays, or None if it has none."""
    arrays = [np.ascontiguousarray(leaf) for leaf in jax.tree.leaves(tree)]
    described = [(a.dtype.name, a.shape, hashlib.sha256(a.reshape(-1).view(np.uint8).data).hexdigest()) for a in arrays]
    return digest(described) if arrays else None


def outline_of(functions: Sequence[Lifted]) -> str:
    """Return a digest that does not depend on the version of JAX: of the numbers, and of how much arithmetic is done.

    It takes in the numbers of nested calls and of closed-over arrays, in the order in which they are first used.
    Each arithmetic operation is counted together with its constant operands.
    """
    numbers: dict[str | None, None] = {}  # a set that keeps its order
    counts = collections.Counter[str]()
    for name, operands, parameters, dtypes in _operations(functions):
        if name in _ARITHMETIC and jnp.issubdtype(dtypes[0], jnp.floating):
            counts[digest([name, [digest_of_arrays(each) for each in operands if isinstance(each, np.ndarray)]])] += 1
        exponents = [np.array(parameters, float)] if name == "integer_pow" else []
        for value in (*operands, *exponents):
            if isinstance(value, np.ndarray) and not (np.isin(value, _JAXS_OWN_NUMBERS) | np.isnan(value)).all():
                numbers[digest_of_arrays(value)] = None
    return digest([list(numbers), counts])


def wiring_of(functions: Sequence[Lifted]) -> str:
    """Return a digest of every operation and of what it is applied to, which one version of JAX always repeats."""
    described = []
    for name, operands, parameters, dtypes in _operations(functions):
        inputs = [digest_of_arrays(value) if isinstance(value, np.ndarray) else value for value in operands]
        described.append((name, inputs, parameters, [dtype.name for dtype in dtypes]))
    return digest(described)


def _operations(functions: Sequence[Lifted]) -> Iterator[_Operation]:
    """Yield the operations of the functions in order, and those of the calls, branches and loops inside them."""
    for function in functions:
        program = function.program
        constants = (*function.literals, *function.bound, *program.constants)
        yield from _operations_in(program.jaxpr, dict(zip(program.jaxpr.invars, constants, strict=False)))


def _operations_in(jaxpr: Any, constants: dict[Any, Any]) -> Iterator[_Operation]:
    variables = [*jaxpr.invars, *(variable for equation in jaxpr.eqns for variable in equation.outvars)]
    serial_numbers = {variable: number for number, variable in enumerate(variables)}

    def operand(atom: Any) -> np.ndarray | int:
        if isinstance(atom, Literal):
            return _as_floats(atom.val)
        return _as_floats(constants[atom]) if atom in constants else serial_numbers[atom]

    for equation in jaxpr.eqns:
        parameters = jax.tree.leaves(equation.params)
        name, operands = equation.primitive.name, list(map(operand, equation.invars))
        numbers = [parameter for parameter in parameters if isinstance(parameter, int | float)]
        yield _Operation(name, operands, numbers, [variable.aval.dtype for variable in equation.outvars])
        if name in _COPIES and isinstance(operands[0], np.ndarray):
            constants[equation.outvars[0]] = operands[0]
        for body in parameters:
            if isinstance(body, Jaxpr | ClosedJaxpr):
                inner = getattr(body, "jaxpr", body)
                known = dict(zip(inner.constvars, getattr(body, "consts", ()), strict=True))
                if name == "jit":
                    arguments = zip(inner.invars, operands, strict=True)
                    known |= {variable: value for variable, value in arguments if isinstance(value, np.ndarray)}
                yield from _operations_in(inner, known)
    yield _Operation("return", list(map(operand, jaxpr.outvars)), [], [])


def _as_floats(constant: Any) -> np.ndarray:
    """Return a constant's values, whatever dtype JAX has given them."""
    if jnp.issubdtype(jnp.result_type(constant), jax.dtypes.prng_key):
        constant = jax.random.key_data(constant)
    return np.array(constant, float)
