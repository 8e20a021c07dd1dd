"""Checks of the keywords that are one number or one flag. A traced one passes, since its value is not known."""

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import jax
import numpy as np

from jaxlogreg.arrays import is_traced


def as_seed(seed: Any) -> Any:
    """Return a JAX key, of either style, as a whole number that it determines. Any other seed is left as it is."""
    if not hasattr(seed, "dtype"):
        return seed
    if not (jax.numpy.issubdtype(seed.dtype, jax.dtypes.prng_key) or (seed.dtype, seed.shape) == (np.uint32, (2,))):
        return seed
    drawn = jax.random.randint(seed, (), 0, 2**31 - 1, np.int32)
    return drawn if is_traced(drawn) else int(drawn)


def check_number(name: str, value: Any, wanted: str, is_allowed: Callable[[Any], bool], kind: type = Real) -> None:
    if type(value) in (int, bool) and is_allowed(value):  # the usual case, which needs none of the slower checks
        return
    if not (
        is_traced(value) or (np.ndim(value) == 0 and isinstance(np.asarray(value).item(), kind) and is_allowed(value))
    ):
        raise ValueError(f"{name} must be {wanted}, but is {value!r}")


def check_count(name: str, value: Any, least: int, optional: bool = False) -> None:
    if not (optional and value is None):
        wanted = f"a whole number from {least} to 2**31 - 1"
        check_number(name, value, wanted, lambda count: least <= count < 2**31, Integral)


def check_flag(name: str, value: Any) -> None:
    if value not in (False, True):
        raise ValueError(f"{name} must be True or False, but is {value!r}")
