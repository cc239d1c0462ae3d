"""Where rows come from and results go: arrays, Zarr, rasters and tables."""
