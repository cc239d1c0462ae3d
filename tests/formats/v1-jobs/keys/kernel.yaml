input: {path: /data/cube.zarr, array: heat, feature_dim: [lat, lon], absent_chunks: fill}
features:
  nystroem: {kernel: polynomial, n_components: 20, gamma: 0.5, degree: 2, coef0: 2, landmarks: kmeans}
model: {n_clusters: 2, init: [[0, 1], [2, 3]]}
