"""A function traced to a jaxpr, with its numbers lifted out as data.

optax keeps hyperparameters in closures, and `optax.adam(0.1) != optax.adam(0.1)`, so as a static argument each would
compile afresh. But their jaxprs differ only in numbers. With those lifted out, a new rate is only new data.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var

from jaxlogreg.arrays import Array, is_traced, pytree, static


@dataclass(frozen=True)
class _Program:
    """A jaxpr that is equal to any other that computes the same. Its inputs are in the order of `Lifted.__call__`."""

    fingerprint: Hashable
    shapes: Any = field(compare=False)  # of its outputs
    jaxpr: Any = field(compare=False)
    constants: list[Array] = field(compare=False)


@pytree
class Lifted:
    """A traced function. As a pytree, its leaves are its floats and its structure is its code."""

    literals: Array  # the floats in its code, as one vector
    bound: tuple[Array, ...]  # the arrays that it closed over
    program: _Program = static()

    @classmethod
    def of(cls, function: Callable[..., Any], *examples: Any) -> "Lifted":
        """Return the function, traced for arguments with the shapes and dtypes of `examples`."""
        closed, outputs = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*examples)  # never cached
        jaxpr, literals = closed.jaxpr, {}

        def lifted(atom: Any) -> Any:
            """Return a new variable in place of a float, and any other operand as it is."""
            if not (isinstance(atom, Literal) and _is_float(atom) and np.ndim(atom.val) == 0):
                return atom
            literals[variable := Var(atom.aval)] = float(atom.val)
            return variable

        equations = [equation.replace(invars=list(map(lifted, equation.invars))) for equation in jaxpr.eqns]
        results = list(map(lifted, jaxpr.outvars))
        fixed = dict(zip(jaxpr.constvars, closed.consts, strict=True))
        bound = {var: fixed.pop(var) for var in jaxpr.constvars if _is_float(var) or is_traced(fixed[var])}
        inputs = [*literals, *bound, *fixed, *jaxpr.invars]  # all plain inputs, whatever JAX makes of constants
        jaxpr = jaxpr.replace(constvars=[], invars=inputs, eqns=equations, outvars=results)
        constants = list(fixed.values())
        program = _Program(fingerprint([jaxpr, constants, jax.tree.structure(outputs)]), outputs, jaxpr, constants)
        arrays = tuple(array if is_traced(array) else np.asarray(array) for array in bound.values())
        return cls(np.array(list(literals.values())), arrays, program)

    @property
    def shapes(self) -> Any:
        """The shapes and dtypes of the function's outputs."""
        return self.program.shapes

    @property
    def arguments(self) -> list[Any]:
        """The variables of the jaxpr that stand for the leaves of the function's arguments."""
        return self.program.jaxpr.invars[len(self.literals) + len(self.bound) + len(self.program.constants) :]

    @property
    def largest_array(self) -> int:
        """The size of the largest array that depends on the function's arguments."""
        dependent = set(self.arguments)
        for equation in self.program.jaxpr.eqns:
            if any(atom in dependent for atom in equation.invars if not isinstance(atom, Literal)):
                dependent.update(equation.outvars)
        return int(max(variable.aval.size for variable in dependent))

    def uses(self, argument: int) -> bool:
        """Return whether the function reads the leaf at one index of its arguments."""
        jaxpr, variable = self.program.jaxpr, self.arguments[argument]
        operands = [*jaxpr.outvars, *(atom for equation in jaxpr.eqns for atom in equation.invars)]
        return any(atom is variable for atom in operands)

    def literals_among(self, variables: set[Any]) -> list[float]:
        """Return the floats in the function's code that some variables of its jaxpr stand for."""
        pairs = zip(self.program.jaxpr.invars, self.literals, strict=False)  # the literals are the first inputs
        return [value for variable, value in pairs if variable in variables]

    def identity(self) -> Hashable:
        """Return a value that only functions which compute the same, with the same numbers, can share."""
        return self.program, fingerprint([self.literals, self.bound])

    def __call__(self, *args: Any) -> Any:
        jaxpr = self.program.jaxpr
        values = [*self.literals, *self.bound, *self.program.constants, *jax.tree.leaves(args)]
        inputs = [jnp.asarray(value, var.aval.dtype) for value, var in zip(values, jaxpr.invars, strict=True)]
        outputs = jax.core.eval_jaxpr(jaxpr, [], *inputs)
        return jax.tree.unflatten(jax.tree.structure(self.shapes), list(map(jnp.asarray, outputs)))


def _is_float(atom: Any) -> bool:
    return jnp.issubdtype(atom.aval.dtype, jnp.floating)


def fingerprint(part: Any) -> Hashable:
    """Return a value that only parts which compute the same can share. What is opaque is known by its identity."""
    if isinstance(part, Jaxpr | ClosedJaxpr):
        return _of_jaxpr(getattr(part, "jaxpr", part)), fingerprint(getattr(part, "consts", ()))
    if isinstance(part, tuple | list):
        return tuple(map(fingerprint, part))
    if is_traced(part):
        return id(part)
    if isinstance(part, jax.Array | np.ndarray | np.generic):
        is_key = jnp.issubdtype(part.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(cast(jax.Array, part)) if is_key else part)
        return part.dtype, array.shape, array.tobytes()
    return part if isinstance(part, Hashable) else id(part)


def _of_jaxpr(jaxpr: Any) -> Hashable:
    """Return the operations of a jaxpr, with its variables numbered in the order in which they first appear."""
    numbers: dict[Any, int] = {}

    def atoms(variables: Any) -> Hashable:
        return tuple(
            (
                atom.aval,
                (fingerprint(atom.val),) if isinstance(atom, Literal) else numbers.setdefault(atom, len(numbers)),
            )
            for atom in variables
        )

    inputs = atoms([*jaxpr.constvars, *jaxpr.invars])
    equations = tuple(
        (each.primitive, atoms(each.invars), atoms(each.outvars), fingerprint(sorted(each.params.items())))
        for each in jaxpr.eqns
    )
    return inputs, equations, atoms(jaxpr.outvars)
