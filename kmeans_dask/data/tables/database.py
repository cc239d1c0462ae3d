"""A DuckDB connection, and text made safe for its queries."""

import contextlib
import glob
import tempfile
from collections.abc import Iterator
from typing import Any

import duckdb
from dask.system import CPU_COUNT

from kmeans_dask.locations import filesystem, is_url

_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "memory_limit": "500MB",
    "threads": min(CPU_COUNT, 4),  # Each thread holds buffers of its own.
}


@contextlib.contextmanager
def connect(*locations: str) -> Iterator[Any]:
    """What outgrows its memory goes to a temporary folder."""
    with (
        tempfile.TemporaryDirectory(prefix="kmeans-dask-") as folder,
        duckdb.connect(config=_SETTINGS | {"temp_directory": folder}) as database,
    ):
        database.execute("SET enable_progress_bar = false; SET streaming_buffer_size = '32MB'")
        for url in {url.partition(":")[0]: url for url in filter(is_url, locations)}.values():
            database.register_filesystem(filesystem(url)[0])
        yield database


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def one_file(path: str) -> str:
    """DuckDB reads every path as a pattern."""
    return literal(glob.escape(path))
