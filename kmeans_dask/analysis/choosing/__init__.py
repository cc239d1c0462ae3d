"""Choosing k: `selection` fits candidates, and the rest weigh the evidence for groups."""
