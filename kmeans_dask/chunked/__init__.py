"""Rows in chunks, and the one map-reduce that serves every pass over them."""
