"""Ways to bound a distance cheaply. Each derives its bound in the terms of `frame`."""
