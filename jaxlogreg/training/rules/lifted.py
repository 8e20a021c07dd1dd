"""A function traced to a jaxpr, with its numbers lifted out as data.

optax keeps hyperparameters in closures, and `optax.adam(0.1) != optax.adam(0.1)`, so as a static argument each would
compile afresh. Their jaxprs differ only in numbers. So a new rate is only new data, and a grid of rates is a `vmap`.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var

from jaxlogreg.arrays import Array, is_traced, pytree, static


@dataclass(frozen=True)
class _Program:
    fingerprint: Hashable
    shapes: Any = field(compare=False)  # of its outputs
    jaxpr: Any = field(compare=False)
    constants: list[Array] = field(compare=False)


@pytree
class Lifted:
    literals: Array  # the floats in its code, as one vector
    bound: tuple[Array, ...]  # the arrays that it closed over
    program: _Program = static()

    @classmethod
    def of(cls, function: Callable[..., Any], *examples: Any) -> "Lifted":
        """Return the function, traced for arguments with the shapes and dtypes of `examples`."""
        closed, outputs = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*examples)  # never cached
        jaxpr, literals = closed.jaxpr, {}

        def lifted(atom: Any) -> Any:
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
        """Those of its outputs, with their dtypes."""
        return self.program.shapes

    def given(self, number: float) -> "Lifted":
        """Return it with its first argument bound to a number, which is then one of the arrays that it closed over."""
        program, first = self.program, len(self.literals) + len(self.bound)
        inputs = list(program.jaxpr.invars)
        inputs.insert(first, inputs.pop(first + len(program.constants)))
        program = replace(program, fingerprint=(program.fingerprint, first), jaxpr=program.jaxpr.replace(invars=inputs))
        return Lifted(self.literals, (*self.bound, np.array(number)), program)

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
