"""Passes over chunks of rows, and where they run. It knows nothing of k-means."""
