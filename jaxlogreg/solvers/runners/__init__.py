"""Where an exact fit's loop runs: in Python on the host, or compiled on a device."""
