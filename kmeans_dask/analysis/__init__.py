"""Functions of fitted models: labels, scores, the choice of k, cluster numbers and plots.

Curating rows with a fitted model: near-duplicates, and samples even over the clusters.

Choosing k: `selection` fits candidates, and the rest weigh the evidence for groups.

Labelling an input of many files, of which only the new and the changed ones are read.
"""
