version: 1
name: nightly
seed: 7
input:
  path: /data/days/*.txt
  format: csv
  columns: [spend, visits, region]
  id_column: client
  weights: weight
  missing: skip
  nodata: -999
  chunk_rows: 1000
  fingerprint: content
  separator: tab
  decimal: ","
  thousands: "."
  encoding: latin-1
  skip_rows: 2
  header: true
  units_rows: 1
features: {impute: mean, log: [spend], one_hot: [region], scale: robust, column_weights: {visits: 2}, pca: 2}
model: {n_clusters: auto, algorithm: minibatch, metric: cosine, init: previous, n_init: 2, max_iter: 50, tol: 0.001, batch_size: 64, previous: /data/runs/earlier}
curate: {duplicates: {threshold: 0.1}, sample: {n_rows: 10, export: true}}
evaluate:
  reference: segment
  checks:
    silhouette: {min: 0, max: 1}
    calinski_harabasz: {min: 0, max: 1}
    davies_bouldin: {min: 0, max: 1}
    inertia: {min: 0, max: 1}
    ari: {min: 0, max: 1}
    nmi: {min: 0, max: 1}
    smallest_cluster: {min: 0, max: 1}
    smallest_share: {min: 0, max: 1}
    skipped_share: {min: 0, max: 1}
    drift: {min: 0, max: 1}
    share_drift: {min: 0, max: 1}
    changed_share: {min: 0, max: 1}
    n_rows: {min: 0, max: 1}
    row_change: {min: 0, max: 1}
    feature_drift: {min: 0, max: 1}
    inertia_ratio: {min: 0, max: 1}
output: {path: "s3://bucket/runs", report: false, export: csv, carry: [day], partition_by_cluster: true, n_nearest: 2, keep_last: 3, metrics_file: /data/job.prom}
compute: {scheduler: "tcp://127.0.0.1:8786", workers: 2, memory_limit: 4GB, spill: /data/spill, spill_limit: 10GB, timeout: 30}
schedule: {cron: 0 2 * * *, timezone: UTC}
