# Eight points, small enough to follow by hand. This start reaches the best clustering,
# with inertia 43/3. The report's slider shows each iteration.
#   kmeans-dask generate eight-points data/eight-points.zarr
input:
  path: ${DATA_ROOT:-../data}/eight-points.zarr
model:
  n_clusters: 3
  init: [[2, 10], [5, 8], [2, 5]]
output:
  path: ../runs
