# 1,797 handwritten digits of 8 × 8 pixels, compared with their true labels.
#   kmeans-dask generate digits data/digits.zarr
input:
  path: ${DATA_ROOT:-../data}/digits.zarr
model:
  n_clusters: 10
evaluate:
  reference: labels           # an array beside the points
  checks:
    ari: {min: 0.6}
output:
  path: ../runs
