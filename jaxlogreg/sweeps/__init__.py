"""Many fits at once, which all read the same blocks of X. Start at `sweep.py`."""
