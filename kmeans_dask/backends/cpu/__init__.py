"""The CPU device: vector code that Numba compiles. Every fast path is an exact filter.

Ways to bound a distance cheaply. Each derives its bound in the terms of `frame`.

The CPU's work on sparse rows. Its time follows their nonzero values.

Ways to label a chunk. All give the definition's labels; they differ in what they remember.
"""
