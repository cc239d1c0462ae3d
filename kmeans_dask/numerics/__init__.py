"""Per-chunk compiled code: NumPy in, NumPy out, and no Dask."""
