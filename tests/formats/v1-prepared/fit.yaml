version: 1
input: {path: days, id_column: client, columns: [spend, visits, region]}
features: {impute: median, log: [spend], one_hot: [region], scale: robust, column_weights: {spend: 2}, pca: 3}
model: {n_clusters: 3}
curate: {sample: {n_rows: 3, export: true}}
evaluate: {checks: {n_rows: {min: 8}, row_change: {max: 0.1}, feature_drift: {max: 0.5}, inertia_ratio: {max: 1.5}}}
output: {export: parquet, keep_last: 1, report: false}
