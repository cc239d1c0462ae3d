"""Converting tables to Zarr, in bounded memory."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import duckdb
import numpy as np

from kmeans_dask.data.stores.nodes import IDS, POINTS, ROLES
from kmeans_dask.data.tables import columns as chosen
from kmeans_dask.data.tables.columns import place_of
from kmeans_dask.data.tables.database import connect
from kmeans_dask.data.tables.files import (
    CsvTable,
    Dialect,
    ParquetTable,
    Table,
    explain,
    unless_missing,
)
from kmeans_dask.data.writers.groups import create_array, new_group
from kmeans_dask.errors import DataError, SettingError
from kmeans_dask.events import Listener
from kmeans_dask.exact.arrays import Array
from kmeans_dask.locations import Location, absolute, expand

CONVERTED_TABLE = "a converted table"
#: DuckDB hands rows over in vectors of this many.
_VECTOR_ROWS = 2048
#: A stored chunk is as large as the chunks that are worked on, so that each is read whole.
_CHUNK_VALUES, _MOST_VECTORS = 2**20, 128


class Ingested(NamedTuple):
    n_rows: int
    columns: list[str]
    id_column: str | None  #: The one that was named or, failing that, one that could serve.


def ingest(
    tables: Location | Sequence[Location],
    path: Location,
    *,
    columns: Sequence[str] | None = None,
    id_column: str | None = None,
    weights: str | None = None,
    reference: str | None = None,
    limit: int | None = None,
    listener: Listener | None = None,
    **dialect: Any,
) -> Ingested:
    """Write CSV or Parquet files, or globs of them, as one Zarr group, with rows in their order.

    The settings are those of a job's `input`. `limit` stops after so many rows.
    """
    listener = listener or Listener()
    patterns = [tables] if isinstance(tables, str | os.PathLike) else tables
    files = [file for pattern in patterns for file in expand(pattern)]
    special = {IDS: id_column, "weights": weights, "reference": reference}
    roles = {role: name for role, name in special.items() if name is not None}
    with connect(*files) as database, new_group(absolute(path), CONVERTED_TABLE) as group:
        writer = None
        for file in files:
            table = None
            try:
                table = _open(database, file, Dialect(**dialect), listener)
                if writer is None:
                    names, likely_id = _features(database, table, columns, roles, listener)
                    writer = _Writer(group, table, names, roles, listener)
                writer.copy(database, table, limit)
            except (duckdb.Error, UnicodeError) as error:
                found = table.located(database, error) if table else error
                raise explain(file, found, table.names if table else []) from error
        assert writer is not None
    return Ingested(writer.n_rows, names, id_column or likely_id)


def _open(database: Any, file: str, dialect: Dialect, listener: Listener) -> Table:
    if file.lower().endswith((".parquet", ".pq")):
        return ParquetTable(database, file)
    return CsvTable(database, file, dialect, listener)


def _features(
    database: Any,
    table: Table,
    columns: Sequence[str] | None,
    roles: dict[str, str],
    listener: Listener,
) -> tuple[list[str], str | None]:
    special = [place_of(table, name) for name in roles.values()]
    cells = chosen.sample_cells(database, table)
    if columns:
        features = [place_of(table, name) for name in columns]
        if IDS in roles and special[0] in features:
            raise SettingError(f"{roles[IDS]!r} is both `id_column` and in `columns`. Keep one.")
    else:
        features = chosen.guess_features(table, cells, special, listener)
    if isinstance(table, CsvTable):
        table.check_header(features)
        chosen.check_marks(table, cells, features)
    names = [table.names[i] for i in features]
    listed = ", ".join(map(repr, names[:50])) + (", …" if names[50:] else "")
    listener.notice(f"Features: {listed}.")
    return names, chosen.likely_id(table, cells, features)


_FORMS = {
    IDS: lambda table, i: f"coalesce(c{i}::VARCHAR, '')",
    "weights": lambda table, i: table.number(i),
    # Any labels will do for comparing partitions, so text is hashed to a number.
    "reference": lambda table, i: unless_missing(i, f"(hash(c{i}::VARCHAR) >> 12)::DOUBLE"),
}


def _vectors_in_a_chunk(n_features: int) -> int:
    return min(max(1, _CHUNK_VALUES // n_features // _VECTOR_ROWS), _MOST_VECTORS)


class _Writer:
    def __init__(
        self, group: Any, first: Table, names: list[str], roles: dict[str, str], listener: Listener
    ) -> None:
        self.group = group
        self.names = names
        self.roles = roles
        self.listener = listener
        self.n_rows = 0
        types = {first.types[place_of(first, name)] for name in names}
        self.listed = any(map(chosen.VECTOR.fullmatch, types))
        if self.listed and names[1:]:
            raise DataError(f"{first.path}: a column of vectors must be the only one in `columns`.")
        self.dtype = np.float32 if all(t.startswith("FLOAT") for t in types) else np.float64
        self.arrays: dict[str, Any] = {}
        self.id_type = first.types[place_of(first, roles[IDS])] if IDS in roles else ""
        group.update_attributes({ROLES: {name: role for role, name in roles.items()}})

    def _query(self, table: Table) -> str:
        features = [place_of(table, name) for name in self.names]
        places = {role: place_of(table, name) for role, name in self.roles.items()}
        selected = [f"c{i}" if self.listed else table.number(i) for i in features]
        selected += [f"{_FORMS[role](table, i)} AS {role}" for role, i in places.items()]
        total = "length(c0::VARCHAR) < 12 AND lower(c0::VARCHAR) IN ('total', 'grand total', 'sum')"
        return (
            f"SELECT {', '.join(selected)}, coalesce({total}, false) AS total FROM {table.source()}"
        )

    def _blocks(self, database: Any, table: Table, limit: int | None) -> Iterator[dict[str, Array]]:
        most = "" if limit is None else f" LIMIT {max(0, limit - self.n_rows)}"
        result, ends_in_total = database.execute(self._query(table) + most), False
        vectors = 1 if self.listed else _vectors_in_a_chunk(len(self.names))
        while len(frame := result.fetch_df_chunk(vectors)):
            values = frame.iloc[:, : len(self.names)]
            rows = self._stacked(table, values) if self.listed else values.to_numpy(self.dtype)
            yield {POINTS: rows} | {role: frame[role].to_numpy() for role in self.roles}
            ends_in_total = frame["total"].iloc[-1]
        if ends_in_total:
            message = f"The last row of {table.path} looks like a total. Remove it if it is one."
            self.listener.warning(message)

    def _stacked(self, table: Table, values: Any) -> Array:
        cells = dict(enumerate(values.iloc[:, 0]))
        cells = {i: cell for i, cell in cells.items() if isinstance(cell, np.ndarray)}
        widths = {
            *map(len, cells.values()),
            *(self.arrays[POINTS].shape[1:] if self.arrays else ()),
        }
        if len(widths) != 1:
            raise DataError(
                f"{table.path}: column {self.names[0]!r} holds vectors of the lengths "
                f"{sorted(widths)[:5]}. They need one length."
            )
        rows = np.full((len(values), widths.pop()), np.nan, self.dtype)
        for i, cell in cells.items():
            rows[i] = np.ma.filled(cell.astype(self.dtype), np.nan)
        return rows

    def copy(self, database: Any, table: Table, limit: int | None) -> None:
        """Append a file's rows, writing each block while the next is read."""
        with ThreadPoolExecutor(1) as pool:
            writing = pool.submit(lambda: None)
            for block in self._blocks(database, table, limit):
                writing.result()
                if not self.arrays:
                    self._create(block)
                writing = pool.submit(self._append, block)
            writing.result()

    def _create(self, block: dict[str, Array]) -> None:
        d = block[POINTS].shape[1]
        side = _vectors_in_a_chunk(d) * _VECTOR_ROWS
        for name, values in block.items():
            self.arrays[name] = create_array(
                self.group,
                name,
                (0, *values.shape[1:]),
                str if name == IDS else values.dtype,
                (side, *values.shape[1:]),
                dimension_names=("row", "feature")[: values.ndim],
                attributes={"type": self.id_type} if name == IDS else {},
            )
        if not self.listed:
            names = create_array(
                self.group, "feature", (d,), str, (d,), dimension_names=["feature"]
            )
            names[...] = np.array(self.names, object)

    def _append(self, block: dict[str, Array]) -> None:
        for name, values in block.items():
            self.arrays[name].append(values)
        self.n_rows += len(block[POINTS])
