"""The `kmeans-dask` command: it runs k-means jobs from YAML files and keeps their results."""
