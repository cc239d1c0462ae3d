# Land cover from a synthetic six-band scene, packed as uint16, with a corner of nodata.
#   kmeans-dask generate raster data/raster.zarr
input:
  path: ${DATA_ROOT:-../data}/raster.zarr
  feature_dim: band
model:
  n_clusters: [3, 4, 5, 6, 7, 8]   # the silhouette chooses
evaluate:
  reference: labels
output:
  path: ../runs
