"""The definitions of every result, in plain NumPy: distances, exact sums and random draws."""
