"""The exact solvers, which minimise the objective to a tolerance.

Start reading at `methods/newton.py` for one step, and at `rounds.py` for the loop. `planning.py` chooses the method,
`dispatch.py` is the entry, and `switching.py` changes the preconditioner during a fit.

Several fits can be solved side by side, and each is called a member. Shapes use M members, K outputs, N rows, D
features, P = D + 1 columns with the intercept, and Q = K P parameters. The gap is L - L*, the distance of the objective
L from its minimum.
"""
