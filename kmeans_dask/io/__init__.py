"""Where rows come from and results go. It knows nothing of clustering.

What we write: Zarr groups, converted tables, exported labels and example data.
"""
