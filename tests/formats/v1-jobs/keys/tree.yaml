input: {path: /data/points.npy}
model: {n_clusters: 8, algorithm: hierarchical, branching: 2, n_probe: 2}
