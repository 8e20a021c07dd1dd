"""The exact solvers, and their two runners. Start reading at `methods/newton.py`, and then `rounds.py`."""
