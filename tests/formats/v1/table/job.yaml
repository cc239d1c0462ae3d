version: 1
seed: 5
input: {path: clients.csv, id_column: client, weights: weight}
features: {scale: standard}
model: {n_clusters: 3}
output: {report: false, export: parquet}
