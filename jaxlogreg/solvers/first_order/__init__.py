"""Solvers that follow an update rule: from zero, on the objective as it stands, in full batches or minibatches."""
