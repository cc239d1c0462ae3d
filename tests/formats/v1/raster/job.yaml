version: 1
seed: 5
input: {path: scene.zarr}
model: {n_clusters: 3}
output: {report: false}
