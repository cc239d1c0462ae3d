"""Reading inputs and writing results. This package knows nothing of clustering.

To open an input, `listing` finds its files, `manifest` records them, a module in `formats`
describes its rows as a `Source`, and `opening` returns a `Dataset`. `atomic` writes every result.
"""
