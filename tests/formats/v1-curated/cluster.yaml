input: {path: events, format: delta, version: 12}
model: {n_clusters: 3}
curate: {duplicates: {threshold: 0.1, keep: {min: created}}}
compute: {cluster: {kind: slurm, options: {cores: 16, memory: 64GB}}, workers: 10}
