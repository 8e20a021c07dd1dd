"""Checkpoints: what identifies a call, the files, and the runs that they hold."""
