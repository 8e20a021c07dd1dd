"""The pure functions of arrays, for `jit`, `vmap` and `grad`. Start with `loss.py`."""
