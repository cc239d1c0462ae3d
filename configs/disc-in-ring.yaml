# A disc inside a ring, which plain k-means cannot separate.
# Add `--set features.nystroem=null` to see it fail.
#   kmeans-dask generate disc-in-ring data/disc-in-ring.zarr
input:
  path: ${DATA_ROOT:-../data}/disc-in-ring.zarr
features:
  nystroem: {kernel: adaptive}
model:
  n_clusters: 2
evaluate:
  reference: labels
output:
  path: ../runs
