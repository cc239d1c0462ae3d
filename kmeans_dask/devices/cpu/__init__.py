"""The CPU device: vector code that Numba compiles. Every fast path is an exact filter."""
