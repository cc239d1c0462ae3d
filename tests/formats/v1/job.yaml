version: 1
input: {path: points.csv, id_column: name}
model: {n_clusters: 3, init: previous}
output: {export: csv, report: false}
