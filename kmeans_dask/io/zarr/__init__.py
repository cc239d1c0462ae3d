"""Reading and writing Zarr stores, with the conventions that xarray adds to them."""
