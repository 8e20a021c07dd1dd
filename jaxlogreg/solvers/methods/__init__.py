"""One step of each exact method."""
