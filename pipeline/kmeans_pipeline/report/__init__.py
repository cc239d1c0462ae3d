"""A run's report.html, which is one page that loads no other file, and its clusters.csv."""
