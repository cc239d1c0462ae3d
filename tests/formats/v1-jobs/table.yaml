version: 1
input:
  path: clients.csv
  columns: [Größe, Besuche]
  id_column: Kunde
  weights: Gewicht
  nodata: -999
  separator: ";"
  decimal: ","
  encoding: windows-1252
  skip_rows: 1
  units_rows: 1
model: {n_clusters: [2, 3]}
curate: {duplicates: {threshold: 0.05}, sample: {n_rows: 3, export: true}}
evaluate: {reference: Art, checks: {ari: {min: 0.5}}}
output: {export: parquet, partition_by_cluster: true, carry: [Ort], n_nearest: 2, metrics_file: table.prom}
