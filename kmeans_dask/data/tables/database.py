"""A DuckDB connection that keeps to the memory limit, and text made safe for its queries."""

import contextlib
import glob
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import dask
import duckdb
from dask.system import CPU_COUNT
from dask.utils import format_bytes, parse_bytes

from kmeans_dask.data.cgroups import available_memory
from kmeans_dask.errors import MemoryLimitError
from kmeans_dask.exact.arrays import ceil_div
from kmeans_dask.locations import filesystem, is_url

#: Python with its libraries loaded.
_BASELINE = 300 * 2**20
#: DuckDB's share of the rest. It does not count all it takes, and its rows pass through Python.
_SHARE = 0.5
#: A small table needs the least. More than the most makes no table quicker.
_LEAST_MEMORY, _MOST_MEMORY = 2**26, 2**32
#: Each thread holds buffers of its own.
_MEMORY_PER_THREAD, _MEMORY_PER_COLUMN, _MOST_THREADS = 2**27, 2**17, 4
#: A query takes up to a megabyte for each column: for its pages, or for the steps of its parsing.
BAND_COLUMNS, _MEMORY_PER_BAND = 256, 2**28
#: DuckDB's own size for a buffer of text. A line must fit in one, and several are in use at once.
_TEXT_BUFFER, _TEXT_BUFFERS = 32_000_000, 8


class Database:
    def __init__(self, connection: Any, folder: str, memory: int) -> None:
        self.connection = connection
        self.folder = folder  #: For temporary files.
        self.memory = memory
        self.longest_line = min(_TEXT_BUFFER, memory // _TEXT_BUFFERS)
        self._threads = min(CPU_COUNT, _MOST_THREADS)
        self._band = BAND_COLUMNS * max(1, memory // _MEMORY_PER_BAND)
        self.execute(f"SET memory_limit = '{memory}B'")
        self.expect_columns(0)
        self.execute(f"SET streaming_buffer_size = '{self.longest_line}B'")
        self.execute("SET enable_progress_bar = false; SET disable_parquet_prefetching = true")

    def execute(self, query: str) -> Any:
        return self.connection.execute(query)

    def expect_columns(self, n_columns: int) -> None:
        """Keep to as many threads as can each hold a batch of rows that wide."""
        each = _MEMORY_PER_THREAD + n_columns * _MEMORY_PER_COLUMN
        self._threads = min(self._threads, max(1, self.memory // each))
        self.execute(f"SET threads = {self._threads}")

    def in_bands(self, n_columns: int, work: Callable[[range], None]) -> None:
        """Work through columns, as many at once as memory holds. A band may be begun twice."""
        start = 0
        while start < n_columns:
            band = range(start, min(start + self._band, n_columns))
            try:
                work(band)
                start = band.stop
            except duckdb.Error as error:
                if not is_out_of_memory(error) or len(band) == self._threads == 1:
                    raise
                self._band, self._threads = ceil_div(len(band), 2), 1
                self.execute("SET threads = 1")


@contextlib.contextmanager
def connect(*locations: str, share: float = _SHARE, most: int = _MOST_MEMORY) -> Iterator[Database]:
    """What outgrows its memory goes to a temporary folder."""
    memory = int(share * (_process_limit() - _BASELINE))
    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with (
        tempfile.TemporaryDirectory(prefix="kmeans-dask-") as folder,
        duckdb.connect(config={**offline, "temp_directory": folder}) as connection,
    ):
        for url in {url.partition(":")[0]: url for url in filter(is_url, locations)}.values():
            connection.register_filesystem(filesystem(url)[0])
        yield Database(connection, folder, min(max(memory, _LEAST_MEMORY), most))


def _process_limit() -> int:
    if limit := dask.config.get("kmeans-dask.memory-limit", None):
        return parse_bytes(limit)
    return available_memory()


def is_out_of_memory(error: Exception) -> bool:
    """While rows are being fetched, DuckDB wraps the error in one of another class."""
    return isinstance(error, duckdb.OutOfMemoryException) or "Out of Memory Error" in str(error)


def refusal(purpose: str, remedy: str) -> MemoryLimitError:
    return MemoryLimitError(
        f"{purpose} needs more than the memory limit of {format_bytes(_process_limit())}. "
        f"Raise `compute.memory_limit`, or {remedy}."
    )


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def one_file(path: str) -> str:
    """DuckDB reads every path as a pattern."""
    return literal(glob.escape(path))
