"""DuckDB within the memory limit, and its types. It writes CSV, and prints and compares ids."""

import contextlib
import errno
import os
import re
import tempfile
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from kmeans_dask.io.resources import process_limit
from kmeans_dask.io.tables import DISK_FULL
from kmeans_dask.io.tables.cells import is_list, plain

#: DuckDB's fraction of the memory limit. It is low, since DuckDB does not count all that it takes.
_MEMORY_FRACTION = 0.15
#: Bounds on DuckDB's memory. A small table needs the lower one, and no query gains past the upper.
_LEAST_MEMORY, _MOST_MEMORY = 2**27, 2**31

#: Arrow's types by their SQL names. `ingest` stores ids as text, with one of these names beside it.
SQL_TYPES = {"TINYINT": pa.int8(), "SMALLINT": pa.int16()}
SQL_TYPES |= {"INTEGER": pa.int32(), "BIGINT": pa.int64()}
SQL_TYPES |= {f"U{name}": pa.type_for_alias(f"u{kind}") for name, kind in SQL_TYPES.items()}
SQL_TYPES |= {"DATE": pa.date32(), "TIMESTAMP": pa.timestamp("us"), "DOUBLE": pa.float64()}
SQL_TYPES |= {"TIMESTAMP_NS": pa.timestamp("ns"), "TIMESTAMP_MS": pa.timestamp("ms")}

#: DuckDB's settings for one thread, and for never fetching an extension.
OFFLINE: dict[str, Any] = {"threads": 1}
OFFLINE |= {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
#: Otherwise times would depend on the machine's time zone and locale.
SET_UTC = "SET GLOBAL TimeZone = 'UTC'; SET GLOBAL Calendar = 'gregorian'"


@contextlib.contextmanager
def connect() -> Iterator[Any]:
    """Yield a DuckDB connection with one thread, which spills to a temporary folder.

    DuckDB's input and output errors are raised as `OSError`.
    """
    import duckdb  # It is slow to import, and most jobs do not need it.

    memory = min(max(int(_MEMORY_FRACTION * process_limit()), _LEAST_MEMORY), _MOST_MEMORY)
    settings = OFFLINE | {"memory_limit": f"{memory}B"}
    with (
        tempfile.TemporaryDirectory(prefix="kmeans-dask-") as folder,
        duckdb.connect(config=settings | {"temp_directory": folder}) as connection,
    ):
        try:
            yield connection.execute(f"{SET_UTC}; SET enable_progress_bar = false")
        except duckdb.IOException as error:
            # DuckDB gives the system's error and the file's name only within its message.
            code = next((own for own in DISK_FULL if os.strerror(own) in str(error)), None)
            if code is None:
                raise OSError(errno.EIO, str(error)) from error
            path = re.search(r'file \\?"([^"\\]+)', str(error))
            raise OSError(code, os.strerror(code), path[1] if path else folder) from error


def for_duckdb(table: Any) -> Any:
    """Cast an Arrow table's columns of float16 and decimal256 to types that DuckDB has."""
    return table.cast(pa.schema(own.with_type(_duckdb_type(own.type)) for own in table.schema))


def _duckdb_type(kind: Any) -> Any:
    if is_list(kind) and _duckdb_type(kind.value_type) != kind.value_type:
        return pa.list_(_duckdb_type(kind.value_type))
    if pa.types.is_float16(kind):
        return pa.float32()
    return pa.string() if pa.types.is_decimal256(kind) else kind


def ids_as_text(ids: Any) -> Any:
    """Return ids of any type as the text that `ingest` stores. A missing id becomes empty text."""
    if pa.types.is_nested(ids.type) or "binary" in str(plain(ids).type):
        with connect() as database:  # Unlike Arrow, DuckDB prints lists, structs and UUIDs.
            ids = pa.table(database.from_arrow(pa.table({"id": ids})).select("id::VARCHAR"))[0]
    return plain(ids).cast(pa.string()).fill_null("")
