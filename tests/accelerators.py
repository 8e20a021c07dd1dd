"""A CPU that stands in for an accelerator, and a meter on the bus between them. Neither says anything about time."""

import contextlib
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np

from jaxlogreg.runtime import costs, hardware, programs

forget_programs = programs._program.cache_clear

# What each says of itself. The package's own `describe` reads these, as it would a real device.
DEVICES = {
    "gpu": {"platform": "gpu", "compute_capability": "9.0"},
    "old gpu": {"platform": "gpu", "compute_capability": "7.5"},
    "amd gpu": {"platform": "gpu", "compute_capability": "gfx942"},
    "tpu": {"platform": "tpu"},
    "unknown": {"platform": "METAL"},
}


@contextlib.contextmanager
def pretended(kind, memory=80 * 10**9):
    """Even small work goes to the device, and a product whose precision is not stated is rounded as on a TPU."""
    described = hardware.describe(SimpleNamespace(**DEVICES[kind], memory_stats=lambda: {"bytes_limit": memory}))
    forget_programs()  # which were compiled with another device's options
    with (
        mock.patch.object(hardware, "describe", lambda device=None: described),
        mock.patch.object(costs, "SECONDS_WORTH_COMPILING", 0),
    ):
        jax.config.update("jax_default_matmul_precision", "BF16_BF16_F32")  # for all threads
        try:
            yield
        finally:
            jax.config.update("jax_default_matmul_precision", None)
            forget_programs()


@dataclass
class Traffic:
    sent: int = 0  # bytes
    fetched: int = 0
    waits: int = 0  # fetches that follow a launch
    launches: int = 0
    busy: bool = False

    def send(self, tree):
        self.sent += sum(leaf.nbytes for leaf in jax.tree.leaves(tree) if isinstance(leaf, np.ndarray))

    def fetch(self, array):
        self.fetched, self.waits, self.busy = self.fetched + array.nbytes, self.waits + self.busy, False


@contextlib.contextmanager
def metered():
    """It watches JAX's and NumPy's own functions, and so also sees a crossing that the package did not mean."""
    traffic, array_type = Traffic(), type(jax.numpy.zeros(1))
    jit, device_put, value = jax.jit, jax.device_put, array_type._value

    def counting_jit(*args, **options):
        def launch(*arguments, **keywords):
            if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments)):
                traffic.send(arguments)
                traffic.launches, traffic.busy = traffic.launches + 1, True
            return program(*arguments, **keywords)

        program = jit(*args, **options)
        return launch

    def counting_put(tree, *args, **options):
        traffic.send(tree)
        return device_put(tree, *args, **options)

    def counting(convert):
        def converted(given, *args, **options):
            for part in given if isinstance(given, list | tuple) else [given]:
                if type(part) is array_type:
                    traffic.fetch(part)
            return convert(given, *args, **options)

        return converted

    forget_programs()
    with (
        mock.patch.multiple(jax, jit=counting_jit, device_put=counting_put),
        mock.patch.multiple(np, **{name: counting(getattr(np, name)) for name in ("asarray", "array", "concatenate")}),
        mock.patch.object(array_type, "_value", property(lambda self: traffic.fetch(self) or value.__get__(self))),
    ):
        yield traffic
    forget_programs()
