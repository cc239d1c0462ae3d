"""The engine: it runs reductions over the rows of an input, and knows nothing of k-means.

An input is read in blocks. Each block is cut into chunks, and consecutive chunks form a partition,
which one thread works through. A scan is one trip through all the partitions:

    Points.run_together     points.py       asks for the results of some reductions
    Executor.partials       executor.py     fuses them into a scan, and reserves its memory
    Partition.run           executor.py     runs on a thread, or on a Dask worker (cluster.py)
    ChunkCache.chunks       cache.py        takes each chunk from memory, the disk or the input
    Accumulator.add         reductions.py   works on the chunk

The partitions' partial results are then merged. Merging is exact, so a result never depends on the
chunks, the threads or the workers. Everything that a partition keeps is a cache, so any task may
run twice.
"""
