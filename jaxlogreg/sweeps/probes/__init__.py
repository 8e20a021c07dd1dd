"""`sweep_many`: a sweep for each pair of a set of features and a target, as in a study of linear probes.

The whole is a `Sweeps`. A `Study`, here as elsewhere in `sweeps/`, is one sweep that is ready to be fitted.
"""
