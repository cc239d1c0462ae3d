"""A shuffle that brings each group's rows together, through a folder that all workers share.

Each group, such as a cluster, belongs to one bucket. A worker collects rows, sorts them by bucket,
and writes them as one run file. The task for a bucket then reads that bucket's segment of every run
file. Only the files' indexes reach the client. Rows travel as records of a structured NumPy type.
"""

import contextlib
import math
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.engine import chunks, config, memory
from kmeans_dask.engine.reductions import Accumulator, Reduction, Workspace
from kmeans_dask.errors import DataError, SettingError
from kmeans_dask.io.atomic import scratch_name
from kmeans_dask.io.filesystems import filesystem, is_url

#: A thread holds a run file's rows three times: as they came, concatenated and sorted. When it
#: compares two runs, it holds both in those three forms.
_COPIES_OF_RUN = 6
#: Runs take at most this fraction of the memory limit. Larger runs give fewer and longer reads.
_MEMORY_FRACTION, _LEAST_RUN_BYTES, _MOST_RUN_BYTES = 1 / 4, 2**22, 2**29
#: On a disk, runs are just large enough to give each bucket about this much. Small runs reuse
#: their memory, which is several times quicker than touching new pages.
_SEGMENT_BYTES = 2**19


def run_bytes(n_bytes: int, limit: int, threads: int, folder: str) -> int:
    """Return how many bytes of rows a thread collects before it writes them to one scratch file.

    `n_bytes` is the size of all the rows, `limit` is the process's memory limit in bytes, and
    `threads` its number of threads. The files go under `folder`.
    """
    fitting = int(_MEMORY_FRACTION * limit) // (threads * _COPIES_OF_RUN)
    enough = fitting if is_url(folder) else math.isqrt(n_bytes * _SEGMENT_BYTES)
    return min(max(min(fitting, enough), _LEAST_RUN_BYTES), _MOST_RUN_BYTES)


def _checksum(data: bytes | Array) -> int:
    return config.current_backend().checksum(np.frombuffer(data, np.uint8))


class RunSegment(NamedTuple):
    """The part of one scratch file of a shuffle that holds the rows of one bucket.

    A bucket is a set of groups, such as clusters, whose rows one task reads back together.
    """

    path: str
    record: Any  #: The NumPy type of a record.
    start: int  #: The number of the bucket's first record in the file.
    stop: int
    checksum: int

    @property
    def n_bytes(self) -> int:
        return (self.stop - self.start) * self.record.itemsize

    def read(self) -> Array:
        """Return the records, or raise `DataError` if the file was lost or damaged."""
        (fs, path), size = filesystem(self.path), self.record.itemsize
        with contextlib.suppress(FileNotFoundError):
            data = fs.cat_file(path, start=self.start * size, end=self.stop * size)
            if len(data) == self.n_bytes and _checksum(data) == self.checksum:
                return np.frombuffer(data, self.record)
        raise DataError(f"The scratch file {self.path} was lost or damaged. Try again.")


class RunFile(NamedTuple):
    """The index of one scratch file of a shuffle: where each bucket's rows lie in it.

    A bucket is a set of groups, such as clusters, whose rows one task reads back together.
    """

    path: str
    record: Any  #: The NumPy type of a record.
    edges: Array  #: The number of each bucket's first record, and then the number of records.
    checksums: Array  #: The checksum of each bucket's records.


def bucket_segments(bucket: int, runs: list[RunFile]) -> list[RunSegment]:
    """Return where one bucket's rows lie in the scratch files `runs` that `Regroup` wrote.

    `bucket` is a group's number, such as a cluster label, modulo the number of buckets. A file
    without any of its rows is left out.
    """
    return [
        RunSegment(path, record, int(edges[bucket]), int(edges[bucket + 1]), int(checksums[bucket]))
        for path, record, edges, checksums in runs
        if edges[bucket] < edges[bucket + 1]
    ]


def joined(records: list[Array]) -> Array:
    """Concatenate records as plain bytes, which is many times quicker than field by field."""
    return np.concatenate([own.view(np.uint8) for own in records]).view(records[0].dtype)


def write_run(records: Array, buckets: Array, n_buckets: int, folder: str) -> RunFile:
    """Write records, sorted by their `buckets`, to a new scratch file. Return its index."""
    records = records.take(np.argsort(buckets, kind="stable"))
    edges = np.append(0, np.bincount(buckets, minlength=n_buckets).cumsum())
    data = records.view(np.uint8)
    checksums = [_checksum(part) for part in np.split(data, edges[1:-1] * records.itemsize)]
    fs, path = filesystem(location := f"{folder}/{uuid.uuid4().hex}")  # A task may run twice.
    fs.pipe_file(path, data.tobytes() if is_url(location) else data.data)
    return RunFile(location, records.dtype, edges, np.array(checksums, np.uint64))


def make_scratch(parent: str) -> str:
    """Create a new folder under `parent` for a shuffle's files, and return its path or URL.

    It holds an empty file named `mark`, by which workers check that they can see the folder.
    """
    folder = f"{parent}/{scratch_name()}"
    fs, path = filesystem(folder)
    fs.makedirs(path, exist_ok=True)
    fs.pipe_file(f"{path}/mark", b"")  # An object store has no empty folders.
    return folder


def remove_scratch(folder: str) -> None:
    """Delete a folder that `make_scratch` created, with all its files, if it still exists."""
    fs, path = filesystem(folder)
    with contextlib.suppress(FileNotFoundError):
        fs.rm(path, recursive=True)


@contextlib.contextmanager
def scratch_in(parent: str) -> Iterator[str]:
    """Provide a new scratch folder under `parent`, and delete it after the `with` block."""
    folder = make_scratch(parent)
    try:
        yield folder
    finally:
        remove_scratch(folder)


@dataclass(frozen=True, eq=False)
class Regroup(Reduction[list[RunFile], list[RunFile]]):
    """A reduction that writes every row to scratch files, so that rows can be read back by group.

    Each file goes into `folder`, holds about `run_bytes` of rows, and is sorted by bucket: a row's
    group, such as its cluster, modulo `n_buckets`. The result lists each file, with the position of
    each bucket in it.
    """

    #: Returns a chunk's records, each with its `group`. A row may go to several groups.
    records_of: Callable[[chunks.Chunk, Workspace], Array]
    n_buckets: int
    run_bytes: int
    folder: str  #: A folder from `make_scratch`.

    def start(self, workspace: Workspace) -> Accumulator[list[RunFile]]:
        fs, path = filesystem(self.folder)
        if not fs.exists(f"{path}/mark"):
            raise SettingError(
                f"A worker cannot see {self.folder}. "
                "Give a folder or URL that all the workers share as `scratch`."
            )
        waiting, runs = list[Array](), list[RunFile]()

        def add(chunk: chunks.Chunk) -> None:
            waiting.append(self.records_of(chunk, workspace))
            # No segment is larger than a run, so even a huge bucket can be read in bounded pieces.
            if sum(records.nbytes for records in waiting) >= self.run_bytes:
                flush()

        def flush() -> list[RunFile]:
            if waiting:
                records, count = joined(waiting), self.n_buckets
                waiting.clear()
                runs.append(write_run(records, records["group"] % count, count, self.folder))
            return runs

        return Accumulator(add, flush)

    def estimate_memory(self, workload: memory.Workload) -> memory.MemoryEstimate:
        n_bytes = workload.threads * _COPIES_OF_RUN * self.run_bytes
        return memory.MemoryEstimate(n_bytes, "Regrouping the rows by cluster")
