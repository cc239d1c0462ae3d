"""The CPU backend: SIMD code that Numba compiles, with the same results as the NumPy reference.

To label a row, a *filter* first bounds its distance to each centre in low precision. Where the
bounds prove which centre is nearest, that is the label. Otherwise the few centres that remain are
rechecked in float64. Each module imports only from those above it:

    compiler, simd   Numba's decorators and disk cache; vector instructions as LLVM IR
    rows             rows as raw bytes; checks of their values, checksums, random numbers, sorting
    distances, sums  compiled versions of the reference modules with the same names
    tiles            the filters' inner loops
    filters          the four filters, their error bounds, and the choice between them
    codebook         the centres, grouped and packed for a filter
    batch            the steps of a search on about a thousand rows, and the transposed filter
    strategies       Hamerly's, Yinyang's and Elkan's bounds, which skip rows and groups of centres
    neighbours       k-nearest, radius and inverted-list searches, and the search on samples
    backend          the classes that implement `backends.interface`
    sparse           the backend for sparse rows
"""
