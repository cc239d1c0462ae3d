# A photo's 273,280 pixels, reduced to a palette of 16 colours.
#   kmeans-dask generate photo data/photo.zarr
input:
  path: ${DATA_ROOT:-../data}/photo.zarr
model:
  n_clusters: 16
output:
  path: ../runs
