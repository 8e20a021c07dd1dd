"""What a device can do. Nothing else asks one, and a device that is not known is taken to do only what all can."""

import functools
from typing import Any, NamedTuple

import jax

_FIRST_WITH_BFLOAT16 = 8  # NVIDIA's compute capability: for a T4 or a V100, such a product does not compile
# These spare a GPU's compiler its search among products.
_QUICK_TO_COMPILE: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}


class Hardware(NamedTuple):
    platform: str  # "cpu", "gpu", "tpu", or a plugin's own name
    memory: int | None = None  # in bytes, where the device says
    float64: bool = False
    bfloat16_products: bool = False

    def compiler_options(self, cpu_optimisation_level: int | None = None) -> dict[str, Any]:
        """Return the options with which to compile a program for the device."""
        if self.platform == "cpu" and cpu_optimisation_level is not None:
            return {"xla_backend_optimization_level": cpu_optimisation_level}
        return _QUICK_TO_COMPILE if self.platform == "gpu" and _xla_has_the_options() else {}


HOST = Hardware("cpu", float64=True)


def describe(device: Any = None) -> Hardware:
    """Return what `device` can do, or by default the first device of JAX's default back end."""
    device = device or jax.local_devices()[0]
    platform = device.platform
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]  # "7.5" for a T4; AMD's is a name
    recent_card = platform == "gpu" and major.isdecimal() and int(major) >= _FIRST_WITH_BFLOAT16
    return Hardware(
        platform,
        memory=_memory(device),
        float64=platform in ("cpu", "gpu"),
        bfloat16_products=platform == "tpu" or recent_card,
    )


def _memory(device: Any) -> int | None:
    try:
        return (device.memory_stats() or {}).get("bytes_limit")
    except jax.errors.JaxRuntimeError:  # a plugin need not implement it
        return None


@functools.cache
def _xla_has_the_options() -> bool:
    """Return whether this XLA accepts `_QUICK_TO_COMPILE`. They are debugging flags, which a release may drop."""
    try:
        jax.jit(lambda: 0).lower().compile(_QUICK_TO_COMPILE)
    except jax.errors.JaxRuntimeError:
        return False
    return True
