version: 1
input: {path: scene.tif}
model: {n_clusters: 3}
output: {export: geotiff, report: false}
