"""Lloyd, starts and mini-batches, as passes over a view. They never print or save."""
