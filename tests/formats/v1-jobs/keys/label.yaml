input: {path: /data/days/*.parquet}
model: {path: /data/runs/nightly}
output: {incremental: true}
