"""Bringing each group's rows together, through files in a folder that all the workers share.

A worker sorts a run of rows into buckets of groups, and writes it as one file. Whoever works on a
bucket then reads its stretch of every file. Only the files' indexes reach the client.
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

#: A thread holds its run as it came, joined and sorted; or two runs that it compares, as they were
#: read, joined and sorted.
_COPIES_OF_RUN = 6
#: Runs take at most this share of the memory limit. Longer ones make for fewer, longer reads.
_SHARE, _LEAST_RUN_BYTES, _MOST_RUN_BYTES = 1 / 4, 2**22, 2**29


def run_bytes(limit: int, threads: int) -> int:
    fitting = int(_SHARE * limit) // (threads * _COPIES_OF_RUN)
    return min(max(fitting, _LEAST_RUN_BYTES), _MOST_RUN_BYTES)


def shuffle_memory(n_bytes: int, threads: int) -> MemoryEstimate:
    return MemoryEstimate(threads * _COPIES_OF_RUN * n_bytes, "Regrouping the rows by cluster")


class Stretch(NamedTuple):
    """One bucket's records in one file."""

    path: str
    record: Any  #: Its NumPy type, with the fields `index`, `group` and `row`.
    start: int
    stop: int
    checksum: int

    @property
    def n_bytes(self) -> int:
        return (self.stop - self.start) * self.record.itemsize

    def read(self) -> Array:
        (fs, path), size = filesystem(self.path), self.record.itemsize
        data = b""
        with contextlib.suppress(FileNotFoundError):
            data = fs.cat_file(path, start=self.start * size, end=self.stop * size)
        if len(data) != self.n_bytes or zlib.crc32(data) != self.checksum:
            raise DataError(f"The scratch file {self.path} was lost or damaged. Try again.")
        return np.frombuffer(data, self.record)


class Run(NamedTuple):
    path: str
    record: Any
    edges: Array  #: Of the buckets, in records.
    checksums: Array

    def stretch(self, bucket: int) -> Stretch:
        start, stop = self.edges[bucket : bucket + 2].tolist()
        return Stretch(self.path, self.record, start, stop, self.checksums[bucket])


def stretches_of(bucket: int, runs: list[Run]) -> list[Stretch]:
    found = (run.stretch(bucket) for run in runs)
    return [stretch for stretch in found if stretch.n_bytes]


def make_scratch(parent: str) -> str:
    folder = f"{parent}/{scratch_name()}"
    fs, path = filesystem(folder)
    fs.makedirs(path, exist_ok=True)
    fs.pipe_file(f"{path}/mark", b"")  # An object store has no empty folders.
    return folder


def remove_scratch(folder: str) -> None:
    fs, path = filesystem(folder)
    with contextlib.suppress(FileNotFoundError):
        fs.rm(path, recursive=True)


@contextlib.contextmanager
def scratch_in(parent: str) -> Iterator[str]:
    folder = make_scratch(parent)
    try:
        yield folder
    finally:
        remove_scratch(folder)


@dataclass(frozen=True, eq=False)
class Regroup(Reduction[list[Run], list[Run]]):
    groups: PerRow
    n_buckets: int
    run_bytes: int
    folder: str

    def start(self, workspace: Workspace) -> Accumulator[list[Run]]:
        fs, path = filesystem(self.folder)
        if not fs.exists(f"{path}/mark"):
            raise SettingError(
                f"A worker cannot see {self.folder}. "
                "Give a folder or URL that all the workers share as `scratch`."
            )
        return _RunWriter(self, workspace)

    def merge(self, a: list[Run], b: list[Run]) -> list[Run]:
        return a + b

    def finish(self, partial: list[Run]) -> list[Run]:
        return partial

    def estimate_memory(self, load: Workload) -> MemoryEstimate:
        return shuffle_memory(self.run_bytes, load.threads)


class _RunWriter(Accumulator[list[Run]]):
    def __init__(self, reduction: Regroup, workspace: Workspace) -> None:
        self._reduction = reduction
        self._workspace = workspace
        self._waiting: list[Array] = []
        self._runs: list[Run] = []

    def add(self, chunk: Chunk) -> None:
        rows = chunk.rows
        fields = [("index", np.int64), ("group", np.int64), ("row", rows.dtype, rows.shape[1:])]
        records = np.empty(len(rows), fields)
        records["index"], records["row"] = chunk.indices, rows
        records["group"] = self._reduction.groups.of(chunk, self._workspace)
        self._waiting.append(records)
        # So a bucket that fills several runs can still be read a run's worth at a time.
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
        self._runs.append(Run(location, records.dtype, edges, np.array(checksums, np.uint32)))

    def result(self) -> list[Run]:
        if self._waiting:
            self._write()
        return self._runs
