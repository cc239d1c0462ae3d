input: {path: /data/points.npy}
model: {n_clusters: 8, algorithm: balanced, size_min: 2, size_max: 9}
