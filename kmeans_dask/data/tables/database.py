"""A DuckDB connection that keeps to the memory limit."""

import contextlib
import errno
import tempfile
from collections.abc import Iterator
from typing import Any

import duckdb

from kmeans_dask.data.cgroups import process_limit

#: Of the limit. DuckDB does not count all that it takes.
_SHARE = 0.15
#: A small table needs the least. More than the most makes no query quicker.
_LEAST_MEMORY, _MOST_MEMORY = 2**27, 2**31


@contextlib.contextmanager
def connect() -> Iterator[Any]:
    """With one thread. What outgrows its memory goes to a temporary folder."""
    memory = min(max(int(_SHARE * process_limit()), _LEAST_MEMORY), _MOST_MEMORY)
    settings: dict[str, Any] = {"memory_limit": f"{memory}B", "threads": 1}
    settings |= {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with (
        tempfile.TemporaryDirectory(prefix="kmeans-dask-") as folder,
        duckdb.connect(config=settings | {"temp_directory": folder}) as connection,
    ):
        try:
            yield connection.execute("SET enable_progress_bar = false")
        except duckdb.IOException as error:
            raise OSError(
                errno.ENOSPC if "space" in str(error) else errno.EIO, str(error)
            ) from error
