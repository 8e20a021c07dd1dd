"""An update rule as checkpoints of format 4 knew it: by checksums of its numbers and of its printed code.

The printed code includes the names of the classes that held it, so those are declared here as they were then.
"""

import functools
import re
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxlogreg.arrays import pytree, static
from jaxlogreg.training.rules import optax_rule
from jaxlogreg.training.rules.family import built
from jaxlogreg.training.rules.lifted import Lifted, fingerprint
from jaxlogreg.training.training_set import Run, TrainingSet


@pytree
class OptaxRule:
    start: Lifted
    step: Lifted
    direct: Any = static()


class _Printed(str):
    """Text that stands in a tree's structure without quotation marks."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def of_run(training: TrainingSet, run: Run, make: Any = None, arguments: Mapping[str, Any] | None = None) -> Any:
    """Return the run's rule in the shape that format 4 knew. In a sweep, `make(**arguments)` has made its optimiser."""
    if not isinstance(run.config.rule, optax_rule.OptaxRule):
        return run.config.rule
    rule: Any = training.traces.rule_of(built(run.options.solver), training.layer)
    rate = (arguments or {}).get("learning_rate")
    is_from_optax = str(getattr(getattr(make, "func", make), "__module__", "")).startswith("optax.")
    traced_alone = OptaxRule(rule.traced_init, rule.traced_update, rule.direct)
    if is_from_optax and isinstance(rate, float):
        return _with_a_traced_rate(functools.partial(make, **arguments or {}), rate, training) or traced_alone
    return traced_alone


def checksum_of_code(tree: Any, colour: bool) -> int:
    """Return a checksum of the printed structure of a tree that holds `Lifted` functions."""

    def printed(part: Any) -> Any:
        if not isinstance(part, Lifted):
            return part
        program = part.program
        constants = list(map(fingerprint, program.constants))
        text: Any = _Printed(f"{program.shapes} {program.jaxpr.pretty_print(use_color=colour)} {constants}")
        return replace(part, program=text)

    structure = jax.tree.structure(jax.tree.map(printed, tree, is_leaf=lambda part: isinstance(part, Lifted)))
    return zlib.crc32(re.sub(r"0x[0-9a-f]+", "", str(structure)).encode())


def _with_a_traced_rate(make: Any, rate: float, training: TrainingSet) -> OptaxRule | None:
    """Return one of optax's own optimisers in a grid of rates, or None if that format traced each rate alone."""
    extras = "value", "grad", "value_fn"
    try:
        rule = optax_rule.OptaxRule.of_function(lambda rate: make(learning_rate=rate), 1, extras, training.layer)
    except Exception:  # of any kind, from code that is not ours
        return None
    return (
        None
        if rule.direct
        else OptaxRule(_closed_over(rule.traced_init, rate), _closed_over(rule.traced_update, rate), None)
    )


def _closed_over(function: Lifted, rate: float) -> Lifted:
    """Return the function with its first argument bound to `rate`, as one more array that it has closed over."""
    program, index = function.program, len(function.literals) + len(function.bound)
    inputs = list(program.jaxpr.invars)
    inputs.insert(index, inputs.pop(index + len(program.constants)))
    program = replace(program, jaxpr=program.jaxpr.replace(invars=inputs))
    return Lifted(function.literals, (*function.bound, np.array(rate)), program)
