"""`sweep_many`: a sweep for each pair of a set of features and a target, as in a study of linear probes."""
