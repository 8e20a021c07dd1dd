"""Training runs: many cheap steps of an optimiser, compiled. Start at `step.py`, and then read `loop.py`.

A run is one fit: one setting on one variant of the rows. A variant has the row weights or the labels of a fold, a
resample or a target (`data/variant.py`). The work is divided among runs, and among steps:

    group    the runs that differ only in numbers, and so can share a compiled program
    slice    as many of a group's runs as one call of that program takes; they are one `vmap`

    segment  the steps that one call of the program takes; the host evaluates and observes the runs after each
    part     one `scan` within a segment; the parameters are saved after each part
"""
