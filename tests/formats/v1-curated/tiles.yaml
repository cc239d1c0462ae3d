input: {path: tiles, files_are: tiles, select: {y: [4099960, 4100000]}}
model: {n_clusters: 3}
output: {export: geotiff, report: false}
