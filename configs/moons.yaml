# Two interlocking moons, which plain k-means cannot separate.
# Add `--set features.nystroem=null` to see it fail.
#   kmeans-dask generate moons data/moons.zarr
input:
  path: ${DATA_ROOT:-../data}/moons.zarr
features:
  nystroem: {kernel: adaptive}
model:
  n_clusters: 2
evaluate:
  reference: labels
output:
  path: ../runs
