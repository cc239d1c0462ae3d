"""The steps of a run, each a thin layer over the library."""
