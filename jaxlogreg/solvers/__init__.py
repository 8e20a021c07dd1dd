"""The solvers, and the one driver that steps them. Start reading at `newton.py`, and then `driver.py`."""
