#!/bin/sh
# Small jobs that between them compile the vector code for this CPU.
set -eu
folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT
cd "$folder"

kmeans-dask generate blobs narrow.zarr --rows 30000 --features 4
kmeans-dask generate blobs wide.zarr --rows 30000 --features 128
echo '{input: {path: narrow.zarr}, model: {n_clusters: 8, max_iter: 10}}' > job.yaml
run() { kmeans-dask run job.yaml --quiet "$@"; }

run --set model.n_clusters=auto --set 'features={impute: median, log: [0], scale: robust, pca: 3}'
run --set 'features.nystroem={}'
run --set model.metric=manhattan
run --set model.algorithm=minibatch
run --set model.algorithm=balanced
run --set 'input.path=wide.zarr' --set 'model={n_clusters: 300, metric: cosine}' \
    --set curate.duplicates.threshold=0.01 --set output.n_nearest=2
run --set 'input.path=wide.zarr' --set 'model={n_clusters: 300, algorithm: hierarchical}'
python -c 'import kmeans_dask, scipy.sparse as s; kmeans_dask.KMeans(4).fit(s.random(500, 300, 0.05, "csr"))'
