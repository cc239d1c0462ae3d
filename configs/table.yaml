# A nightly segmentation of the made-up customers in customers.csv.
input:
  path: customers.csv
  id_column: customer
  columns: [spend, visits, days_since_last]
  missing: skip               # a row with an empty cell gets the label -1
features:
  scale: standard             # the columns have different units
model:
  n_clusters: 3
  init: previous              # start from the last success
evaluate:
  checks:
    silhouette: {min: 0.3}
    smallest_share: {min: 0.05}
    drift: {max: 0.5}
output:
  path: ../runs
  export: csv
  keep_last: 14
schedule: {cron: "0 2 * * *", timezone: UTC}
