"""A DuckDB connection that keeps to the memory limit."""

import contextlib
import errno
import os
import re
import tempfile
from collections.abc import Iterator
from typing import Any

import duckdb
import pyarrow as pa

from kmeans_dask.io.resources import process_limit
from kmeans_dask.io.tables import DISK_FULL
from kmeans_dask.io.tables.cells import is_list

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
            # DuckDB would take the time zone and the calendar from the machine.
            connection.execute("SET TimeZone = 'UTC'; SET Calendar = 'gregorian'")
            yield connection.execute("SET enable_progress_bar = false")
        except duckdb.IOException as error:
            # DuckDB gives the system's error and the file's name only within its message.
            code = next((own for own in DISK_FULL if os.strerror(own) in str(error)), None)
            if code is None:
                raise OSError(errno.EIO, str(error)) from error
            path = re.search(r'file \\?"([^"\\]+)', str(error))
            raise OSError(code, os.strerror(code), path[1] if path else folder) from error


def for_duckdb(table: Any) -> Any:
    """An Arrow table without the types that DuckDB lacks."""
    return table.cast(pa.schema(field.with_type(_known(field.type)) for field in table.schema))


def _known(kind: Any) -> Any:
    if is_list(kind) and _known(kind.value_type) != kind.value_type:
        return pa.list_(_known(kind.value_type))
    if pa.types.is_float16(kind):
        return pa.float32()
    return pa.string() if pa.types.is_decimal256(kind) else kind
