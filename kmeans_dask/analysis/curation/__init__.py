"""Curating rows with a fitted model: near-duplicates, and samples even over the clusters."""
