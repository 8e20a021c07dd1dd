"""The splits of the rows that the fits of a sweep train on: folds, resamples and targets."""
