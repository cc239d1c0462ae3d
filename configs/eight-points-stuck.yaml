# The same points from a poor start, which ends in a local optimum with inertia 45.8.
# Add `--set model.init=auto` to escape it.
#   kmeans-dask generate eight-points data/eight-points.zarr
input:
  path: ${DATA_ROOT:-../data}/eight-points.zarr
model:
  n_clusters: 3
  init: [[4, 9], [5, 8], [2, 10]]
output:
  path: ../runs
