"""The algorithms that find centres. They never print or save.

`fit.py` runs a whole fit. `lloyd.py` has the `Solver` interface, and the one loop with its stopping
rule. `minibatch.py`, `tree.py` and `balanced.py` have the other solvers.
"""
