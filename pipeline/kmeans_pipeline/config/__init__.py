"""Job files: the keys that they may hold, and the code that reads and validates them."""
