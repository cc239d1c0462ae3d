"""A shuffle that brings each group's rows together, through a folder that all workers share.

Each group, such as a cluster, belongs to one bucket. A worker collects rows, sorts them by bucket,
and writes them as one run file. The task for a bucket then reads that bucket's segment of every run
file. Only the files' indexes reach the client.
"""

import contextlib
import uuid
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.engine.chunks import Chunk
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.reductions import Accumulator, Reduction, Workspace
from kmeans_dask.engine.row_results import PerRow
from kmeans_dask.errors import DataError, SettingError
from kmeans_dask.io.atomic import scratch_name
from kmeans_dask.io.filesystems import filesystem

#: A thread holds a run file's rows three times: as they came, concatenated and sorted. When it
#: compares two runs, it holds both in those three forms.
_COPIES_OF_RUN = 6
#: Runs take at most this fraction of the memory limit. Larger runs give fewer and longer reads.
_MEMORY_FRACTION, _LEAST_RUN_BYTES, _MOST_RUN_BYTES = 1 / 4, 2**22, 2**29


def run_bytes(limit: int, threads: int) -> int:
    """Return how many bytes of rows a thread collects before it writes them to one scratch file.

    `limit` is the process's memory limit in bytes, and `threads` its number of threads.
    """
    fitting = int(_MEMORY_FRACTION * limit) // (threads * _COPIES_OF_RUN)
    return min(max(fitting, _LEAST_RUN_BYTES), _MOST_RUN_BYTES)


class RunSegment(NamedTuple):
    """The part of one scratch file of a shuffle that holds the rows of one bucket.

    A bucket is a set of groups, such as clusters, whose rows one task reads back together.
    """

    path: str
    record: Any  #: The NumPy type of a record, with the fields `index`, `group` and `row`.
    start: int  #: The number of the bucket's first record in the file.
    stop: int
    checksum: int

    @property
    def n_bytes(self) -> int:
        return (self.stop - self.start) * self.record.itemsize

    def read(self) -> Array:
        """Return the rows as a structured array with the fields `index`, `group` and `row`.

        Raise `DataError` if the file was lost or damaged.
        """
        (fs, path), size = filesystem(self.path), self.record.itemsize
        data = b""
        with contextlib.suppress(FileNotFoundError):
            data = fs.cat_file(path, start=self.start * size, end=self.stop * size)
        if len(data) != self.n_bytes or zlib.crc32(data) != self.checksum:
            raise DataError(f"The scratch file {self.path} was lost or damaged. Try again.")
        return np.frombuffer(data, self.record)


class RunFile(NamedTuple):
    """The index of one scratch file of a shuffle: where each bucket's rows lie in it.

    A bucket is a set of groups, such as clusters, whose rows one task reads back together.
    """

    path: str
    record: Any  #: The NumPy type of a record.
    edges: Array  #: The number of each bucket's first record, and then the number of records.
    checksums: Array  #: The CRC-32 of each bucket's records.


def bucket_segments(bucket: int, runs: list[RunFile]) -> list[RunSegment]:
    """Return where one bucket's rows lie in the scratch files `runs` that `Regroup` wrote.

    `bucket` is a group's number, such as a cluster label, modulo the number of buckets. A file
    without any of its rows is left out.
    """
    segments = []
    for run in runs:
        start, stop = run.edges[bucket : bucket + 2].tolist()
        if start < stop:
            segments.append(RunSegment(run.path, run.record, start, stop, run.checksums[bucket]))
    return segments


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

    groups: PerRow  #: Gives each row's group. Its bucket is the group modulo `n_buckets`.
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
        return _RunWriter(self, workspace)

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        n_bytes = workload.threads * _COPIES_OF_RUN * self.run_bytes
        return MemoryEstimate(n_bytes, "Regrouping the rows by cluster")


class _RunWriter(Accumulator[list[RunFile]]):
    """Collects a partition's rows for `Regroup`, and writes them to scratch files.

    It writes a file, sorted by bucket, whenever it has `Regroup.run_bytes` of rows, and at the end.
    """

    def __init__(self, reduction: Regroup, workspace: Workspace) -> None:
        self._reduction = reduction
        self._workspace = workspace
        self._waiting: list[Array] = []
        self._runs: list[RunFile] = []

    def add(self, chunk: Chunk) -> None:
        rows = chunk.rows
        fields = [("index", np.int64), ("group", np.int64), ("row", rows.dtype, rows.shape[1:])]
        records = np.empty(len(rows), fields)
        records["index"], records["row"] = chunk.indices, rows
        records["group"] = self._reduction.groups.of(chunk, self._workspace)
        self._waiting.append(records)
        # No segment is larger than a run, so even a huge bucket can be read in bounded pieces.
        if sum(waiting.nbytes for waiting in self._waiting) >= self._reduction.run_bytes:
            self._write()

    def _write(self) -> None:
        records, self._waiting = np.concatenate(self._waiting), []
        buckets = records["group"] % self._reduction.n_buckets
        records = records.take(np.argsort(buckets, kind="stable"))
        edges = np.append(0, np.bincount(buckets, minlength=self._reduction.n_buckets).cumsum())
        checksums = [zlib.crc32(part.tobytes()) for part in np.split(records, edges[1:-1])]
        location = f"{self._reduction.folder}/{uuid.uuid4().hex}"  # A task may run twice.
        fs, path = filesystem(location)
        fs.pipe_file(path, records.tobytes())
        self._runs.append(RunFile(location, records.dtype, edges, np.array(checksums, np.uint32)))

    def result(self) -> list[RunFile]:
        if self._waiting:
            self._write()
        return self._runs
