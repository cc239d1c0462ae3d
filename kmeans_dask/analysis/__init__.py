"""Work with fitted models: labels, scores, drift, cluster matching, curation, plots, choosing k."""
