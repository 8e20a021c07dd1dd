"""What a device can do. Nothing else asks one, and a device that is not known is taken to do only what all can."""

import functools
from typing import Any, NamedTuple

import jax

_FIRST_WITH_BFLOAT16 = 8  # NVIDIA's compute capability: for a T4 or a V100, such a product does not compile
# These save a GPU's compiler its search among kernels for each product, which takes seconds.
_QUICK_TO_COMPILE: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}


class Effort(NamedTuple):
    """How hard the compiler works on a program."""

    cpu_level: int | None = None  # LLVM's, from 0 to XLA's usual 3
    tunes_products: bool = False  # whether a GPU tries several kernels for each product, as it does under a plain `jit`


USUAL_EFFORT = Effort()


class Hardware(NamedTuple):
    platform: str  # "cpu", "gpu", "tpu", or a plugin's own name
    memory: int | None = None  # in bytes, where the device says
    float64: bool = False
    bfloat16_products: bool = False

    def compiler_options(self, effort: Effort = USUAL_EFFORT) -> dict[str, Any]:
        """Return the options with which to compile a program for the device."""
        if self.platform == "cpu" and effort.cpu_level is not None:
            return {"xla_backend_optimization_level": effort.cpu_level}
        is_quick = self.platform == "gpu" and not effort.tunes_products
        return _QUICK_TO_COMPILE if is_quick and _xla_has_the_options() else {}


HOST = Hardware("cpu", float64=True)


def describe(device: Any = None) -> Hardware:
    """Return what `device` can do, or by default the first device of JAX's default back end."""
    device = device or jax.local_devices()[0]
    platform = device.platform
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]  # "7.5" for a T4; AMD's is a name
    recent_card = platform == "gpu" and major.isdecimal() and int(major) >= _FIRST_WITH_BFLOAT16
    return Hardware(
        platform,
        memory=_memory_stats(device).get("bytes_limit"),
        float64=platform in ("cpu", "gpu"),
        bfloat16_products=platform == "tpu" or recent_card,
    )


def bytes_in_use(device: Any) -> int:
    """Return how much of the device's memory JAX's arrays hold at this moment."""
    return _memory_stats(device).get("bytes_in_use", 0)


def _memory_stats(device: Any) -> dict[str, int]:
    try:
        return device.memory_stats() or {}
    except jax.errors.JaxRuntimeError:  # a plugin need not implement it
        return {}


@functools.cache
def _xla_has_the_options() -> bool:
    """Return whether this XLA accepts `_QUICK_TO_COMPILE`. They are debugging flags, which a release may drop."""
    try:
        jax.jit(lambda: 0).lower().compile(_QUICK_TO_COMPILE)
    except jax.errors.JaxRuntimeError:
        return False
    return True
