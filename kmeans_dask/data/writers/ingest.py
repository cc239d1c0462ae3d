"""Converting tables to Zarr, in bounded memory."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import duckdb
import numpy as np

from kmeans_dask.data.stores.nodes import IDS
from kmeans_dask.data.tables import columns as chosen
from kmeans_dask.data.tables.columns import place_of
from kmeans_dask.data.tables.complaints import ENCODING_REMEDY, explain
from kmeans_dask.data.tables.database import Database, connect, is_out_of_memory, refusal
from kmeans_dask.data.tables.files import Dialect, ParquetTable, Table
from kmeans_dask.data.tables.listing import Snapshot, is_parquet
from kmeans_dask.data.tables.text_files import CsvTable
from kmeans_dask.data.tables.vectors import holds_vectors
from kmeans_dask.data.writers.groups import new_group
from kmeans_dask.data.writers.table_rows import Layout, RowWriter
from kmeans_dask.errors import DataError, SettingError
from kmeans_dask.events import Listener
from kmeans_dask.locations import Location, absolute

CONVERTED_TABLE = "a converted table"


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
    patterns = [tables] if isinstance(tables, str | os.PathLike) else list(tables)
    if not patterns or (limit is not None and limit < 1):
        raise SettingError("There is nothing to convert. Give a table, and a limit of 1 or more.")
    snapshot = Snapshot.take(patterns)
    special = {IDS: id_column, "weights": weights, "reference": reference}
    roles = {role: name for role, name in special.items() if name is not None}
    conversion = Conversion(snapshot, columns, roles, Dialect(**dialect), listener or Listener())
    with new_group(absolute(path), CONVERTED_TABLE) as group:
        return conversion.fill(group, limit)


class Conversion(NamedTuple):
    snapshot: Snapshot
    columns: Sequence[str] | None
    roles: dict[str, str]  #: The columns that are no features, by the name of their array.
    dialect: Dialect
    listener: Listener

    def fill(self, group: Any, limit: int | None = None) -> Ingested:
        """Raises unless the rows are those that the files held at the snapshot."""
        files = self.snapshot.files
        given = [key for key, value in vars(self.dialect).items() if value != vars(Dialect())[key]]
        if given and all(map(is_parquet, files)):
            self.listener.warning(f"{given[0]} has no meaning for Parquet. Leave it out.")
        try:
            with connect(*files) as database:
                found = self._copy_files(database, group, limit)
        except DataError:
            self.snapshot.confirm()  # A file that is being written can look damaged.
            raise
        self.snapshot.confirm()
        return found

    def _copy_files(self, database: Database, group: Any, limit: int | None) -> Ingested:
        writer, likely_id = None, None
        for file in self.snapshot.files:
            with self._opened(database, file) as table:
                if not table.has_rows(database):
                    continue
                if writer is None:
                    layout, likely_id = self._layout(database, table)
                    writer = RowWriter(database, group, layout, self.listener)
                writer.copy(table, limit)
            if writer.n_rows == limit:
                break
        if writer is None:
            # In the wrong encoding, a whole file can read as one line.
            doubt = "" if self.dialect.encoding == Dialect().encoding else f" {ENCODING_REMEDY}"
            raise DataError(f"{absolute(self.snapshot.patterns[0])} has no rows.{doubt}")
        return Ingested(writer.n_rows, writer.layout.names, self.roles.get(IDS, likely_id))

    @contextlib.contextmanager
    def _opened(self, database: Database, file: str) -> Iterator[Table]:
        """Within the block, DuckDB's errors become ours."""
        table: Table | None = None
        try:
            if is_parquet(file):
                table = ParquetTable(database, file)
            else:
                table = CsvTable(database, file, self.dialect, self.listener)
            yield table
        except (duckdb.Error, UnicodeError) as error:
            if is_out_of_memory(error):
                remedy = "store the rows in smaller files or as a Zarr array"
                raise refusal(f"Converting {file}", remedy) from error
            found = table.located(database, error) if table else error
            raise explain(file, found, table.names if table else []) from error

    def _layout(self, database: Database, first: Table) -> tuple[Layout, str | None]:
        """What the first file with rows says of all, and a column that could serve as the id."""
        cells = chosen.sample_cells(database, first)
        features = self._features(database, first, cells)
        names = [first.names[i] for i in features]
        has_vectors = any(holds_vectors(first.types[i], cells[i]) for i in features)
        if has_vectors and names[1:]:
            raise DataError(f"{first.path}: a column of vectors must be the only one in `columns`.")
        is_narrow = all(self._holds_float32(database, file, names) for file in self.snapshot.files)
        id_type = first.types[place_of(first, self.roles[IDS])] if IDS in self.roles else ""
        listed = ", ".join(map(repr, names[:50])) + (", …" if names[50:] else "")
        self.listener.notice(f"Features: {listed}.")
        dtype = np.float32 if is_narrow else np.float64
        layout = Layout(names, has_vectors, dtype, self.roles, id_type)
        return layout, chosen.likely_id(first, cells, features)

    def _features(self, database: Database, table: Table, cells: list[list[str]]) -> list[int]:
        special = {role: place_of(table, name) for role, name in self.roles.items()}
        if self.columns:
            features = [place_of(table, name) for name in self.columns]
            if special.get(IDS) in features:
                name = self.roles[IDS]
                raise SettingError(f"{name!r} is both `id_column` and in `columns`. Keep one.")
        else:
            taken = list(special.values())
            features = chosen.guess_features(database, table, cells, taken, self.listener)
        if isinstance(table, CsvTable):
            table.check_header(features)
            chosen.check_marks(table, cells, features)
        return features

    def _holds_float32(self, database: Database, file: str, names: list[str]) -> bool:
        if not is_parquet(file):
            return False
        with self._opened(database, file) as table:
            types = (table.types[place_of(table, name)] for name in names)
            return not table.has_rows(database) or all(t.startswith("FLOAT") for t in types)
