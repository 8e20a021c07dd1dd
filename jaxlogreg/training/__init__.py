"""Training runs: many cheap steps of an optimiser, compiled. Start at `step.py`."""
