version: 1
input: {path: points.npy}
model: {n_clusters: 3, init: [[2, 10], [5, 8], [2, 5]]}
output: {report: false}
