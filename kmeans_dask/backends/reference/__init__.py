"""The reference implementation in plain NumPy, which defines every result to the last bit."""
