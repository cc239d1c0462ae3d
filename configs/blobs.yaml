# More rows than the memory limit holds, so part of them streams from the store.
#   kmeans-dask generate blobs data/blobs.zarr --rows 20000000 --features 16 --clusters 50
input:
  path: ${DATA_ROOT:-../data}/blobs.zarr
model:
  n_clusters: 50
evaluate:
  reference: labels
output:
  path: ../runs
  keep_last: 3
compute:
  scheduler: threads          # or local, or tcp://127.0.0.1:8786 after `make cluster`
  workers: 2
  memory_limit: 1GB
