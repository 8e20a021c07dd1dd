"""Training runs: many cheap steps of an optimiser, compiled. Start at `step.py`, and then read `loop.py`."""
