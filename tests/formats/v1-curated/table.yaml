date: 2027-01-01
input:
  path: [days]
  where: day > $date - INTERVAL 90 DAY and not cancelled
  columns: [a, b]
  id_column: id
  null_values: ["?"]
  missing: skip
model: {n_clusters: 3, sample_size: 40, min_improvement: 0.01}
curate:
  duplicates: {threshold: 0.001, keep: {max: quality}, n_probe: 2}
  exclude: {near: test-set.npy, threshold: 0.001}
  sample: {n_rows: 9, export: true}
  export: true
evaluate: {reference: kind}
output: {export: csv, examples: [kind], escape_formulas: false, report: false}
