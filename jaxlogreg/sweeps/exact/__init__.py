"""Sweeps of exact fits, which are solved along a path of penalties. Start at `path.py`."""
