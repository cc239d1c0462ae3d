version: 1
input: {path: days, id_column: client}
model: {path: runs/fit}
output: {incremental: true, export: csv, report: false}
