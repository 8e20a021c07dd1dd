"""Batches of fits: the one solver under `vmap`, with every member reading the same blocks of X."""
