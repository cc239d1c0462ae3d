"""Functions of fitted models: labels, scores, the choice of k, cluster numbers and plots."""
