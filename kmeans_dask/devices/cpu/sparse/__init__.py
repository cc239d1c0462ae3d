"""The CPU's work on sparse rows. Its time follows their nonzero values."""
