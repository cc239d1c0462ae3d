input: {path: /data/points.npy}
features: {nystroem: {}}
model: {n_clusters: 2}
evaluate: {checks: {eigengap: {min: 0.1}}}
