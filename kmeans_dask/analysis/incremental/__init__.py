"""Labelling an input of many files, of which only the new and the changed ones are read."""
