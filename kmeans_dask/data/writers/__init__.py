"""What we write: Zarr groups, converted tables, exported labels and example data."""
